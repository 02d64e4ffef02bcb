//! From a Service's plan to its map entries.
//!
//! Every identifier is a digest of what it names. So entries depend on the plan alone: there is no
//! allocator to recover after a crash, and any history ends in the maps that a fresh start gives.

use std::collections::BTreeMap;

use bytemuck::{bytes_of, cast_slice};
use ipnet::IpNet;
use proxy_common::{
    net::Peer,
    service::{
        Algorithm, BackendSet, EndpointKey, Frontend, FrontendKey, Label, MAGLEV_CHUNK,
        MaglevChunk, ServiceId, ServiceLabel, SetId, SlotKey, SourceRange, TrafficPolicy,
    },
};
use sha2::{Digest, Sha256};

use super::{maglev, store::Kind};
use crate::{
    dataplane::map::{Layout, SourceRangeKey},
    model::ObjectName,
    plan::{PortPlan, ServicePlan},
};

/// Kernel clients of NFS and SMB reconnect to the address that a connect hook gave them.
const STORAGE_PORTS: [u16; 2] = [2049, 445];

pub type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Default)]
pub struct ServiceRows {
    pub frontends: BTreeMap<FrontendKey, Frontend>,
    /// What the frontends refer to, by [`Kind::SUPPORTING`].
    supporting: [Rows; Kind::SUPPORTING.len()],
}

/// Cryptographic, so that no tenant can craft a Service that takes another's identifier.
pub fn digest(parts: &[&[u8]]) -> u64 {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    u64::from_be_bytes(bytemuck::pod_read_unaligned(&hasher.finalize()[..8])).max(1)
}

impl ServiceRows {
    pub fn of(name: &ObjectName, plan: Option<&ServicePlan>) -> Self {
        let mut rows = Self::default();
        plan.into_iter().flat_map(|plan| &plan.ports).for_each(|port| rows.add_port(name, port));
        rows
    }

    pub fn supporting(&self, kind: Kind) -> &Rows {
        &self.supporting[kind as usize]
    }

    fn add(&mut self, kind: Kind, key: impl Layout, value: impl Layout) {
        self.supporting[kind as usize].insert(bytes_of(&key).to_vec(), bytes_of(&value).to_vec());
    }

    fn add_port(&mut self, name: &ObjectName, port: &PortPlan) {
        let [namespace, name, port_name] = [&*name.namespace, &*name.name, &*port.name];
        let variant = [port.protocol as u8, port.family as u8];
        let id = digest(&[namespace.as_bytes(), name.as_bytes(), port_name.as_bytes(), &variant]);
        let service = ServiceId { id };
        let [namespace, name, port_name] = [namespace, name, port_name].map(Label::new);
        self.add(Kind::Services, service, ServiceLabel { namespace, name, port_name });
        for endpoint in &port.endpoints {
            let key = EndpointKey { service, backend: endpoint.address.into() };
            self.add(Kind::Endpoints, key, endpoint.state);
        }

        let cluster = self.add_backends(service, port, TrafficPolicy::Cluster);
        let local = self.add_backends(service, port, TrafficPolicy::Local);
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
                source_ranges: self.add_source_ranges(service, &plan.source_ranges),
                affinity: port.affinity.unwrap_or_default(),
                kind: plan.kind,
                policy: plan.policy,
                algorithm: port.algorithm,
                // A socket that connects has no source address yet to match or to remember.
                packet_path_only: port.affinity.is_some()
                    || !plan.source_ranges.is_empty()
                    || STORAGE_PORTS.contains(&address.port.number),
            };
            self.frontends
                .entry(FrontendKey::new(address.addr, address.port, port.protocol))
                .or_insert(frontend);
        }
    }

    fn add_backends(
        &mut self,
        service: ServiceId,
        port: &PortPlan,
        policy: TrafficPolicy,
    ) -> BackendSet {
        let members = port.endpoints.iter().filter(|endpoint| endpoint.state.is_in(policy));
        let backends: Vec<Peer> = members.map(|endpoint| endpoint.address.into()).collect();
        if backends.is_empty() {
            return BackendSet::default();
        }
        let set = SetId { id: digest(&[bytes_of(&service), cast_slice(&backends)]) };
        for (slot, &backend) in (0..).zip(&backends) {
            self.add(Kind::Backends, SlotKey::new(set, slot), backend);
        }
        let table =
            if port.algorithm == Algorithm::Maglev { maglev::table(&backends) } else { Vec::new() };
        for (index, part) in (0..).zip(table.chunks(MAGLEV_CHUNK)) {
            let mut slots = [0; MAGLEV_CHUNK];
            slots[..part.len()].copy_from_slice(part);
            self.add(Kind::Maglev, SlotKey::new(set, index), MaglevChunk { slots });
        }
        BackendSet { set, count: backends.len() as u32, maglev_size: table.len() as u32 }
    }

    fn add_source_ranges(&mut self, service: ServiceId, ranges: &[IpNet]) -> SetId {
        if ranges.is_empty() {
            return SetId::default();
        }
        let keys = |set| {
            ranges.iter().map(move |range| SourceRangeKey {
                prefix_len: SourceRange::BITS
                    - u32::from(range.max_prefix_len() - range.prefix_len()),
                range: SourceRange::new(set, range.network().into()),
            })
        };
        let content: Vec<_> = keys(SetId::default()).collect();
        let set = SetId { id: digest(&[bytes_of(&service), cast_slice(&content)]) };
        keys(set).for_each(|key| self.add(Kind::SourceRanges, key, true));
        set
    }
}
