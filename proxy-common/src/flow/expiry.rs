//! When a flow is over.

use super::{Close, Flow, FlowKind, Half, Progress, Segment, TupleState};
use crate::{
    base::net::{Protocol, Seconds},
    node::Timeouts,
};

/// No flow expires sooner than this.
pub const SHORTEST_TIMEOUT: Seconds = Seconds::new(2);
const CLOSED: Seconds = Seconds::new(10);
const ONE_WAY_UNDER_PRESSURE: Seconds = Seconds::new(30);
const OPENING: Seconds = Seconds::new(60);
/// Linux stays in TIME-WAIT for 60 s, on a coarse timer.
const TIME_WAIT: Seconds = Seconds::new(65);
/// The timeouts for an unacknowledged FIN and for unacknowledged data are conntrack's. TCP pauses
/// for at most 120 s between retransmissions.
const UNACKNOWLEDGED_FIN: Seconds = Seconds::new(120);
const UNACKNOWLEDGED_DATA: Seconds = Seconds::new(300);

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
    /// Whether neither end has begun to close.
    pub fn is_open(self) -> bool {
        !matches!(self, Self::HalfClosed | Self::Closed)
    }
}

/// Whether something is running out: room in the table, or source ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pressure {
    Low,
    /// Flows that carry no data expire early. Established ones do so only if they are encapsulated.
    High,
}

/// What a SYN with a flow's original tuple means for that flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SynEffect {
    Stays,
    /// The flow stays as long as its backend serves.
    StaysIfServed,
    Ends,
}

impl Flow {
    pub fn phase(&self) -> Phase {
        let Self { request, reply, .. } = self;
        if request.has_reset || reply.has_reset {
            return Phase::Closed;
        }
        if request.progress != Progress::Open || reply.progress != Progress::Open {
            return Phase::Opening;
        }
        if self.original.protocol == Protocol::Udp {
            let lasted = request.last_seen.max(reply.last_seen).since(self.created);
            return if lasted > SHORTEST_TIMEOUT { Phase::Established } else { Phase::Answered };
        }
        match (request.has_finished(reply), reply.has_finished(request)) {
            (true, true) => Phase::Closed,
            (false, false) => Phase::Established,
            _ => Phase::HalfClosed,
        }
    }

    /// Whether a closed flow leaves the backend in TIME-WAIT, where it may challenge the next SYN.
    pub fn leaves_time_wait(&self) -> bool {
        self.reply.close == Close::Active && !self.request.has_reset && !self.reply.has_reset
    }

    pub fn timeout(&self, timeouts: &Timeouts, pressure: Pressure) -> Seconds {
        let (is_udp, is_pressed) =
            (self.original.protocol == Protocol::Udp, pressure == Pressure::High);
        let is_one_way = self.kind == FlowKind::Encapsulated;
        let usual = match self.phase() {
            // Two forged packets can establish a one-way flow, so it cannot claim its room for
            // good.
            Phase::Established if is_one_way && is_pressed => return ONE_WAY_UNDER_PRESSURE,
            _ if is_one_way && is_pressed => return SHORTEST_TIMEOUT,
            Phase::Established if is_one_way && !is_udp => return timeouts.established,
            // This node never sees the backend's FIN. While the backend sends, the client's ACKs
            // keep the flow.
            Phase::HalfClosed if is_one_way => return OPENING,
            Phase::Opening | Phase::Closed if is_pressed => return SHORTEST_TIMEOUT,
            Phase::Answered if is_pressed => return CLOSED.min(timeouts.udp),
            Phase::Established if is_udp => return timeouts.udp_stream,
            _ if is_udp => return timeouts.udp,
            Phase::Opening | Phase::Answered => return OPENING,
            Phase::Closed if self.leaves_time_wait() => return TIME_WAIT,
            Phase::Closed => return CLOSED,
            Phase::Established => timeouts.established,
            Phase::HalfClosed => timeouts.half_closed,
        };
        let patience = |sender: &Half, peer| match sender.close {
            _ if !sender.is_unacknowledged(peer) => usual,
            Close::None => UNACKNOWLEDGED_DATA,
            Close::Active | Close::Passive => UNACKNOWLEDGED_FIN,
        };
        // At most one end awaits an answer.
        usual.min(match self.request.awaits_answer {
            true => patience(&self.request, &self.reply),
            false => patience(&self.reply, &self.request),
        })
    }

    pub fn idle(&self, now: Seconds) -> Seconds {
        // Outsiders must not keep a UDP null binding alive, and with it a hole in a NodePort.
        let one_way = self.kind == FlowKind::NullBinding && self.original.protocol == Protocol::Udp;
        let (request, reply) = (self.request.last_seen, self.reply.last_seen);
        now.since(if one_way { request } else { request.max(reply) })
    }

    pub fn has_expired(&self, timeouts: &Timeouts, pressure: Pressure, now: Seconds) -> bool {
        let idle = self.idle(now);
        idle >= SHORTEST_TIMEOUT && idle >= self.timeout(timeouts, pressure)
    }

    pub fn syn_effect(&self, syn: &Segment, now: Seconds) -> SynEffect {
        let Self { request, reply, .. } = self;
        let is_repeat = request.progress == Progress::Silent
            || (request.progress == Progress::SynSent && request.mark == syn.seq);
        // Anyone can forge a SYN, but a live backend answers it, and sorts it out with the client.
        let is_abandoned = request.last_seen.since(reply.last_seen) > UNACKNOWLEDGED_FIN
            && now.since(request.last_seen) >= SHORTEST_TIMEOUT;
        match self.phase() {
            _ if self.tuple_state == TupleState::Collided => SynEffect::Ends,
            Phase::Opening if is_repeat => SynEffect::StaysIfServed,
            Phase::Opening | Phase::Closed => SynEffect::Ends,
            Phase::HalfClosed if self.kind == FlowKind::Encapsulated => SynEffect::Ends,
            _ if self.kind == FlowKind::Encapsulated => SynEffect::StaysIfServed,
            _ if is_abandoned || request.close != Close::None => SynEffect::StaysIfServed,
            _ => SynEffect::Stays,
        }
    }
}
