//! From a Service's plan to its map entries, and from two plans to their difference.
//!
//! Every identifier is a digest of what it names, so entries depend on the plan alone: there is no
//! allocator to recover after a crash, and any history ends in the maps that a fresh start gives.

use std::collections::BTreeMap;

use proxy_common::{
    base::net::Peer,
    service::{
        BackendSet, EndpointKey, EndpointState, Frontend, FrontendKey, Label, ServiceId,
        ServiceLabel, TrafficPolicy,
    },
};

use super::{sets::Sets, store::Row};
use crate::{
    model::ObjectName,
    plan::{PortPlan, ServicePlan},
    util::digest::digest,
};

/// NFS and SMB take the packet path, because their kernel clients reconnect to the address that a
/// connect hook gave them.
const STORAGE_PORTS: [u16; 2] = [2049, 445];

#[derive(Default)]
pub struct ServiceRows {
    pub frontends: BTreeMap<FrontendKey, Frontend>,
    pub labels: BTreeMap<ServiceId, ServiceLabel>,
    sets: Sets,
    /// Sorted by key.
    endpoints: Vec<(EndpointKey, EndpointState)>,
}

/// How two versions of a Service differ, but for their frontends.
#[derive(Default)]
pub struct Diff {
    pub created: Vec<Row>,
    /// The old and the new value of a key.
    pub updated: Vec<(Row, Row)>,
    pub deleted: Vec<Row>,
}

impl Diff {
    pub fn old_rows(&self) -> impl Iterator<Item = &Row> {
        self.deleted.iter().chain(self.updated.iter().map(|(old, _)| old))
    }

    pub fn new_rows(&self) -> impl Iterator<Item = &Row> {
        self.created.iter().chain(self.updated.iter().map(|(_, new)| new))
    }
}

pub fn service_id(name: &ObjectName, port: &PortPlan) -> ServiceId {
    let [namespace, name, port_name] =
        [&*name.namespace, &*name.name, &*port.name].map(str::as_bytes);
    ServiceId {
        id: digest(&[namespace, name, port_name, &[port.protocol as u8, port.family as u8]]),
    }
}

impl ServiceRows {
    pub fn of(name: &ObjectName, plan: Option<&ServicePlan>) -> Self {
        let mut rows = Self::default();
        plan.into_iter().flat_map(|plan| &plan.ports).for_each(|port| rows.add_port(name, port));
        // Each port's endpoints are in order already, which a stable sort makes use of.
        rows.endpoints.sort_by_key(|(key, _)| *key);
        rows.endpoints.dedup_by_key(|(key, _)| *key);
        rows
    }

    pub fn diff(&self, new: &Self) -> Diff {
        let mut diff = Diff {
            created: new.immutable_rows_without(self),
            deleted: self.immutable_rows_without(new),
            updated: Vec::new(),
        };
        let row = |&(key, state): &(EndpointKey, EndpointState)| Row::Endpoint(key, state);
        let mut olds = self.endpoints.iter().peekable();
        for new in &new.endpoints {
            while let Some(old) = olds.next_if(|old| old.0 < new.0) {
                diff.deleted.push(row(old));
            }
            match olds.next_if(|old| old.0 == new.0) {
                Some(old) if old == new => {}
                Some(old) => diff.updated.push((row(old), row(new))),
                None => diff.created.push(row(new)),
            }
        }
        diff.deleted.extend(olds.map(row));
        diff
    }

    /// The rows of the sets and labels that `other` lacks. Comparing their ids is enough.
    fn immutable_rows_without(&self, other: &Self) -> Vec<Row> {
        let labels = self.labels.iter().filter(|(id, _)| !other.labels.contains_key(id));
        let labels = labels.map(|(&id, &label)| Row::Service(id, label.into()));
        self.sets.without(&other.sets).cloned().chain(labels).collect()
    }

    fn add_port(&mut self, name: &ObjectName, port: &PortPlan) {
        let service = service_id(name, port);
        let [namespace, name, port_name] =
            [&*name.namespace, &*name.name, &*port.name].map(Label::new);
        self.labels.insert(service, ServiceLabel { namespace, name, port_name });
        self.endpoints.extend(port.endpoints.iter().map(|endpoint| {
            (EndpointKey { service, backend: endpoint.address.into() }, endpoint.state)
        }));

        let [cluster, local] = [TrafficPolicy::Cluster, TrafficPolicy::Local].map(|policy| {
            let members = port.endpoints.iter().filter(|endpoint| endpoint.state.is_in(policy));
            let (backends, weights): (Vec<_>, Vec<_>) =
                members.map(|endpoint| (Peer::from(endpoint.address), endpoint.weight)).unzip();
            self.sets.add_backends(service, &backends, &weights, port.algorithm)
        });
        for plan in &port.frontends {
            let address = Peer::from(plan.address);
            let frontend = Frontend {
                service,
                cluster,
                local: if plan.policy == TrafficPolicy::Local {
                    local
                } else {
                    BackendSet::default()
                },
                source_ranges: self.sets.add_source_ranges(service, &plan.source_ranges),
                affinity: port.affinity.unwrap_or_default(),
                kind: plan.kind,
                policy: plan.policy,
                algorithm: port.algorithm,
                packet_path_only: !port.socket_lb || STORAGE_PORTS.contains(&address.port.number),
            };
            self.frontends
                .entry(FrontendKey::new(address.addr, address.port, port.protocol))
                .or_insert(frontend);
        }
    }
}
