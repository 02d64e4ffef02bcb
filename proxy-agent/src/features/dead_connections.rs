//! Lists the TCP connections whose backend has left its Service, for the programs to watch.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    io,
    time::Duration,
};

use anyhow::Result;
use bytemuck::bytes_of;
use futures::future::BoxFuture;
use proxy_common::{
    base::net::{Protocol, Seconds},
    features::dead_connections::Orphan,
    flow::Connection,
    service::{EndpointKey, ServiceId},
};

use super::{
    backend_table::keyed,
    interface::{Context, Feature, Trigger},
    scan::Scan,
};
use crate::{
    bpf::{map, pins::Pins, table::Table},
    dataplane::{Dataplane, service_id},
    model::ObjectName,
    plan::ServicePlan,
    problems::Work,
    reader::Reader,
};

/// How soon the connections are listed after a backend has left, and how often while any remain.
const DELAY: Duration = Duration::from_millis(100);
const PERIOD: Duration = Duration::from_secs(30);

type Orphans = BTreeMap<Connection, Orphan>;

/// The TCP ports of a Service, and those of their backends that serve.
#[derive(Default)]
struct Members {
    ports: Vec<ServiceId>,
    backends: BTreeSet<EndpointKey>,
}

pub struct DeadConnections {
    orphans: Table,
    departed: Table,
    services: HashMap<ObjectName, Members>,
    scans: Scan<Orphans>,
}

impl DeadConnections {
    pub fn adopt(dataplane: &mut Dataplane) -> Result<Self> {
        let (pins, programs) = (dataplane.pins().clone(), dataplane.programs());
        Ok(Self {
            orphans: Table::open(&map::ORPHANS, 64, &pins, programs)?,
            departed: Table::open(&map::DEPARTED, 64, &pins, programs)?,
            services: HashMap::new(),
            scans: Scan::default(),
        })
    }

    fn write(&mut self, orphans: &Orphans, dataplane: &mut Dataplane) -> Result<()> {
        let departed = orphans.values().map(|it| (it.backend, Seconds::default())).collect();
        set_keys(&mut self.departed, &departed)?;
        set_keys(&mut self.orphans, orphans)?;
        Ok(dataplane.settings.update(|it| it.switches.has_orphans = !orphans.is_empty())?)
    }
}

impl Feature for DeadConnections {
    fn wait(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.scans.wait())
    }

    fn update(&mut self, trigger: Trigger, Context { shared, dataplane, .. }: &mut Context) {
        if trigger == Trigger::Woken {
            let Some(found) = self.scans.advance(|| {
                let ports = self.services.values().flat_map(|it| &it.ports).copied().collect();
                let pins = dataplane.pins().clone();
                move || find_orphans(&pins, &ports)
            }) else {
                return;
            };
            let written = found.and_then(|orphans| self.write(&orphans, dataplane));
            if shared.problems.report(Work::DeadConnections, written).is_none() {
                self.scans.request(PERIOD);
            }
        }
        if dataplane.settings.value.switches.has_orphans {
            self.scans.request(PERIOD);
        }
    }

    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, context: &mut Context) {
        let (config, mut new) = (&context.shared.config, Members::default());
        let resets = context.cluster.service(name).and_then(|service| service.resets);
        let plan = plan.filter(|_| resets.unwrap_or(config.reset_dead_connections));
        let ports = plan.iter().flat_map(|plan| &plan.ports);
        for port in ports.filter(|port| port.protocol == Protocol::Tcp) {
            new.ports.push(service_id(name, port));
            let serving = keyed(name, port).filter(|(_, endpoint)| endpoint.state.keeps_flows());
            new.backends.extend(serving.map(|(key, _)| key));
        }
        let old = self.services.remove(name).unwrap_or_default();
        let may_be_back = context.dataplane.settings.value.switches.has_orphans
            && !new.backends.is_subset(&old.backends);
        if old.ports != new.ports || !old.backends.is_subset(&new.backends) || may_be_back {
            self.scans.request(DELAY);
        }
        if !new.ports.is_empty() {
            self.services.insert(name.clone(), new);
        }
    }
}

fn find_orphans(pins: &Pins, ports: &HashSet<ServiceId>) -> Result<Orphans> {
    let (reader, mut orphans) = (Reader::of(pins), Orphans::new());
    let (is_wanted, mut members) = (|port| ports.contains(&port), HashSet::new());
    for (service, endpoints) in reader.endpoints(is_wanted)? {
        let serving = endpoints.into_iter().filter(|(_, state)| state.keeps_flows());
        members.extend(serving.map(|(backend, _)| EndpointKey { service, backend }));
    }
    reader.live_connections(is_wanted, |it| {
        if !members.contains(&it.endpoint) {
            let EndpointKey { service, backend } = it.endpoint;
            let backend_node = it.backend_node.unwrap_or_default();
            // A hook sees the connection either before or after its translation.
            let orphan = Orphan { backend, backend_node, service, ..Orphan::default() };
            orphans.extend([(it.as_sent, orphan), (it.to_backend, orphan)]);
        }
    })?;
    Ok(orphans)
}

/// Gives a table exactly these keys. Those that it has already keep what the programs have written.
fn set_keys(
    table: &mut Table,
    wanted: &BTreeMap<impl map::Layout, impl map::Layout>,
) -> io::Result<()> {
    let mut missing = BTreeMap::from_iter(wanted.iter().map(|(key, it)| (bytes_of(key), it)));
    let mut strays = Vec::new();
    table.map().scan(|key, _| {
        if missing.remove(key).is_none() {
            strays.extend_from_slice(key);
        }
        Ok(())
    })?;
    table.map().delete(&strays)?;
    missing.into_iter().try_for_each(|(key, value)| table.put(key, bytes_of(value), u32::MAX))
}
