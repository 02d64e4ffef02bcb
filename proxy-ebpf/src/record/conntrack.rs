//! Hands flows to netfilter's conntrack, which then translates all of their packets.

use proxy_common::{
    base::{
        drop::DropReason,
        net::{Peer, Port, PortRange, Protocol},
        platform::Platform,
    },
    choose::{Crossing, Target},
    features::conntrack::{Entry, Status},
    flow::{FlowKey, table::FlowTable},
    node::nat::NatSettings,
};

use crate::{
    kernel::{
        Kernel, Skb,
        conntrack::{self, Query, Refusal},
    },
    parse::Packet,
    report,
};

/// Each attempt after the first is for a port that was taken.
pub const ATTEMPTS: u32 = 32;
/// From this attempt on, a port that another entry can spare will do.
const SHORT_OF_PORTS: u32 = 16;
/// A prime step tries every port of a narrow range, and ports all over a wide one.
const STRIDE: u32 = 7919;

pub fn is_consulted(nat: &NatSettings) -> bool {
    conntrack::is_available() && nat.consults_conntrack
}

#[repr(C)]
pub struct HandOff {
    /// The client as the backend is to see it.
    pub source: Peer,
    /// Where its port comes from. With none, the kernel chooses.
    pub ports: PortRange,
    /// The source port of the entry that this flow replaces, which is tried first. The backend may
    /// have any other in TIME-WAIT, and a client resends its SYN at once after only one challenge.
    earlier: Option<Port>,
    seed: u32,
    reply: FlowKey,
    entry: Entry,
    query: Query,
}

/// What has come of an attempt to hand a flow over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    Inserted,
    PortTaken,
    Failed(DropReason),
}

impl HandOff {
    /// Whether conntrack has the flow of a packet for `target`. An entry that is in its way goes.
    pub fn is_held(&mut self, skb: Skb, packet: &Packet, target: &Target) -> bool {
        let Self { query, entry, earlier, .. } = self;
        query.aim(&packet.key);
        let stays = query.examine(skb, entry, |it| it.holds(Kernel, &packet.key, target));
        *earlier = stays.map(|_| entry.initiator.port);
        if stays == Some(false) {
            // A lookup removes the expired entry that it meets.
            query.examine(skb, entry, |_| true);
            if packet.key.protocol == Protocol::Udp {
                report::stale(packet.family);
            }
        }
        stays == Some(true)
    }

    /// Whether netfilter sends a packet to a backend.
    pub fn is_translated(&mut self, skb: Skb, packet: &Packet) -> bool {
        self.query.aim(&packet.key);
        self.query.examine(skb, &mut self.entry, |_| true).is_some()
            && self.entry.status.has(Status::DNAT)
    }

    /// Conntrack takes an inserted entry for a stream from its second answer on, and would keep
    /// each DNS lookup, which has two, four times as long as one of its own.
    pub fn treat_as_query(&mut self, skb: Skb, answer: &Packet) {
        self.reply.set_to_answer(&answer.key);
        self.query.aim(&self.reply);
        self.query.set_timeout(skb, Kernel.timeouts().udp);
    }

    pub fn attempt(&mut self, skb: Skb, packet: &Packet, flow: &Crossing, number: u32) -> Attempt {
        let backend = &flow.choice.backend;
        self.source.port = Port::new(0);
        if self.ports.first.number != 0 && !self.draw_port(skb, packet, backend, number) {
            return Attempt::PortTaken;
        }
        self.query.aim(&packet.key);
        match self.query.insert(skb, backend, &self.source) {
            Ok(()) => Attempt::Inserted,
            Err(Refusal::Full) => Attempt::Failed(DropReason::ConntrackFull),
            Err(Refusal::Exists) => Attempt::PortTaken,
        }
    }

    /// Picks one of `ports`, and returns whether replies to it would be the flow's alone.
    fn draw_port(&mut self, skb: Skb, packet: &Packet, backend: &Peer, attempt: u32) -> bool {
        let Self { source, ports, earlier, seed, reply, entry, query } = self;
        if attempt == 0 {
            *seed = Kernel.random() >> 1;
        }
        let drawn = ports.pick(seed.wrapping_add(attempt.wrapping_mul(STRIDE)));
        source.port = earlier.take().filter(|&port| ports.contains(port)).unwrap_or(drawn);
        (reply.src, reply.src_port, reply.protocol) =
            (backend.addr, backend.port, packet.key.protocol);
        (reply.dst, reply.dst_port) = (source.addr, source.port);
        query.aim(reply);
        let stays = query.examine(skb, entry, |holder| {
            attempt < SHORT_OF_PORTS || !holder.can_spare_port(reply.protocol)
        });
        stays.is_none() || (stays == Some(false) && query.examine(skb, entry, |_| true).is_none())
    }
}
