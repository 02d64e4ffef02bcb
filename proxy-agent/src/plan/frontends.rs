//! Where clients reach one port of a Service, and who may.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use proxy_common::{
    base::net::{Family, Port},
    service::FrontendKind,
};

use super::{FrontendPlan, Policy, Refusal};
use crate::model::{Service, ServicePort};

/// Returns the frontends in order of kind, then of address.
pub(super) fn plan(
    service: &Service,
    port: &ServicePort,
    family: Family,
    policy: &Policy,
) -> Vec<FrontendPlan> {
    let frontend = |kind, ip, port: Port| FrontendPlan {
        kind,
        address: SocketAddr::new(ip, port.number),
        policy: match kind {
            FrontendKind::ClusterIp => service.internal_policy,
            _ => service.external_policy,
        },
        source_ranges: match kind {
            FrontendKind::LoadBalancer => source_ranges(service, family, policy),
            FrontendKind::NodePort => node_port_ranges(service, family, policy),
            _ => Box::default(),
        },
    };
    let node_port =
        port.node_port.map(|port| frontend(FrontendKind::NodePort, family.unspecified(), port));
    let mut frontends: Vec<_> = addresses(service, family)
        .filter(|(kind, _)| policy.serves_external_ips || *kind != FrontendKind::ExternalIp)
        .filter(|(_, ip)| !policy.excluded.iter().any(|range| range.contains(ip)))
        .map(|(kind, ip)| frontend(kind, ip, port.port))
        .chain(node_port)
        .collect();
    frontends.sort_by_key(|frontend| frontend.kind);
    frontends
}

/// Netfilter needs an element for each pair of a frontend and an endpoint. A port always gets this
/// many frontends, and a Service so many pairs beyond those.
const SURE_FRONTENDS: usize = 4;
pub(super) const SPARE_PAIRS: usize = 100_000;

/// Leaves out the external addresses with which one Service could use up the node's memory.
pub(super) fn limit(
    frontends: &mut Vec<FrontendPlan>,
    endpoints: usize,
    spare_pairs: &mut usize,
) -> Option<Refusal> {
    let (count, most) = (frontends.len(), SURE_FRONTENDS + *spare_pairs / endpoints.max(1));
    frontends.truncate(most);
    *spare_pairs -= frontends.len().saturating_sub(SURE_FRONTENDS) * endpoints;
    (count > most).then_some(Refusal::TooManyAddresses)
}

fn addresses(service: &Service, family: Family) -> impl Iterator<Item = (FrontendKind, IpAddr)> {
    service.addresses.iter().copied().filter(move |&(_, ip)| Family::of(ip) == family)
}

fn source_ranges(service: &Service, family: Family, policy: &Policy) -> Box<[IpNet]> {
    let mut ranges = service.source_ranges.to_vec();
    ranges.retain(|range| Family::of(range.addr()) == family);
    // A node that holds a load balancer's address uses it as the source of its own connections.
    if ranges.iter().any(|range| policy.node_ips.iter().any(|ip| range.contains(ip))) {
        let own =
            addresses(service, family).filter(|(kind, _)| *kind == FrontendKind::LoadBalancer);
        ranges.extend(own.map(|(_, ip)| IpNet::from(ip)));
        ranges.sort_unstable();
        ranges.dedup();
    }
    ranges.into()
}

/// What both the operator and the Service allow. A list closes a family of which it has no range.
fn node_port_ranges(service: &Service, family: Family, policy: &Policy) -> Box<[IpNet]> {
    let of_node = Some(&*policy.node_port_ranges).filter(|ranges| !ranges.is_empty());
    let mut lists = of_node.into_iter().chain(service.node_port_ranges.as_deref());
    let Some(first) = lists.next() else { return Box::default() };
    let second = lists.next().unwrap_or(first);
    // Two CIDR ranges are disjoint, or one is within the other, so these make the intersection.
    let within = |inner: &[IpNet], outer: &[IpNet]| {
        Vec::from_iter(
            inner.iter().copied().filter(|it| outer.iter().any(|range| range.contains(it))),
        )
    };
    let mut ranges = IpNet::aggregate(&[within(first, second), within(second, first)].concat());
    ranges.retain(|range| Family::of(range.addr()) == family);
    if ranges.is_empty() {
        // An empty list would admit everyone, so it gets an address that no client has.
        ranges.push(family.unspecified().into());
    }
    ranges.into()
}
