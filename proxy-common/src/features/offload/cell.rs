//! The offload's state machine for one direction of a flow, from its first packet to a lease.
//!
//! A cell is one word, which any processor may overwrite at any time. It only saves work: the
//! lease alone says what may be done to a packet.

use super::Moment;
use crate::{
    base::{
        hash::mix,
        net::{Addr, Port, Protocol},
    },
    flow::{FlowKey, Signal},
    layout,
};

/// A flow with fewer packets in one direction would save less than its lease costs.
pub(super) const THRESHOLD: u8 = 32;
/// A flow is declined after this many samples in a row without a lease. That stops the sampling of
/// flows for the node itself, whose packets never reach egress.
pub(super) const MAX_SAMPLES: u8 = 64;
/// For this many clock units after a packet, its flow keeps a cell that has no lease yet. Otherwise
/// two busy flows with one cell would take it from each other for ever.
pub(super) const HOLD: u32 = 3;

layout! {
    /// The hash of a tuple. Without NAT, a flow's two directions have neighbouring slots.
    ///
    /// Its lowest bit says which port is higher, as a client's nearly always is. So with NAT too
    /// the directions do not take one slot from each other.
    pub struct FlowHash [8] {
        pub hash: u64,
    }
}

impl FlowHash {
    pub fn of(key: &FlowKey) -> Self {
        Self::between((key.src, key.src_port), (key.dst, key.dst_port), key.protocol)
    }

    pub fn of_answer(key: &FlowKey) -> Self {
        Self::between((key.dst, key.dst_port), (key.src, key.src_port), key.protocol)
    }

    fn between(from: (Addr, Port), to: (Addr, Port), protocol: Protocol) -> Self {
        let end = |(addr, port): (Addr, Port)| {
            mix(addr.fold().wrapping_add(u64::from(port.number) << 8 | protocol as u64))
        };
        let [from, to] = [from, to].map(|it| (it.1.number, end(it)));
        Self { hash: from.1.wrapping_add(to.1) & !1 | u64::from(from > to) }
    }

    pub fn cell(self) -> u32 {
        self.hash as u32 % 65536
    }

    pub fn lease(self) -> u32 {
        self.hash as u32 % 16384
    }

    fn fingerprint(self) -> u32 {
        (self.hash >> u32::BITS) as u32
    }
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The flow's packets are only counted.
    Counting,
    /// Each packet is sampled.
    Sampling,
    /// Each packet is sampled, and the last sample qualified for a lease. TCP gets one only when
    /// both directions qualify.
    Approved,
    /// The flow is not sampled for one lease time.
    Declined,
    /// As `Declined`, after a reset that conntrack may have taken for invalid.
    Reset,
    /// The flow has a lease, and its packets leave through the exit device.
    Leased,
    /// As `Leased`, until the queue behind the exit device is empty and no packet can be overtaken.
    Queued,
    /// The flow has a lease, and its packets go straight into a pod.
    Direct,
}

/// What becomes of a packet at ingress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handling {
    Stack,
    /// The packet goes to the stack as a sample.
    Sample,
    Lease,
    /// The packet goes to the stack, once the conntrack entry of its tuple's last connection has
    /// been expired.
    Reopen,
}

/// What egress has learned from a sample.
#[derive(Clone, Copy, Debug)]
pub struct SampleResult {
    pub protocol: Protocol,
    /// Whether nothing stands in the way of a lease.
    pub is_eligible: bool,
    /// Whether conntrack has missed segments, so that each packet must correct its timeout.
    pub has_gap: bool,
}

/// From the lowest bit: the stage, a count of packets, an expiry time, and a fingerprint.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Cell {
    word: u64,
}

impl Cell {
    pub fn new(flow_hash: FlowHash, stage: Stage) -> Self {
        Self { word: u64::from(flow_hash.fingerprint()) << 32 | stage as u64 }
    }

    pub fn until(self, end: Moment) -> Self {
        Self { word: self.word & !0xffff_0000 | u64::from(end.units as u16) << 16 }
    }

    /// Changes the stage, and keeps the count and the expiry time.
    pub fn at(self, stage: Stage) -> Self {
        Self { word: self.word & !0xff | stage as u64 }
    }

    pub fn is(self, stage: Stage) -> bool {
        self.word as u8 == stage as u8
    }

    pub fn is_for(self, flow_hash: FlowHash) -> bool {
        (self.word >> 32) as u32 == flow_hash.fingerprint()
    }

    pub fn is_leased(self, now: Moment) -> bool {
        self.was_leased() && self.is_unexpired(now)
    }

    fn was_leased(self) -> bool {
        self.word as u8 >= Stage::Leased as u8
    }

    fn is_declined(self, now: Moment) -> bool {
        self.is(Stage::Declined) && self.is_unexpired(now)
    }

    fn end(self) -> Moment {
        Moment { units: self.word as u32 >> 16 }
    }

    fn is_unexpired(self, now: Moment) -> bool {
        self.ends_within(Moment::MOST_LEFT, now)
    }

    fn ends_within(self, units: u32, now: Moment) -> bool {
        self.end().units.wrapping_sub(now.units).wrapping_sub(1) & 0xffff < units
    }

