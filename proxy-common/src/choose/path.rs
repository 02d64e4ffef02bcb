//! Whether a connection is translated once in its socket, or packet by packet.

use crate::{
    base::{drop::DropReason, net::Protocol},
    node::Settings,
    service::{Client, Frontend, FrontendKind},
};

/// A socket call on this node. The questions come in the order of their cost.
pub trait Caller {
    fn protocol(&self) -> Protocol;
    /// Whether the call is `connect`, and not `sendto` on an unconnected socket.
    fn connects(&self) -> bool;
    /// Whether the socket is tied to an address or a device.
    fn is_bound(&self) -> bool;
    /// Whether it is in the node's network namespace, and not a pod's.
    fn is_on_node(&self) -> bool;
    fn is_multipath(&self) -> bool;
    /// Whether netfilter looks at the packets that its namespace sends.
    fn has_output_hook(&self) -> bool;
    fn has_sidecar(&self) -> bool;
}

/// Why a socket call is left to the packet path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketPath {
    /// SCTP has no hook, and connected UDP could not follow a change of backend without an error.
    Protocol,
    /// The frontend needs the client's address, its clients would redial the backend for ever, or
    /// its Service has opted out.
    Frontend,
    /// A bound socket's source may not suit the backend, and only the packet path can change it.
    Bound,
    /// An MPTCP socket takes its peer's name from its first subflow, past our hook.
    Multipath,
    /// `--socket-lb` leaves this client out.
    Disabled,
    /// A pod's connection to an external frontend may need masquerading.
    ExternalFrontend,
    MasqueradeAll,
    /// The pod's own netfilter rules may tell a Service's address from a backend's.
    OutputHook,
    /// A mesh sidecar routes by the original destination.
    Sidecar,
    /// The chosen backend is a frontend too, and the connection would be balanced again.
    BackendIsFrontend,
}

/// What kind of client the caller is, if its socket may be translated.
pub fn socket_path(
    caller: &impl Caller,
    frontend: &Frontend,
    settings: &Settings,
) -> Result<Client, PacketPath> {
    let require = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
    let protocol = if caller.connects() { Protocol::Tcp } else { Protocol::Udp };
    require(caller.protocol() == protocol, PacketPath::Protocol)?;
    require(!frontend.packet_path_only, PacketPath::Frontend)?;
    require(!caller.is_bound(), PacketPath::Bound)?;
    require(!caller.is_multipath(), PacketPath::Multipath)?;
    if caller.is_on_node() {
        // Routing gives the node the very source address that masquerading would.
        require(settings.translate_node_sockets, PacketPath::Disabled)?;
        return Ok(Client::Node);
    }
    require(settings.translate_pod_sockets, PacketPath::Disabled)?;
    require(frontend.kind == FrontendKind::ClusterIp, PacketPath::ExternalFrontend)?;
    require(!settings.masquerade_all, PacketPath::MasqueradeAll)?;
    require(!caller.has_output_hook(), PacketPath::OutputHook)?;
    require(!caller.has_sidecar(), PacketPath::Sidecar)?;
    Ok(Client::Pod)
}

/// Whether the call of a pod that has no packet programs is translated after all. It is not where
/// a proxy in the pod may take it, which routes by the Service's address.
pub fn is_rescued(caller: &impl Caller) -> bool {
    caller.protocol() == Protocol::Udp || !(caller.has_output_hook() || caller.has_sidecar())
}

/// Whether the socket call itself fails when no backend is chosen. Any other failure is left to the
/// packet path, where a retransmission may yet find one.
pub fn refuses_in_socket(protocol: Protocol, failure: DropReason) -> bool {
    protocol == Protocol::Tcp && failure == DropReason::NoEndpoints
}
