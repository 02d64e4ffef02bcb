//! Direct server return: tells the programs on which node each backend is, and which nodes decapsulate.
//!
//! Until a Service wants direct return, nothing here runs, no port is open and no other Node is watched.

mod ejections;
mod keepalives;
mod maps;
mod peers;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    future, mem,
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use futures::future::BoxFuture;
use proxy_common::{base::net::Addr, service::EndpointKey};
use tokio::time::{Instant, sleep_until};

use self::{
    ejections::Ejections,
    keepalives::Datagram,
    maps::DsrMaps,
    peers::{BURST_INTERVAL, Peers},
};
use super::{
    backend_table::keyed,
    ejection::Reporter,
    interface::{Context, Feature, Trigger},
    scan::Scan,
};
use crate::{
    dataplane::Dataplane,
    metrics::SyncKind,
    model::{ObjectName, Placement},
    plan::ServicePlan,
    problems::Work,
    source::PeerAddresses,
};

type Backends = Vec<(EndpointKey, Arc<Placement>)>;

pub struct DirectReturn {
    maps: DsrMaps,
    peers: Peers,
    ejections: Ejections,
    services: HashMap<ObjectName, Backends>,
    /// The other nodes' addresses, by their names. Until they are known, an earlier agent's rows stay.
    nodes: Option<HashMap<Arc<str>, Arc<[IpAddr]>>>,
    /// Whether [`Self::maintain`] has yet to write something.
    is_behind: bool,
    next_round: Instant,
    next_burst: Instant,
    /// Finds the nodes that have neither backends nor flows.
    scans: Scan<BTreeSet<Addr>>,
    /// The event that ended [`Feature::wait`], until [`Feature::update`] handles it.
    event: Option<Event>,
}

enum Event {
    Datagram(Option<Datagram>),
    Round,
    Burst,
    Scan,
}

impl Feature for DirectReturn {
    fn wait(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            self.event = Some(self.next().await?);
            Ok(())
        })
    }

    fn update(&mut self, trigger: Trigger, context: &mut Context) {
        if self.event.take().is_some_and(|event| self.handle(event)) {
            context.dataplane.announce();
        }
        let is_due = match trigger {
            Trigger::Synced(kind) => kind == SyncKind::Full || self.is_behind,
            _ => trigger == Trigger::Nodes,
        };
        if is_due {
            let outcome = self.maintain(context);
            context.shared.problems.report(Work::DirectReturn, outcome);
        }
    }

    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, _: &mut Context) {
        self.follow(name, plan.as_deref());
        self.ejections.note_change();
    }

    fn repair(&mut self) -> Result<()> {
        if !self.peers.without_backends(&self.nodes_with_backends()).is_empty() {
            self.scans.request(Duration::ZERO);
        }
        Ok(())
    }
}

impl DirectReturn {
    pub fn adopt(dataplane: &mut Dataplane, reporter: Reporter) -> Result<Self> {
        let maps = DsrMaps::open(dataplane)?;
        Ok(Self {
            peers: Peers::adopt(&maps)?,
            ejections: Ejections::new(dataplane.pins().clone(), reporter),
            maps,
            services: HashMap::new(),
            nodes: None,
            is_behind: true,
            next_round: Instant::now(),
            next_burst: Instant::now(),
            scans: Scan::default(),
            event: None,
        })
    }

    /// Nothing is lost if the future is dropped.
    async fn next(&mut self) -> Result<Event> {
        if self.nodes.is_none() {
            return future::pending().await;
        }
        Ok(tokio::select! {
            datagram = self.peers.sockets.receive() => Event::Datagram(datagram),
            () = sleep_until(self.next_burst), if self.peers.has_queued() => Event::Burst,
            () = sleep_until(self.next_round), if !self.peers.has_queued() => Event::Round,
            waited = self.scans.wait() => waited.map(|()| Event::Scan)?,
        })
    }

    /// Returns whether UDP flows must look at their backends again.
    fn handle(&mut self, event: Event) -> bool {
        let written = match event {
            Event::Datagram(datagram) => datagram.map_or(Ok(()), |it| self.receive(&it)),
            Event::Round => {
                let written = self.peers.start_round(&self.nodes_with_backends(), &mut self.maps);
                self.next_round = Instant::now() + self.peers.interval();
                written.map_err(Into::into)
            }
            Event::Burst => {
                self.next_burst = Instant::now() + BURST_INTERVAL;
                self.peers.send_burst();
                Ok(())
            }
            Event::Scan => self.release_unused_nodes(),
        };
        self.is_behind |= written.is_err();
        mem::take(&mut self.peers.has_lost_one)
    }

