//! Whether a connection is translated once in its socket, or packet by packet.

use super::{Choice, Tables, Target, local_address};
use crate::{
    base::{
        drop::DropReason,
        net::{Addr, Peer, Protocol},
    },
    node::{LOOPBACK, NodeSettings, nat::Engine, shortcuts::Permit},
    service::{Algorithm, Client, EndpointKey, Frontend, FrontendKind},
};

/// A socket call on this node. The methods come in the order of their cost.
pub trait Caller {
    fn protocol(&self) -> Protocol;
    /// Whether the call is `connect`, and not `sendto` on an unconnected socket.
    fn connects(&self) -> bool;
    /// Whether the socket is tied to an address or a device.
    fn is_bound(&self) -> bool;
    /// Whether the socket is in the node's network namespace, and not a pod's.
    fn is_on_node(&self) -> bool;
    fn is_multipath(&self) -> bool;
    /// Whether netfilter has rules in the socket's namespace.
    fn has_own_rules(&self) -> bool;
    fn has_sidecar(&self) -> bool;
}

/// Which sockets the socket path may translate on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketPolicy {
    /// `--socket-lb` names the sockets, whatever the node's rules are.
    Forced,
    /// Netfilter translates nothing here, so its rules would see no frontend either way.
    OwnTable,
    /// Only pods' sockets, since none of the node's rules would treat them differently.
    Pods,
    Withheld,
}

impl SocketPolicy {
    pub fn of(permit: Permit, engine: Engine, is_agent_running: impl FnOnce() -> bool) -> Self {
        match (permit, engine) {
            (Permit::Forced, _) => Self::Forced,
            (_, Engine::Bpf) => Self::OwnTable,
            _ if permit.holds(is_agent_running) => Self::Pods,
            _ => Self::Withheld,
        }
    }
}

/// Why a socket call is left to the packet path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketPath {
    /// SCTP has no hook, and connected UDP could not follow a change of backend without an error.
    Protocol,
    /// An error that a backend causes would name it, and not the Service.
    Datagram,
    /// The frontend needs the client's address, its clients would redial the backend for ever, or
    /// its Service has opted out.
    Frontend,
    /// A bound socket's source may not suit the backend, and only the packet path can change it.
    Bound,
    /// An MPTCP socket takes its peer's name from its first subflow, past our hook.
    Multipath,
    /// `--socket-lb` leaves this client out.
    Disabled,
    /// The node's own packets meet its rules before they are translated.
    NodeSocket,
    /// A rule on the node could treat a translated socket differently, or no agent watches the
    /// rules.
    Observed,
    /// A pod's connection to an external frontend may need masquerading.
    ExternalFrontend,
    MasqueradeAll,
    /// The pod's own netfilter rules may tell a Service's address from a backend's.
    OwnRules,
    /// A mesh sidecar routes by the original destination.
    Sidecar,
    /// The client or the node is among the backends, or the client is not detected as a pod.
    NeedsNat,
    /// The chosen backend is a frontend too, and the connection would be balanced again.
    BackendIsFrontend,
}

/// What kind of client the caller is, if its socket may be translated.
pub fn socket_path(
    caller: &impl Caller,
    frontend: &Frontend,
    (settings, socket_policy): (&NodeSettings, SocketPolicy),
) -> Result<Client, PacketPath> {
    let require = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
    let protocol = if caller.connects() { Protocol::Tcp } else { Protocol::Udp };
    require(caller.protocol() == protocol, PacketPath::Protocol)?;
    require(caller.connects() || socket_policy == SocketPolicy::Forced, PacketPath::Datagram)?;
    // A socket that connects has no source address yet to match or to remember.
    let needs_source = frontend.has_affinity() || frontend.source_ranges.id != 0;
    require(!frontend.packet_path_only && !needs_source, PacketPath::Frontend)?;
    require(!caller.is_bound(), PacketPath::Bound)?;
    require(!caller.is_multipath(), PacketPath::Multipath)?;
    if caller.is_on_node() {
        // Routing gives the node the very source address that masquerading would.
        require(settings.translate_node_sockets, PacketPath::Disabled)?;
        let meets_rules = matches!(socket_policy, SocketPolicy::Pods | SocketPolicy::Withheld);
        require(!meets_rules, PacketPath::NodeSocket)?;
        // Unlike a pod, the node has no one address that the socket is sure to get.
        require(frontend.algorithm != Algorithm::SourceHash, PacketPath::Frontend)?;
        return Ok(Client::Node);
    }
    require(settings.translate_pod_sockets, PacketPath::Disabled)?;
    require(frontend.kind == FrontendKind::ClusterIp, PacketPath::ExternalFrontend)?;
    require(!settings.masquerade_all, PacketPath::MasqueradeAll)?;
    require(socket_policy != SocketPolicy::Withheld, PacketPath::Observed)?;
    require(!caller.has_own_rules(), PacketPath::OwnRules)?;
    require(!caller.has_sidecar(), PacketPath::Sidecar)?;
    Ok(Client::Pod)
}

/// Whether netfilter would do more to a pod's connection than to change its destination.
///
/// This goes by the Service and not by the chosen backend alone, since the packet path chooses
/// again, and such a backend would get less than its share.
#[inline(never)]
pub fn needs_nat(
    tables: impl Tables,
    target: &Target,
    choice: &Choice,
    settings: &NodeSettings,
) -> bool {
    let (client, family) = (&choice.client.addr, choice.backend.addr.family());
    let is_backend = |addr: &Addr| {
        let backend = Peer::new(*addr, choice.backend.port);
        tables.endpoint(&EndpointKey { service: target.frontend.service, backend }).is_some()
    };
    let pods = settings.pod_test(family);
    (pods.by_source && !pods.covers(*client))
        || is_backend(client)
        || tables.device(LOOPBACK, |node| is_backend(node.source(family))) == Some(true)
        || local_address(tables, &choice.backend.addr).is_some()
}

/// Whether to translate the socket call of a pod that has no packet programs, on a node where
/// nothing else would serve it. A call that a proxy in the pod may intercept is left alone, because
/// such a proxy routes by the Service's address.
pub fn is_translated_without_programs(caller: &impl Caller, frontend: &Frontend) -> bool {
    !frontend.packet_path_only
        && (caller.protocol() == Protocol::Udp || !(caller.has_own_rules() || caller.has_sidecar()))
}

/// Whether the socket call itself fails when no backend is chosen. Any other failure is left to the
/// packet path, where a retransmission may yet find one, and a rule may drop what would be refused.
pub fn refuses_in_socket(
    protocol: Protocol,
    failure: DropReason,
    socket_policy: SocketPolicy,
) -> bool {
    protocol == Protocol::Tcp
        && failure == DropReason::NoEndpoints
        && socket_policy != SocketPolicy::Pods
}