    fn held(self, now: Moment) -> Self {
        self.until(Moment { units: now.units.wrapping_add(HOLD) })
    }

    fn count(self) -> u8 {
        (self.word >> 8) as u8
    }

    fn counted(self) -> Self {
        Self { word: self.word.wrapping_add(1 << 8) }
    }

    /// Whether another flow keeps this cell, as it has a lease or is on its way to one.
    pub fn is_taken(self, flow_hash: FlowHash, now: Moment) -> bool {
        !self.is_for(flow_hash) && (self.is_leased(now) || self.ends_within(HOLD, now))
    }

    /// How to handle an arriving packet, and the cell's next value.
    pub fn admit(self, flow_hash: FlowHash, signal: Signal, now: Moment) -> (Handling, Self) {
        let fresh = |stage| Self::new(flow_hash, stage).held(now);
        let counted = self.counted().held(now);
        let is_handshake = matches!(signal, Signal::Syn | Signal::SynAck);
        if signal == Signal::Syn && self.is_for(flow_hash) && self.is(Stage::Reset) {
            (Handling::Reopen, fresh(Stage::Counting))
        } else if !self.is_for(flow_hash) || is_handshake {
            // TCP in mid-stream may have had a lease, and then conntrack needs its timeouts.
            let (handling, stage) = match is_handshake || signal == Signal::Datagram {
                true => (Handling::Stack, Stage::Counting),
                false => (Handling::Sample, Stage::Sampling),
            };
            // Without a cell, each packet of a short connection would be sampled.
            let is_kept = self.is_taken(flow_hash, now) && (self.was_leased() || !is_handshake);
            (handling, if is_kept { self } else { fresh(stage) })
        } else if self.was_leased() {
            match self.is_unexpired(now) && matches!(signal, Signal::Ack | Signal::Datagram) {
                true => (Handling::Lease, self),
                false => (Handling::Sample, fresh(Stage::Approved)),
            }
        } else if self.is(Stage::Counting) {
            (
                Handling::Stack,
                if self.count() < THRESHOLD { counted } else { fresh(Stage::Sampling) },
            )
        } else if self.is(Stage::Declined) || self.is(Stage::Reset) {
            if self.is_unexpired(now) {
                (Handling::Stack, self)
            } else {
                (Handling::Sample, fresh(Stage::Sampling))
            }
        } else if self.count() < MAX_SAMPLES {
            (Handling::Sample, counted)
        } else {
            (Handling::Stack, fresh(Stage::Declined).until(now.plus_lease_time()))
        }
    }

    /// The cell's next value after a sample has reached egress, or `None` if a lease is due.
    /// `reverse` is the other direction's cell, unless another flow holds it.
    pub fn after_sample(
        self,
        flow_hash: FlowHash,
        reverse: Option<Self>,
        result: SampleResult,
        now: Moment,
    ) -> Option<Self> {
        let SampleResult { protocol, is_eligible, has_gap } = result;
        let reverse = reverse.filter(|_| protocol == Protocol::Tcp);
        let agrees = reverse.is_some_and(|it| it.is(Stage::Approved) || it.was_leased());
        if is_eligible && (agrees || protocol != Protocol::Tcp) {
            return None;
        }
        let stage = if is_eligible { Stage::Approved } else { Stage::Sampling };
        Some(if has_gap || reverse.is_some_and(|it| it.is_leased(now)) {
            Self::new(flow_hash, stage)
        } else if let Some(reverse) = reverse.filter(|it| it.is_declined(now)) {
            // With different expiry times, each direction would always find the other declined.
            Self::new(flow_hash, Stage::Declined).until(reverse.end())
        } else if !is_eligible {
            Self::new(flow_hash, Stage::Declined).until(now.plus_lease_time())
        } else if self.is_for(flow_hash) {
            self.at(stage)
        } else {
            Self::new(flow_hash, stage)
        })
    }

    /// For a flow whose lease waits for the agent to change its conntrack entry. Its samples are
    /// counted, so that it is declined if the agent is slow.
    pub fn waiting(self, flow_hash: FlowHash, result: SampleResult) -> Self {
        match result.has_gap || !self.is_for(flow_hash) {
            true => Self::new(flow_hash, Stage::Approved),
            false => self.at(Stage::Approved),
        }
    }

    /// Remembers a reset, unless another flow has the cell.
    pub fn reset(self, flow_hash: FlowHash, now: Moment) -> Self {
        if self.is_taken(flow_hash, now) {
            self
        } else {
            Self::new(flow_hash, Stage::Reset).until(now.plus_lease_time())
        }
    }

    /// Makes the next packet a sample, if it would only be counted.
    pub fn start_sampling(self, flow_hash: FlowHash) -> Self {
        if self.is_for(flow_hash) && self.is(Stage::Counting) {
            Self::new(flow_hash, Stage::Sampling).until(self.end())
        } else {
            self
        }
    }

    /// Ends the flow's use of its lease, so that the next packet goes through the stack.
    pub fn revoked(self, flow_hash: FlowHash) -> Self {
        if self.is_for(flow_hash) && self.was_leased() {
            Self::new(flow_hash, Stage::Sampling)
        } else {
            self
        }
    }
}
