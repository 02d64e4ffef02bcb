//! The offload: once the stack has forwarded a packet, the flow's next packets get the same
//! treatment without the stack.
//!
//! Ingress notes one packet of a flow as a *sample*. If egress sees it again, the difference is
//! what the stack does to this flow, and becomes a *lease* that lasts for less than a second.

mod cell;
mod entry;
mod lease;
mod moment;
#[cfg(test)]
mod tests;

pub use cell::{Cell, FlowHash, Handling, SampleResult, Stage};
pub use entry::{Change, EntryChange, LEASE_BYTES};
pub use lease::{Lease, Side, Tracker};
pub use moment::Moment;

use crate::{base::net::Seconds, choice, features::conntrack::TcpState, layout};

layout! {
    pub struct OffloadSettings [16] {
        /// Conntrack's timeouts for TCP.
        pub established: Seconds,
        pub close_wait: Seconds,
        pub unacknowledged: Seconds,
        pub is_on: bool,
        /// Whether entries may have missed parts of their connections.
        pub tolerates_gaps: bool,
        pub _pad: [u8; 2],
    }
}

impl OffloadSettings {
    /// The timeout of an entry that has missed segments. Conntrack then no longer follows their
    /// numbers, and would take the last data that it saw for unacknowledged for good.
    pub fn timeout(&self, state: TcpState, awaits_ack: bool) -> Option<Seconds> {
        let idle = match state {
            TcpState::ESTABLISHED => self.established,
            TcpState::CLOSE_WAIT => self.close_wait,
            _ => return None,
        };
        let is_shorter = awaits_ack && self.unacknowledged.seconds < idle.seconds;
        Some(if is_shorter { self.unacknowledged } else { idle })
    }
}

choice! {
    /// Why a flow with an endpoint at one end stays with the stack.
    pub enum DeclineReason {
        /// Another TC program or filter waits for its packets where they arrive.
        #[strum(serialize = "tc_filter")]
        Filter,
        Marked,
        /// The sample left the kernel on its way, as for `NFQUEUE`.
        Queued,
        /// The flow is protected by IPsec, or a tunnel takes its far end from the packet.
        Tunnel,
        /// The stack changes more than addresses, ports and the hop limit.
        Mangled,
        /// The conntrack entry is closing or has a helper or a zone, or the packet is invalid.
        Conntrack,
        /// Another flow holds the cell or the lease's slot.
        NoRoom,
        /// A rule on the node could depend on the bypassed packets, or no agent watches the rules.
        Observed,
    }
}
