//! Which endpoints of one port of a Service take new connections.

use std::{net::SocketAddr, sync::Arc};

use proxy_common::{base::net::Family, service::EndpointState};

use super::{EndpointPlan, Policy};
use crate::model::{Endpoint, EndpointSlice, Placement, Service, ServicePort, Weight};

pub(super) struct Candidate<'a> {
    address: SocketAddr,
    local: bool,
    is_up: bool,
    weight: Weight,
    endpoint: &'a Endpoint,
}

pub(super) fn plan(
    candidates: &[Candidate],
    needs_local_set: bool,
    zone: Option<&str>,
    policy: &Policy,
) -> Box<[EndpointPlan]> {
    let ready = || candidates.iter().filter(|it| it.endpoint.ready && it.is_up);
    let any_ready = ready().next().is_some();
    let any_ready_here = ready().any(|candidate| candidate.local);
    let all_drain = ready().all(|candidate| candidate.weight.drains());

    let node = policy.node_hints.then_some(Hint::Node(&policy.node_name));
    // Partial hints would overload the endpoints that have them, and hints that all point
    // elsewhere would leave this node with nothing.
    let hint = [node, zone.map(Hint::Zone)].into_iter().flatten().find(|hint| {
        let usable = ready().filter(|candidate| all_drain || !candidate.weight.drains());
        let mut verdicts = usable.map(|candidate| hint.selects(&candidate.endpoint.placement));
        verdicts.clone().all(|verdict| verdict.is_some()) && verdicts.any(|it| it == Some(true))
    });

    let plan = |&Candidate { address, local, is_up, weight, endpoint }: &Candidate<'_>| {
        let &Endpoint { ready, serving, terminating, ref placement, .. } = endpoint;
        let (ready, serving) = (ready && is_up, serving && is_up);
        let hinted = hint.is_none_or(|hint| hint.selects(placement) == Some(true));
        let last_resort = serving && terminating;
        let in_cluster_set = if any_ready { ready && hinted } else { last_resort };
        let in_local_set =
            needs_local_set && local && if any_ready_here { ready } else { last_resort };
        let state =
            EndpointState { ready, serving, terminating, local, in_cluster_set, in_local_set };
        EndpointPlan { address, state, weight }
    };
    let mut endpoints: Box<[_]> = candidates.iter().map(plan).collect();
    drain(&mut endpoints, |state| &mut state.in_cluster_set);
    drain(&mut endpoints, |state| &mut state.in_local_set);
    endpoints
}

/// Takes the endpoints of weight zero out of a set, unless it has no others.
fn drain(endpoints: &mut [EndpointPlan], is_member: fn(&mut EndpointState) -> &mut bool) {
    if endpoints.iter_mut().any(|it| *is_member(&mut it.state) && !it.weight.drains()) {
        let drained = endpoints.iter_mut().filter(|it| it.weight.drains());
        drained.for_each(|it| *is_member(&mut it.state) = false);
    }
}

pub(super) fn backend_nodes(candidates: &[Candidate]) -> Box<[Arc<Placement>]> {
    candidates.iter().map(|it| it.endpoint.placement.clone()).collect()
}

/// The endpoints that have `port`, sorted by address and each address once.
pub(super) fn candidates<'a>(
    service: &Service,
    slices: &'a [Arc<EndpointSlice>],
    down: &[SocketAddr],
    port: &ServicePort,
    family: Family,
    policy: &Policy,
) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    for slice in slices.iter().filter(|slice| slice.family == family) {
        let targets = slice.ports.iter();
        for target in targets.filter(|it| it.name == port.name && it.protocol == port.protocol) {
            candidates.extend(slice.endpoints.iter().map(|endpoint| {
                let address = SocketAddr::new(endpoint.ip, target.port.number);
                let named = service.weights.binary_search_by_key(&endpoint.ip, |&(ip, _)| ip);
                Candidate {
                    address,
                    local: endpoint.placement.node.as_deref() == Some(&policy.node_name),
                    is_up: down.binary_search(&address).is_err(),
                    weight: named.map_or(slice.weight, |place| service.weights[place].1),
                    endpoint,
                }
            }));
        }
    }
    // Among copies the local one wins, then the most usable. The order of slices never decides.
    candidates.sort_unstable_by_key(|&Candidate { address, local, weight, endpoint, .. }| {
        let &Endpoint { ready, serving, terminating, .. } = endpoint;
        (address, !local, !ready, !serving, !terminating, endpoint, weight)
    });
    candidates.dedup_by(|later, first| {
        let is_copy = later.address == first.address;
        // A terminating pod's address has gone to a new one.
        if is_copy
            && first.endpoint.terminating
            && later.endpoint.ready
            && !later.endpoint.terminating
        {
            std::mem::swap(later, first);
        }
        is_copy
    });
    candidates
}

/// This node, as one kind of topology hint names it.
#[derive(Clone, Copy)]
enum Hint<'a> {
    Node(&'a str),
    Zone(&'a str),
}

impl Hint<'_> {
    /// `None` if the endpoint has no hints of this kind.
    fn selects(self, placement: &Placement) -> Option<bool> {
        let (ours, names) = match self {
            Self::Node(node) => (node, &placement.for_nodes),
            Self::Zone(zone) => (zone, &placement.for_zones),
        };
        (!names.is_empty()).then(|| names.iter().any(|name| name == ours))
    }
}
