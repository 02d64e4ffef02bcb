//! What a lease needs of a TCP connection's conntrack entry, which misses the leased segments.
//!
//! No program can change these parts of an entry, so the programs ask the agent.

use crate::{
    choice,
    features::conntrack::{Entry, TcpFlags},
    flow::{FlowKey, Seq},
    layout,
};

/// The most bytes that one lease carries.
pub const LEASE_BYTES: u32 = 1 << 29;

choice! {
    pub enum Change {
        /// Accept segments beyond the window.
        BeLiberal,
        /// Be liberal, and also stop checking resets: after 2 GiB a valid one would look older than
        /// the last acknowledgement that conntrack followed.
        ForgetAcks,
        /// Close the entry: a valid reset has passed, and conntrack could not tell.
        Close,
    }
}

impl Change {
    /// What must be done before a lease from `seq` on. `entry` was found by the answers' tuple.
    pub fn needed_by(entry: &Entry, seq: Seq) -> Option<Self> {
        // A segment that is sent again may lie a little behind.
        let ahead = seq.number.wrapping_sub(entry.max_ack.number);
        let is_far = (LEASE_BYTES..LEASE_BYTES.wrapping_neg()).contains(&ahead);
        if is_far && entry.tcp_flags[0].has(TcpFlags::MAXACK_SET) {
            Some(Self::ForgetAcks)
        } else {
            (!entry.is_liberal()).then_some(Self::BeLiberal)
        }
    }
}

layout! {
    pub struct EntryChange [48] {
        /// Either tuple of the entry.
        pub tuple: FlowKey,
        pub change: Change,
        pub _pad: [u8; 7],
    }
}
