//! What the programs and the agent read of an entry of netfilter's conntrack.

use crate::flow::{FlowKey, Seq};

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

    /// On a SYN, conntrack replaces such an entry.
    pub fn has_ended(self) -> bool {
        self == Self::TIME_WAIT || self == Self::CLOSE
    }
}

/// `enum ip_conntrack_status`, which is part of the kernel's interface.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    pub const SEEN_REPLY: Self = Self(1 << 1);
    /// UDP has been in use for over two seconds.
    pub const ASSURED: Self = Self(1 << 2);
    pub const CONFIRMED: Self = Self(1 << 3);
    pub const DNAT: Self = Self(1 << 5);
    /// The source or the destination is translated.
    pub const NAT: Self = Self(1 << 4 | Self::DNAT.0);
    /// Netfilter shifts its sequence numbers.
    pub const SEQ_ADJUST: Self = Self(1 << 6);
    pub const HELPER: Self = Self(1 << 13);

    pub fn has(self, bit: Self) -> bool {
        self.0 & bit.0 != 0
    }
}

/// The `IP_CT_TCP_FLAG_` bits of one side, which are part of the kernel's interface.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpFlags(pub u8);

impl TcpFlags {
    /// Segments beyond its window count as valid.
    pub const BE_LIBERAL: Self = Self(0x08);
    pub const DATA_UNACKNOWLEDGED: Self = Self(0x10);
    /// A reset for this side is checked against the last acknowledgement that conntrack followed.
    pub const MAXACK_SET: Self = Self(0x20);

    pub fn has(self, bit: Self) -> bool {
        self.0 & bit.0 != 0
    }
}

/// How conntrack has classed one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    Answered,
    Unanswered,
    /// A `notrack` rule has matched the packet.
    Exempt,
    /// The packet is invalid, or conntrack has not seen it.
    None,
}

impl Tracking {
    /// From `skb->_nfct`: a pointer to the entry, with `enum ip_conntrack_info` in its low bits.
    pub fn of(word: usize) -> Self {
        match (word & !7, word & 7) {
            (0, 7) => Self::Exempt,
            (0, _) => Self::None,
            (_, 0 | 3) => Self::Answered,
            _ => Self::Unanswered,
        }
    }
}

/// The part of an entry that the programs read.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub status: Status,
    /// Only for TCP.
    pub state: TcpState,
    /// The end and the acknowledgement of the last TCP segment that was within its window.
    pub last_followed: [Seq; 2],
    /// The flags of the side that would send the tuple that was looked up, and of the other.
    pub tcp_flags: [TcpFlags; 2],
    /// The highest acknowledgement that conntrack has followed from the sender of that tuple.
    pub max_ack: Seq,
    /// Whether the tuple that was looked up is that of the replies.
    pub is_reply: bool,
    /// The entry's two tuples. Only their addresses and ports are set.
    pub original: FlowKey,
    pub reply: FlowKey,
}

impl Entry {
    pub fn is_liberal(&self) -> bool {
        self.tcp_flags[0].has(TcpFlags::BE_LIBERAL) & self.tcp_flags[1].has(TcpFlags::BE_LIBERAL)
    }

    /// Whether a packet for a frontend is of a flow that netfilter goes on translating.
    pub fn holds_packet(&self) -> bool {
        self.is_reply || self.status.has(Status::DNAT)
    }
}
