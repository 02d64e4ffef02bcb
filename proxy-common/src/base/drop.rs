//! Why a packet is dropped.

use crate::choice;

choice! {
    pub enum DropReason {
        /// No node has a usable endpoint. The client is refused.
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
        /// The packet's transport header is cut short, or hidden behind too many extension headers.
        Malformed,
        /// The kernel could not change the packet, or not send it on.
        RewriteFailed,
        /// The kernel had no memory for a new flow, as at the limit of the agent's cgroup.
        OutOfMemory,
        /// An ICMP redirect that names a backend or a client which its receiver knows by another
        /// address.
        IcmpRedirect,
        /// Netfilter's table is at `nf_conntrack_max`. Conntrack drops and counts these itself.
        ConntrackFull,
        /// The encapsulated packet would exceed the route's MTU. The client gets an ICMP error.
        TooBig,
        /// Another node has encapsulated the packet for a backend or a frontend that is not here.
        Misdirected,
        /// The backend has left its Service and no longer answers. The client gets a reset.
        BackendGone,
    }
}
