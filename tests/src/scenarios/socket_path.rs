//! Which connections the agent translates at their socket. Only these may lack a masquerade.

use super::{Client, Dial, Frontend, Transport};
use crate::{Proxy, Service};

/// `proxy` runs on the client's node. The lab's sockets are unbound, and its pods have no sidecar.
pub(super) fn is_taken((proxy, has_rules): (&Proxy, bool), service: &Service, dial: &Dial) -> bool {
    let is_guarded = dial.frontend == Frontend::LoadBalancer
        && service.source_ranges.iter().any(|range| range.addr().is_ipv4() == dial.to.is_ipv4());
    let suits_client = match dial.client {
        Client::Pod | Client::Backend | Client::RemotePod => {
            dial.frontend == Frontend::ClusterIp
                && !proxy.has_flag("--socket-lb=host")
                && !proxy.has_flag("--masquerade-all")
        }
        Client::Node => true,
        // The node port is that of `node-a`, which sees only packets.
        Client::RemoteNode => {
            !matches!(dial.frontend, Frontend::NodePort | Frontend::AddedNodePort)
        }
        Client::Outside => false,
    };
    // Otherwise a pod's socket is translated only where no masquerade is due.
    let is_forced = proxy.has_flag("--socket-lb=all") || proxy.has_flag("--socket-lb=host");
    let is_nodes_own = matches!(dial.client, Client::Node | Client::RemoteNode)
        && dial.transport == Transport::Tcp
        && (!has_rules || proxy.has_own_table());
    proxy.is_agent()
        && !proxy.has_flag("--socket-lb=off")
        && (is_forced || is_nodes_own)
        && matches!(dial.transport, Transport::Tcp | Transport::UnconnectedUdp)
        && service.affinity_seconds.is_none()
        && !is_guarded
        && suits_client
}