    fn receive(&mut self, datagram: &Datagram) -> Result<()> {
        self.peers.receive(datagram.from, datagram.message, &mut self.maps)?;
        self.ejections.receive(datagram, &self.peers)
    }

    fn release_unused_nodes(&mut self) -> Result<()> {
        let in_use = self.nodes_with_backends();
        let prepare = || self.maps.without_flows(self.peers.without_backends(&in_use));
        let Some(unused) = self.scans.advance(prepare).transpose()? else { return Ok(()) };
        Ok(self.peers.release(unused.difference(&in_use), &mut self.maps)?)
    }

    fn nodes_with_backends(&self) -> BTreeSet<Addr> {
        self.services.values().flatten().map(|backend| self.node_of(backend)).collect()
    }

    /// Notes a Service's new plan. Call it before the plan is applied.
    fn follow(&mut self, name: &ObjectName, plan: Option<&ServicePlan>) {
        let mut new = Backends::new();
        for port in
            plan.into_iter().flat_map(|plan| &plan.ports).filter(|it| !it.backend_nodes.is_empty())
        {
            let keys = keyed(name, port).map(|(key, _)| key);
            new.extend(keys.zip(port.backend_nodes.iter().cloned()));
        }
        let old = self.services.remove(name).unwrap_or_default();
        if self.nodes.is_some() {
            let [old, new] = [&old, &new].map(|backends| self.backend_nodes(backends));
            self.is_behind |= self.maps.replace_backend_nodes(&old, &new).is_err();
            new.into_values().for_each(|node| self.peers.add_if_new(node));
        } else {
            self.is_behind |= !new.is_empty();
        }
        if !new.is_empty() {
            self.services.insert(name.clone(), new);
        }
    }

    /// Makes the maps and the sockets what they should be.
    fn maintain(&mut self, context: &mut Context) -> Result<()> {
        let Context { shared, cluster, dataplane, plan_policy: policy, .. } = context;
        self.is_behind = false;
        if !self.services.is_empty() {
            // Conntrack can hold no flow of direct return, so all of them go into the agent's own table.
            dataplane.expect_many_flows();
        }
        let is_on = dataplane.settings.value.dsr.is_on;
        let is_unwanted = self.services.is_empty() && (cluster.is_listed() || !is_on);
        if is_unwanted && (!is_on || self.maps.switch_off(dataplane)?) {
            if self.nodes.take().is_some() {
                self.peers = Peers::adopt(&self.maps)?;
            }
            return Ok(());
        }
        shared.need_of_peers.send_replace(Some(match policy.node_ips.len() {
            1 => PeerAddresses::First,
            _ => PeerAddresses::OneOfEachFamily,
        }));
        let Some(peers) = cluster.peers() else { return Ok(()) };
        let others = peers.iter().filter(|(it, _)| it.name != policy.node_name);
        let nodes =
            self.nodes.insert(others.map(|(it, ips)| (it.name.clone(), ips.clone())).collect());
        let addresses =
            BTreeSet::from_iter(nodes.values().flat_map(|ips| ips.iter()).map(|&ip| ip.into()));
        self.peers.set_nodes(&addresses, &mut self.maps)?;
        DsrMaps::switch_on(dataplane, &policy.node_ips)?;
        let backend_nodes = self.backend_nodes(self.services.values().flatten());
        if cluster.is_listed() {
            self.maps.set_backend_nodes(&backend_nodes)?;
        } else {
            self.maps.replace_backend_nodes(&BTreeMap::new(), &backend_nodes)?;
        }
        self.peers.sockets.bind(&policy.node_ips)
    }

    fn backend_nodes<'a>(
        &self,
        backends: impl IntoIterator<Item = &'a (EndpointKey, Arc<Placement>)>,
    ) -> BTreeMap<EndpointKey, Addr> {
        backends.into_iter().map(|backend| (backend.0, self.node_of(backend))).collect()
    }

    /// The address of the backend's node, in the backend's family. It is unspecified if the backend
    /// is on this node, or if no such address is known.
    fn node_of(&self, (key, placement): &(EndpointKey, Arc<Placement>)) -> Addr {
        let ips = self
            .nodes
            .as_ref()
            .zip(placement.node.as_deref())
            .and_then(|(nodes, name)| nodes.get(name));
        let mut addresses = ips.into_iter().flat_map(|ips| ips.iter()).map(|&ip| Addr::from(ip));
        addresses.find(|it| it.family() == key.backend.addr.family()).unwrap_or_default()
    }
}
