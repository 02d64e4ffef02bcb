//! A map with a value for some backends, which a feature writes Service by Service.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context as _, Result};
use proxy_common::service::EndpointKey;

use crate::{
    bpf::{
        map::{Layout, Schema},
        mirror::{mirror_change, mirror_table},
        table::Table,
    },
    dataplane::{Dataplane, service_id},
    model::ObjectName,
    plan::{EndpointPlan, PortPlan},
};

pub type Rows<V> = BTreeMap<EndpointKey, V>;

pub struct BackendTable<V> {
    name: &'static str,
    table: Table,
    written: HashMap<ObjectName, Rows<V>>,
}

/// The endpoints of a port, each with its key in the maps.
pub fn keyed<'a>(
    name: &ObjectName,
    port: &'a PortPlan,
) -> impl Iterator<Item = (EndpointKey, &'a EndpointPlan)> + use<'a> {
    let service = service_id(name, port);
    port.endpoints.iter().map(move |it| (EndpointKey { service, backend: it.address.into() }, it))
}

impl<V: Layout + PartialEq> BackendTable<V> {
    pub fn open(schema: &Schema<EndpointKey, V>, dataplane: &mut Dataplane) -> Result<Self> {
        let pins = dataplane.pins().clone();
        let table = Table::open(schema, 64, &pins, dataplane.programs())?;
        Ok(Self { name: schema.name, table, written: HashMap::new() })
    }

    pub fn rows(&self, service: &ObjectName) -> Option<&Rows<V>> {
        self.written.get(service)
    }

    /// Replaces a Service's rows. If that fails, [`Self::repair`] tries again and reports it.
    pub fn set(&mut self, service: &ObjectName, rows: Rows<V>) {
        let old = self.written.remove(service).unwrap_or_default();
        let _ = mirror_change(&mut self.table, &old, &rows);
        if !rows.is_empty() {
            self.written.insert(service.clone(), rows);
        }
    }

    pub fn repair(&mut self) -> Result<()> {
        let all = self.written.values().flatten().map(|(key, value)| (*key, *value));
        let mirrored = mirror_table(&mut self.table, &all.collect());
        mirrored.map(drop).with_context(|| format!("cannot write the map {}", self.name))
    }
}
