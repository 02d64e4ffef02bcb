//! Tracked flows.
//!
//! A flow is two map entries, one for each direction: "a packet with this key becomes that". Each
//! direction writes only to its own entry, and [`Phase::of`] reads both to judge the whole.

mod expiry;
mod filter;
mod key;
#[cfg(test)]
mod tests;
mod tracking;

pub use self::{expiry::*, filter::*, key::*, tracking::*};
use crate::{
    choice, layout,
    net::{IfIndex, Seconds},
    node::Epoch,
    service::ServiceId,
};

choice! {
    pub enum FlowKind {
        /// Arrived for a frontend. Ingress gives it the backend's address.
        Service,
        /// The second leg of a `Service` flow. Egress gives it the node's address.
        Masquerade,
        /// Sent to a frontend by the node itself. Egress changes both addresses and routes anew.
        FromNode,
        /// Not for a Service, but tracked so that its answers cannot be taken for another flow's.
        Guard,
    }
}

choice! {
    pub enum Direction {
        Request,
        Reply,
    }
}

layout! {
    /// Ties the two entries of a flow together. Whoever swaps it for zero may delete them.
    pub struct Token [4] {
        pub token: u32,
    }
}

layout! {
    /// One direction of a flow.
    pub struct Flow [88] {
        /// What packets become. The other direction's key is `to.answer()`.
        pub to: FlowKey,
        pub service: ServiceId,
        pub token: Token,
        pub created: Seconds,
        pub last_seen: Seconds,
        /// When the backend was last known to be serving.
        pub epoch: Epoch,
        /// The device by which a `FromNode` flow first tried to leave.
        pub origin: IfIndex,
        /// What this direction last acknowledged. While it is opening, its SYN's sequence number.
        pub ack: Seq,
        /// What follows the last segment that it sent.
        pub next: Seq,
        /// Where its `ending` stands.
        pub end: Seq,
        pub kind: FlowKind,
        pub direction: Direction,
        pub progress: Progress,
        pub ending: Ending,
        /// Whether a `Service` flow gets a `Masquerade` leg.
        pub masquerade: bool,
        /// Whether it is redirected past the host's stack.
        pub fast: bool,
        pub _pad: u16,
    }
}
