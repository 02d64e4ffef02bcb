//! The endpoints on this node, by address. Any node may have chosen them for a flow.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
};

use anyhow::Result;
use bytemuck::bytes_of;
use proxy_common::{
    base::net::Peer,
    service::{FrontendKey, ServiceId},
};

use crate::{
    bpf::{map, mirror::mirror_table, pins::Pins, programs::Programs, table::Table},
    dataplane::services::service_id,
    model::ObjectName,
    plan::{PortPlan, ServicePlan},
};

pub struct Hosted {
    table: Table,
    /// An endpoint may have several Services. The table names the first.
    services: BTreeMap<FrontendKey, BTreeSet<ServiceId>>,
    by_name: HashMap<ObjectName, BTreeSet<(FrontendKey, ServiceId)>>,
}

impl Hosted {
    pub fn open(pins: &Pins, programs: &Programs) -> Result<Self> {
        let table = Table::open(&map::HOSTED, 1024, pins, programs)?;
        Ok(Self { table, services: BTreeMap::new(), by_name: HashMap::new() })
    }

    /// Rows that cannot be written wait for [`Self::repair`].
    pub fn apply(&mut self, name: &ObjectName, plan: Option<&ServicePlan>) -> io::Result<()> {
        let ports = plan.into_iter().flat_map(|plan| &plan.ports);
        let new: BTreeSet<_> = ports.flat_map(|port| local_endpoints(name, port)).collect();
        let old = self.by_name.remove(name).unwrap_or_default();
        let (mut keys, mut values, mut gone) = (Vec::new(), Vec::new(), Vec::new());
        for row @ (endpoint, service) in new.difference(&old).chain(old.difference(&new)) {
            let services = self.services.entry(*endpoint).or_default();
            let _ = if new.contains(row) {
                services.insert(*service)
            } else {
                services.remove(service)
            };
            if let Some(first) = services.first() {
                keys.extend_from_slice(bytes_of(endpoint));
                values.extend_from_slice(bytes_of(first));
            } else {
                self.services.remove(endpoint);
                gone.extend_from_slice(bytes_of(endpoint));
            }
        }
        if !new.is_empty() {
            self.by_name.insert(name.clone(), new);
        }
        self.table.put(&keys, &values, u32::MAX)?;
        self.table.map().delete(&gone)
    }

    /// Call it only once every Service has been applied.
    pub fn repair(&mut self) -> io::Result<()> {
        let rows = self.services.iter().filter_map(|(&key, all)| Some((key, *all.first()?)));
        mirror_table(&mut self.table, &rows.collect()).map(drop)
    }
}

fn local_endpoints(
    name: &ObjectName,
    port: &PortPlan,
) -> impl Iterator<Item = (FrontendKey, ServiceId)> {
    let mut service = None;
    port.endpoints.iter().filter(|endpoint| endpoint.state.local).map(move |endpoint| {
        let Peer { addr, port: number, .. } = endpoint.address.into();
        let service = *service.get_or_insert_with(|| service_id(name, port));
        (FrontendKey::new(addr, number, port.protocol), service)
    })
}
