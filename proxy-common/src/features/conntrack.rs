//! What becomes of an entry of netfilter's conntrack when a packet could open a flow with its tuple.

use crate::{
    base::net::{Peer, Protocol},
    choose::{Tables, Target, local_address},
    flow::{FlowKey, Seq},
};

/// `enum tcp_conntrack`, which is part of the kernel's interface.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpState(pub u8);

impl TcpState {
    pub const SYN_SENT: Self = Self(1);
    pub const SYN_RECEIVED: Self = Self(2);
    pub const ESTABLISHED: Self = Self(3);
    pub const FIN_WAIT: Self = Self(4);
    pub const CLOSE_WAIT: Self = Self(5);
    pub const LAST_ACK: Self = Self(6);
    pub const TIME_WAIT: Self = Self(7);
    pub const CLOSE: Self = Self(8);

    /// On a SYN, conntrack would replace such an entry with one that lacks our NAT.
    pub fn has_ended(self) -> bool {
        self == Self::TIME_WAIT || self == Self::CLOSE
    }
}

/// `enum tcp_bit_set`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SegmentKind(pub u8);

impl SegmentKind {
    pub const RESET: Self = Self(4);
}

/// `enum ip_conntrack_status`, which is part of the kernel's interface.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    pub const SEEN_REPLY: Self = Self(1 << 1);
    /// UDP has been in use for over two seconds.
    pub const ASSURED: Self = Self(1 << 2);
    pub const DNAT: Self = Self(1 << 5);
    /// Of the source or the destination.
    pub const NAT: Self = Self(1 << 4 | Self::DNAT.0);
    /// Netfilter shifts its sequence numbers.
    pub const SEQ_ADJUST: Self = Self(1 << 6);
    pub const HELPER: Self = Self(1 << 13);

    pub fn has(self, bit: Self) -> bool {
        self.0 & bit.0 != 0
    }
}

/// The part of an entry that the programs read.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    /// The source of replies: the backend, if the entry has a DNAT.
    pub responder: Peer,
    /// Their destination: the client, or the address that masquerades it.
    pub initiator: Peer,
    pub status: Status,
    /// Only for TCP.
    pub state: TcpState,
    pub last_kind: SegmentKind,
    /// The end and the acknowledgement of the last TCP segment that was within its window.
    pub last_followed: [Seq; 2],
    /// Whether the tuple that was looked up is that of the replies.
    pub is_reply: bool,
}

impl Entry {
    /// Whether it would lose least by giving up its source port: it is over, or a single query.
    pub fn can_spare_port(&self, protocol: Protocol) -> bool {
        let is_query = self.status.has(Status::SEEN_REPLY) && !self.status.has(Status::ASSURED);
        match protocol {
            // After a lease, conntrack cannot tell a true reset, and stays in its state.
            Protocol::Tcp => self.state.has_ended() || self.last_kind == SegmentKind::RESET,
            Protocol::Udp => is_query,
            Protocol::Sctp => false,
        }
    }

    /// Whether a SYN or a datagram for `target` belongs to this entry. If not, the entry must go.
    pub fn holds(&self, tables: impl Tables, packet: &FlowKey, target: &Target) -> bool {
        if packet.protocol == Protocol::Tcp && self.state.has_ended() {
            return false;
        }
        let is_translated = !self.responder.is(&packet.destination());
        // Anyone can forge a SYN, and an established connection may be draining.
        let is_open = packet.protocol == Protocol::Tcp && self.state == TcpState::ESTABLISHED;
        self.is_reply
            || (is_translated && is_open)
            || (target.still_serves(tables, target.frontend.service, self.responder)
                && (self.initiator.addr == packet.src
                    || local_address(tables, &self.initiator.addr).is_some()))
    }
}
