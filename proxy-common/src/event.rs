//! What the kernel programs report: counters, and events while someone listens.

use crate::{
    base::{
        drop::DropReason,
        net::{Peer, Protocol},
    },
    choice,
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
        /// The programs never wait for a reader, so readers count this in [`EventCount::Lost`].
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
        /// By the monotonic clock.
        pub time: Micros,
    }
}

impl Event {
    pub fn is_failure(&self) -> bool {
        self.dropped || self.outcome.is_failure()
    }
}

/// The programs write events into this many slots in turn. Readers only copy them, so any number
/// can follow, each at its own pace.
pub const EVENT_SLOTS: u64 = 4096;

layout! {
    pub struct EventSlot [104] {
        /// The event's place among all events, from 1. It is written last.
        pub number: u64,
        pub event: Event,
    }
}

choice! {
    /// Which events a reader wants. It indexes the times until which they are written.
    pub enum EventScope {
        Failures,
        All,
    }
}

choice! {
    /// Indexes the counts of events.
    pub enum EventCount {
        Written,
        /// Overwritten before a trace had read them.
        Lost,
    }
}
