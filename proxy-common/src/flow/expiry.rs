//! When a flow is over.

use super::{Ending, Flow, FlowKind, Progress};
use crate::{
    layout,
    net::{Protocol, Seconds},
};

layout! {
    /// How long an idle flow is kept. These follow kube-proxy's conntrack settings.
    pub struct Timeouts [16] {
        pub established: Seconds,
        pub half_closed: Seconds,
        pub udp: Seconds,
        pub udp_stream: Seconds,
    }
}

impl Timeouts {
    pub const DEFAULT: Self = Self {
        established: Seconds::new(24 * 3600),
        half_closed: Seconds::new(3600),
        udp: Seconds::new(30),
        udp_stream: Seconds::new(120),
    };

    /// Takes the default for each timeout that is zero.
    pub fn or_default(self) -> Self {
        let or = |chosen: Seconds, default| if chosen.seconds == 0 { default } else { chosen };
        Self {
            established: or(self.established, Self::DEFAULT.established),
            half_closed: or(self.half_closed, Self::DEFAULT.half_closed),
            udp: or(self.udp, Self::DEFAULT.udp),
            udp_stream: or(self.udp_stream, Self::DEFAULT.udp_stream),
        }
    }
}

/// No flow expires sooner than this.
pub const SHORTEST_TIMEOUT: Seconds = Seconds::new(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The handshake is incomplete, or a UDP flow has had no answer.
    Opening,
    /// A UDP flow that has had an answer, and lasted no more than a moment.
    Answered,
    Established,
    HalfClosed,
    Closed,
}

impl Phase {
    #[inline(always)]
    pub fn of(request: &Flow, reply: &Flow) -> Self {
        if request.progress != Progress::Open || reply.progress != Progress::Open {
            let refused = reply.progress == Progress::Silent && reply.ending == Ending::Reset;
            return if refused { Self::Closed } else { Self::Opening };
        }
        if request.to.protocol == Protocol::Udp {
            let lasted = request.last_seen.max(reply.last_seen).since(request.created);
            return if lasted > SHORTEST_TIMEOUT { Self::Established } else { Self::Answered };
        }
        if request.has_reset(reply) || reply.has_reset(request) {
            return Self::Closed;
        }
        match (request.has_finished(reply), reply.has_finished(request)) {
            (true, true) => Self::Closed,
            (false, false) => Self::Established,
            _ => Self::HalfClosed,
        }
    }

    /// A `crowded` table gives up early on flows that carry nothing, never on established ones.
    #[inline(always)]
    pub fn timeout(self, protocol: Protocol, timeouts: &Timeouts, crowded: bool) -> Seconds {
        match (self, protocol) {
            (Self::Opening | Self::Closed, _) if crowded => SHORTEST_TIMEOUT,
            (Self::Answered, _) if crowded => Seconds::new(10).min(timeouts.udp),
            (Self::Established, Protocol::Udp) => timeouts.udp_stream,
            (_, Protocol::Udp) => timeouts.udp,
            (Self::Established, _) => timeouts.established,
            (Self::HalfClosed, _) => timeouts.half_closed,
            (Self::Closed, _) => Seconds::new(10),
            (Self::Opening | Self::Answered, _) => Seconds::new(60),
        }
    }
}

/// How long a flow has been idle.
#[inline(always)]
pub fn idle(request: &Flow, reply: &Flow, now: Seconds) -> Seconds {
    // Outsiders must not keep a UDP guard alive, and with it a hole in a NodePort.
    let one_way = request.kind == FlowKind::Guard && request.to.protocol == Protocol::Udp;
    now.since(if one_way { request.last_seen } else { request.last_seen.max(reply.last_seen) })
}

/// How many keys one run of the collector takes: they must fit in a page.
pub const COLLECT_BATCH: usize = 80;

layout! {
    /// The collector's input, followed by `count` flow keys. The agent hands it over as a packet.
    pub struct CollectOrder [24] {
        /// The kernel takes these bytes for an Ethernet header.
        pub _ethernet: [u8; 16],
        pub count: u32,
        pub crowded: bool,
        /// Whether the collector has now been given every key of the table.
        pub ends_pass: bool,
        pub _pad: [u8; 2],
    }
}
