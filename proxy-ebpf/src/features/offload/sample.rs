//! Samples: what a packet looked like at ingress, before the stack changed it.

use proxy_common::{
    features::offload::{Side, Tracker},
    flow::{FlowKey, Seq, Step, table::Translation},
};

use super::side_of;
use crate::{
    kernel::{Buffer, Depth, NetDevice, Skb, global},
    maps::scratch,
    marks,
    parse::Packet,
};

#[repr(C)]
pub struct Sample {
    pub key: FlowKey,
    pub buffer: Buffer,
    pub device: NetDevice,
    pub depth: Depth,
    pub side: Side,
    pub tracker: Tracker,
    pub seq: Seq,
    pub end: u32,
    pub traffic_class: u8,
    pub is_marked: bool,
    pub has_metadata: bool,
    /// True until egress has seen the packet, or a copy of it.
    is_awaited: bool,
}

const SLOTS: usize = 32;

/// A ring of samples, since a driver hands the stack a list of packets, and all of them meet
/// ingress first.
#[repr(C)]
pub struct Samples {
    ring: [Sample; SLOTS],
    taken: u32,
}

scratch!(SAMPLES, "samples", Samples);

global! {
    /// Notes a packet that is about to enter the stack, and its flow in our own table.
    pub fn take_sample(skb: Skb, packet: &Packet, flow: Option<&Translation>) {
        SAMPLES.borrow(|samples| samples.note(skb, packet, flow));
    }
}

/// Lends the sample in a slot, if it was taken of this very packet.
pub fn with_sample(skb: Skb, slot: u32, check: impl FnOnce(&Sample)) {
    SAMPLES.borrow(|samples| samples.take(skb, slot).map(check));
}

impl Samples {
    fn note(&mut self, skb: Skb, packet: &Packet, flow: Option<&Translation>) -> Option<()> {
        self.taken = self.taken.wrapping_add(1);
        let (slot, buffer) = (self.taken as usize % SLOTS, skb.buffer());
        let sample = &mut self.ring[slot];
        sample.side = side_of(skb, packet)?;
        sample.key = packet.key;
        (sample.buffer, sample.device, sample.depth) = (buffer, buffer.device(), Depth::here());
        sample.tracker = tracker_of(flow);
        (sample.seq, sample.end) = (packet.segment.seq, packet.end);
        (sample.traffic_class, sample.is_marked) = (packet.traffic_class, skb.is_marked());
        (sample.has_metadata, sample.is_awaited) = (buffer.has_metadata(), true);
        marks::set_sample(skb, slot as u32);
        Some(())
    }

    /// A switch that floods a frame sends the copies first, and so that frame gets no lease.
    fn take(&mut self, skb: Skb, slot: u32) -> Option<&Sample> {
        let sample = &mut self.ring[slot as usize % SLOTS];
        let is_awaited = core::mem::take(&mut sample.is_awaited);
        (is_awaited && sample.buffer == skb.buffer()).then_some(sample)
    }
}

/// The flow, if this is the hook at which it takes note of the packet.
pub fn tracker_of(flow: Option<&Translation>) -> Tracker {
    match flow {
        Some(&Translation { owner, step: step @ (Step::Dnat | Step::ReverseDnat), .. }) => {
            Tracker { owner, sees_requests: step == Step::Dnat, _pad: [0; 3] }
        }
        _ => Tracker::default(),
    }
}
