//! Kubernetes' Service semantics: a pure function from one Service, its slices and this node to
//! frontends and endpoints.

mod endpoints;
mod frontends;
mod output;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
pub use output::{EndpointPlan, FrontendPlan, HealthCheckPlan, PortPlan, Refusal, ServicePlan};
use proxy_common::{
    base::net::{Family, Protocol},
    service::{Algorithm, FrontendKind, TrafficPolicy},
};

use crate::model::{EndpointSlice, Forwarding, Service};

/// What this node and its configuration contribute to every plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub node_name: Arc<str>,
    pub node_ips: Vec<IpAddr>,
    /// The families that this node serves.
    pub families: Vec<Family>,
    /// `algorithm` and `forwarding` are the defaults for Services that name none.
    pub algorithm: Algorithm,
    pub forwarding: Forwarding,
    /// Whether a Service may ask for direct return, which takes it past the node's firewall.
    pub allows_direct_return: bool,
    pub serves_external_ips: bool,
    /// Unless it is empty, the sources that may use any NodePort.
    pub node_port_ranges: Vec<IpNet>,
    /// Whether to honour `hints.forNodes`.
    pub node_hints: bool,
    /// Addresses that never become frontends.
    pub excluded: Vec<IpNet>,
}

/// `None` if the Service has no frontend on this node, whose zone is `zone`. The backends in
/// `down`, which is sorted, count as not ready.
pub fn plan(
    service: &Service,
    slices: &[Arc<EndpointSlice>],
    down: &[SocketAddr],
    zone: Option<&str>,
    policy: &Policy,
) -> Option<ServicePlan> {
    let cluster_ips = service.addresses.iter().filter(|(kind, _)| *kind == FrontendKind::ClusterIp);
    let families = cluster_ips
        .map(|&(_, ip)| Family::of(ip))
        .filter(|family| policy.families.contains(family));

    let mut ports = Vec::with_capacity(service.ports.len());
    let wants_direct_return = service.forwarding.unwrap_or(policy.forwarding) == Forwarding::Dsr;
    let is_denied = wants_direct_return && !policy.allows_direct_return;
    let mut refusals = BTreeSet::from_iter(is_denied.then_some(Refusal::DirectReturn));
    let mut spare_pairs = frontends::SPARE_PAIRS;
    for family in families.clone() {
        for port in &service.ports {
            let mut frontends = frontends::plan(service, port, family, policy);
            if frontends.is_empty() {
                continue;
            }
            let needs_local_set = frontends.iter().any(|it| it.policy == TrafficPolicy::Local);
            let candidates = endpoints::candidates(service, slices, down, port, family, policy);
            refusals.extend(frontends::limit(&mut frontends, candidates.len(), &mut spare_pairs));
            let is_direct = wants_direct_return
                && !is_denied
                && service.external_policy == TrafficPolicy::Cluster
                && frontends.iter().any(|it| it.kind != FrontendKind::ClusterIp);
            ports.push(PortPlan {
                name: port.name.clone(),
                protocol: port.protocol,
                family,
                algorithm: algorithm(service.algorithm.unwrap_or(policy.algorithm), port.protocol),
                socket_lb: service.socket_lb,
                affinity: service.affinity,
                frontends: frontends.into(),
                endpoints: endpoints::plan(&candidates, needs_local_set, zone, policy),
                backend_nodes: if is_direct {
                    endpoints::backend_nodes(&candidates)
                } else {
                    Box::default()
                },
            });
        }
    }

    let health_check = service.health_check_port.map(|port| HealthCheckPlan {
        port,
        local_endpoints: families.map(|family| (family, ready_here(&ports, family))).collect(),
    });
    (!ports.is_empty()).then(|| ServicePlan { ports: ports.into(), health_check, refusals })
}

/// Only TCP shows when a connection ends, so the other protocols take turns instead.
fn algorithm(asked: Algorithm, protocol: Protocol) -> Algorithm {
    match asked {
        Algorithm::LeastConnections if protocol != Protocol::Tcp => Algorithm::RoundRobin,
        _ => asked,
    }
}

/// How many distinct addresses of `family` are ready on this node.
fn ready_here(ports: &[PortPlan], family: Family) -> usize {
    let endpoints = ports.iter().filter(|it| it.family == family).flat_map(|it| &it.endpoints);
    let ready = endpoints.filter(|endpoint| endpoint.state.ready && endpoint.state.local);
    ready.map(|endpoint| endpoint.address.ip()).collect::<HashSet<_>>().len()
}

#[cfg(test)]
impl Policy {
    /// For a dual-stack node called `here`, at 192.0.2.1.
    pub fn example() -> Self {
        Self {
            node_name: "here".into(),
            node_ips: vec![[192, 0, 2, 1].into()],
            families: Family::ALL.into(),
            algorithm: Algorithm::Random,
            forwarding: Forwarding::Snat,
            allows_direct_return: true,
            serves_external_ips: true,
            node_port_ranges: Vec::new(),
            node_hints: true,
            excluded: Vec::new(),
        }
    }
}
