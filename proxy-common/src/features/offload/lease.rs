//! A lease: what the stack did to one direction of a flow, to be repeated for its next packets.

use super::{FlowHash, LEASE_BYTES, Moment};
use crate::{
    base::net::IfIndex,
    flow::{FlowKey, Owner, Seq, Token},
    layout,
    node::{Epoch, shortcuts::Generation},
    service::ServiceId,
};

layout! {
    /// A packet as it comes or goes, but for its tuple.
    pub struct Side [20] {
        pub device: IfIndex,
        /// The frame's destination and source.
        pub macs: [u32; 3],
        /// The packet's size on the wire.
        pub size: u16,
        pub hop_limit: u8,
        pub dscp: u8,
    }
}

impl Side {
    pub fn has_macs_of(&self, other: &Self) -> bool {
        let ([a, b, c], [d, e, f]) = (self.macs, other.macs);
        (a ^ d) | (b ^ e) | (c ^ f) == 0
    }

    pub fn is_unicast(&self) -> bool {
        self.macs[0].to_ne_bytes()[0] & 1 == 0
    }

    /// Whether the stack's verdict on this packet holds for another. A larger one could exceed an MTU.
    pub fn covers(&self, other: &Self) -> bool {
        (self.device, self.hop_limit, self.dscp) == (other.device, other.hop_limit, other.dscp)
            && self.has_macs_of(other)
            && self.size >= other.size
    }
}

layout! {
    /// The flow in our own table that must go on seeing the packets.
    pub struct Tracker [12] {
        pub owner: Owner,
        pub sees_requests: bool,
        pub _pad: [u8; 3],
    }
}

impl Tracker {
    pub fn exists(&self) -> bool {
        self.owner.token != Token::RETIRED
    }
}

layout! {
    pub struct Lease [192] {
        /// The packets as they come, and as they go.
        pub key: FlowKey,
        pub to: FlowKey,
        pub arrival: Side,
        pub departure: Side,
        /// The hash of the answers to `to`.
        pub reverse: FlowHash,
        pub service: ServiceId,
        /// Our table's flow at each hook. A flow that the CNI masquerades may have a null binding
        /// on its way out.
        pub ingress_tracker: Tracker,
        pub egress_tracker: Tracker,
        /// Changes with every grant, and is locked during one.
        pub token: Token,
        pub until: Moment,
        /// A UDP lease ends with this epoch, so that its backend is checked again.
        pub epoch: Epoch,
        pub priority: u32,
        /// The sequence number after the last byte that may still wait in a queue.
        pub queued: Seq,
        /// What the last packet acknowledged, and so the number of a valid reset from the other
        /// end.
        pub acknowledged: Seq,
        /// The TCP sequence number at the grant.
        pub first: Seq,
        /// Whether the packets go to the endpoint.
        pub is_request: bool,
        pub translates: bool,
        /// Whether the lease holds only as long as conntrack has an entry from `key` to `to`.
        pub needs_entry: bool,
        pub generation: Generation,
    }
}

impl Lease {
    pub fn is_live(&self, now: Moment) -> bool {
        self.until.units.wrapping_sub(now.units).wrapping_sub(1) < Moment::MOST_LEFT
    }

    /// Whether a TCP segment lies within [`LEASE_BYTES`] of the lease's first.
    pub fn reaches(&self, seq: Seq) -> bool {
        seq.number.wrapping_sub(self.first.number).wrapping_add(LEASE_BYTES) < 2 * LEASE_BYTES
    }

    pub fn is_for(&self, key: &FlowKey) -> bool {
        self.key.protocol == key.protocol
            && self.key.goes((&key.src, key.src_port), (&key.dst, key.dst_port))
    }
}
