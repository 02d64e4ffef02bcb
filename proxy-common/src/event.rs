//! What the kernel programs report: counters, and events while someone listens.

use crate::{
    base::{
        drop::DropReason,
        net::{Peer, Protocol},
    },
    features::handshake::{Micros, Outcome},
    layout,
    node::nat::{Engine, Path},
    service::ServiceId,
};

layout! {
    /// The datapath's counters. Each CPU has its own.
    pub struct Counters [328] {
        /// By [`crate::base::drop::DropReason`], with room for more.
        pub drops: [u64; 16],
        /// By [`Engine`].
        pub flows_opened: [u64; 2],
        pub ports_allocated: u64,
        /// Source ports that were tried and found taken.
        pub port_collisions: u64,
        pub events_lost: u64,
        /// UDP flows that were ended because their backend had gone, by family.
        pub stale_flows: [u64; 2],
        pub packets_offloaded: u64,
        pub leases_granted: u64,
        /// By [`crate::features::offload::DeclineReason`].
        pub leases_refused: [u64; 8],
        /// By [`Outcome`]. A handshake's outcome is unknown if its bucket was full.
        pub handshakes: [u64; 4],
        /// The total latency of the answered handshakes.
        pub handshake_micros: u64,
        pub packets_encapsulated: u64,
        pub packets_decapsulated: u64,
        pub packets_in_xdp: u64,
    }
}

layout! {
    /// A backend choice, the outcome of its handshake, or a drop.
    pub struct Event [96] {
        /// A socket has no address until its handshake, and before that this is unspecified.
        pub client: Peer,
        pub frontend: Peer,
        /// Unless `dropped`.
        pub backend: Peer,
        pub service: ServiceId,
        pub protocol: Protocol,
        pub path: Path,
        pub masquerade: bool,
        pub dropped: bool,
        /// If `dropped`.
        pub reason: DropReason,
        /// Whether extension headers hid the protocol and the ports.
        pub is_opaque: bool,
        /// Set only for a backend choice on the packet path.
        pub engine: Engine,
        pub outcome: Outcome,
        pub waited: Micros,
        pub _pad: u32,
    }
}
