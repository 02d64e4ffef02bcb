//! Takes backends out of a port's sets, as far as that is safe.

use std::net::SocketAddr;

use proxy_common::service::{EndpointState, FrontendKind, TrafficPolicy};

use crate::plan::{FrontendPlan, PortPlan};

/// The limit never ejects more than half of the backends, or the last of a set. So a fault of the
/// node itself, which makes all backends look dead, does limited harm.
pub struct Limit<'a> {
    port: &'a mut PortPlan,
    allowance: usize,
    /// How many backends are left in the cluster's set, and in the local set.
    sizes: [usize; 2],
}

impl<'a> Limit<'a> {
    pub fn of(port: &'a mut PortPlan) -> Self {
        let count = |test: fn(&EndpointState) -> bool| {
            port.endpoints.iter().filter(|endpoint| test(&endpoint.state)).count()
        };
        let allowance = count(|it| it.ready || it.in_cluster_set || it.in_local_set) / 2;
        let mut sizes = [count(|it| it.in_cluster_set), count(|it| it.in_local_set)];
        let is_node_local = |it: &FrontendPlan| {
            (it.kind, it.policy) == (FrontendKind::ClusterIp, TrafficPolicy::Local)
        };
        if !port.frontends.is_empty() && port.frontends.iter().all(is_node_local) {
            // No client uses the cluster's set, so leaving only that set must not count as an ejection.
            sizes[0] = 0;
        }
        Self { port, allowance, sizes }
    }

    /// Returns whether the backend has left a set.
    pub fn eject(&mut self, backend: SocketAddr) -> bool {
        let place = self.port.endpoints.binary_search_by_key(&backend, |it| it.address);
        let Some(place) = place.ok().filter(|_| self.allowance > 0) else { return false };
        let EndpointState { in_cluster_set, in_local_set, .. } =
            &mut self.port.endpoints[place].state;
        let mut has_left = false;
        for (is_member, size) in [in_cluster_set, in_local_set].into_iter().zip(&mut self.sizes) {
            if *is_member && *size > 1 {
                (*is_member, *size, has_left) = (false, *size - 1, true);
            }
        }
        self.allowance -= usize::from(has_left);
        has_left
    }
}
