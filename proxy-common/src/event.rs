//! What the kernel programs report: counters, and events while someone listens.

use crate::{
    choice,
    handshake::{Micros, Outcome},
    layout,
    nat::Engine,
    net::{Peer, Protocol},
    service::ServiceId,
};

choice! {
    pub enum DropReason {
        /// No node has a usable endpoint. The client is told so.
        NoEndpoints,
        /// The traffic policy asks for an endpoint on this node, and there is none.
        NoLocalEndpoints,
        /// The client is outside the frontend's source ranges.
        SourceNotAllowed,
        FlowTableFull,
        SourcePortsExhausted,
        /// The backend already has a connection with this tuple; the client's retry gets another.
        TupleInUse,
        /// The flow or its Service was being rewritten at that instant; a retry succeeds.
        Changing,
        /// Its transport header is cut short, or hidden behind too many extension headers.
        Malformed,
        /// The kernel could not change the packet, or not send it on.
        RewriteFailed,
        /// The kernel had no memory for a new flow, as at the limit of the agent's cgroup.
        OutOfMemory,
        /// An ICMP redirect that names a backend or a client which its receiver knows by another
        /// address.
        IcmpRedirect,
        /// Netfilter's table is at `nf_conntrack_max`, or has no memory.
        ConntrackFull,
        /// It would not fit the route once it is wrapped. The client is told so.
        TooBig,
        /// Another node has wrapped it for a backend or a frontend that this one does not have.
        Misdirected,
    }
}

impl DropReason {
    pub const ALL: [Self; 14] = [
        Self::NoEndpoints,
        Self::NoLocalEndpoints,
        Self::SourceNotAllowed,
        Self::FlowTableFull,
        Self::SourcePortsExhausted,
        Self::TupleInUse,
        Self::Changing,
        Self::Malformed,
        Self::RewriteFailed,
        Self::OutOfMemory,
        Self::IcmpRedirect,
        Self::ConntrackFull,
        Self::TooBig,
        Self::Misdirected,
    ];

    /// As metrics and commands print it.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoEndpoints => "no_endpoints",
            Self::NoLocalEndpoints => "no_local_endpoints",
            Self::SourceNotAllowed => "source_not_allowed",
            Self::FlowTableFull => "flow_table_full",
            Self::SourcePortsExhausted => "source_ports_exhausted",
            Self::TupleInUse => "tuple_in_use",
            Self::Changing => "changing",
            Self::Malformed => "malformed",
            Self::RewriteFailed => "rewrite_failed",
            Self::OutOfMemory => "out_of_memory",
            Self::IcmpRedirect => "icmp_redirect",
            Self::ConntrackFull => "conntrack_full",
            Self::TooBig => "too_big",
            Self::Misdirected => "misdirected",
        }
    }
}

layout! {
    /// Kept for each CPU.
    pub struct Counters [328] {
        /// By [`DropReason`], with room for more.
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
        /// By [`crate::offload::Obstacle`].
        pub leases_refused: [u64; 8],
        /// By [`Outcome`]. Those of unknown outcome found no room.
        pub handshakes: [u64; 4],
        /// What the answered ones have taken together.
        pub handshake_micros: u64,
        pub packets_wrapped: u64,
        pub packets_unwrapped: u64,
        pub packets_in_xdp: u64,
    }
}

choice! {
    pub enum Path {
        Socket,
        Packet,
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
        /// Of a backend choice on the packet path.
        pub engine: Engine,
        pub outcome: Outcome,
        pub waited: Micros,
        pub _pad: u32,
    }
}
