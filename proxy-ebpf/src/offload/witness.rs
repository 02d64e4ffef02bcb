//! A packet as it was before the stack had it.

use proxy_common::{
    features::offload::{Side, Tracker},
    flow::{FlowKey, Seq, Step, table::Translation},
};

use super::side_of;
use crate::{
    kernel::{Buffer, Depth, NetDevice, Scratch, Skb, Ticket},
    maps::scratch,
    parse::Packet,
};

#[repr(C)]
pub struct Witness {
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
    pub has_history: bool,
    /// Until egress has seen it, or a copy of it.
    is_awaited: bool,
}

/// A driver hands the stack a list of packets, and all of them meet ingress first.
#[repr(C)]
pub struct Witnesses {
    ring: [Witness; Ticket::COUNT],
    taken: u32,
}

scratch!(WITNESSES, "witnesses", Witnesses);

impl Witnesses {
    pub fn take() -> Option<Scratch<Self>> {
        Scratch::take(&WITNESSES)
    }

    pub fn note(&mut self, skb: Skb, packet: &Packet, flow: Option<&Translation>) -> Option<()> {
        self.taken = self.taken.wrapping_add(1);
        let (ticket, buffer) = (Ticket::new(self.taken), skb.buffer());
        let witness = &mut self.ring[ticket.index()];
        witness.side = side_of(skb, packet)?;
        witness.key = packet.key;
        (witness.buffer, witness.device, witness.depth) = (buffer, buffer.device(), Depth::here());
        witness.tracker = tracker_of(flow);
        (witness.seq, witness.end) = (packet.segment.seq, packet.end);
        (witness.traffic_class, witness.is_marked) = (packet.traffic_class, skb.is_marked());
        (witness.has_history, witness.is_awaited) = (buffer.has_history(), true);
        skb.set_ticket(ticket);
        Some(())
    }

    /// A switch that floods a frame sends the copies first, and so that frame gets no lease.
    pub fn redeem(&mut self, skb: Skb, ticket: Ticket) -> Option<&Witness> {
        let witness = &mut self.ring[ticket.index()];
        let is_awaited = core::mem::take(&mut witness.is_awaited);
        (is_awaited && witness.buffer == skb.buffer()).then_some(witness)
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
