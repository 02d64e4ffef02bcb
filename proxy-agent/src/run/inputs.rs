//! Everything that the sync loop follows, and the wait until it is complete.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::{
    sync::{mpsc, watch},
    task::spawn_blocking,
    time::{Instant, sleep_until},
};
use tracing::{debug, info, warn};

use super::{QUEUE_LENGTH, node::KnownNode};
use crate::{
    cluster::Cluster,
    dataplane::{Dataplane, FLOW_TICK},
    features::{self, Features},
    host::Inventory,
    problems::Work,
    shared::Shared,
    source::Event,
};

/// How long start-up waits for a Node with addresses, as kube-proxy does.
const NODE_PATIENCE: Duration = Duration::from_secs(30);

/// The wait before an earlier agent's dataplane is maintained. A usual start is over by then.
const UPKEEP_DELAY: Duration = Duration::from_secs(2);

const NODE_ADDRESSES: &str = "the Node's addresses";
const POD_RANGES: &str = "the Node's podCIDRs";

pub struct Inputs {
    pub cluster: Cluster,
    pub node: KnownNode,
    shared: Arc<Shared>,
    objects: mpsc::Receiver<Event>,
    inventory: watch::Receiver<Option<Inventory>>,
    filters: watch::Receiver<()>,
}

/// What has changed, beside the Services that the cluster keeps track of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    Objects,
    Node,
    Host,
    /// Netfilter's rules, or the IPsec policies.
    Filters,
}

impl Inputs {
    pub fn new(
        shared: Arc<Shared>,
        objects: mpsc::Receiver<Event>,
        inventory: watch::Receiver<Option<Inventory>>,
        filters: watch::Receiver<()>,
    ) -> Self {
        let node = KnownNode::new(&shared.config);
        shared.health.set_node_eligible(node.is_eligible());
        Self { cluster: Cluster::default(), node, shared, objects, inventory, filters }
    }

    /// Returns a copy, because a borrow would block the main thread for as long as the dataplane takes.
    pub fn inventory(&self) -> Option<Inventory> {
        self.inventory.borrow().clone()
    }

    /// Waits for a change and takes it in. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<News> {
        let mut events = Vec::new();
        tokio::select! {
            count = self.objects.recv_many(&mut events, QUEUE_LENGTH) => {
                ensure!(count > 0, "the source of Services has crashed");
            }
            changed = self.inventory.changed() => {
                return changed.map(|()| News::Host).context("the watch of devices has ended");
            }
            changed = self.filters.changed() => {
                return changed.map(|()| News::Filters).context("the watch of netfilter has ended");
            }
        }
        let Shared { health, problems, .. } = &*self.shared;
        for event in events {
            match event {
                Event::Failing(origin, cause) => _ = problems.set(Work::from(origin), Some(cause)),
                Event::Recovered(origin) => _ = problems.set(Work::from(origin), None),
                event => self.cluster.apply(event),
            }
        }
        self.shared.metrics.kube_proxy.set_pending(self.cluster.pending_changes());
        let node_changed = self.node.observe(self.cluster.node());
        health.set_node_eligible(self.node.is_eligible());
        Ok(if node_changed { News::Node } else { News::Objects })
    }

    /// Loads the kernel programs while the first list arrives, and waits for both.
    pub async fn start(&mut self) -> Result<(Dataplane, Features)> {
        let shared = self.shared.clone();
        let options = shared.config.dataplane.clone();
        let heartbeat_writer = shared.heartbeat_writer.clone();
        let mut opening = spawn_blocking(move || Dataplane::open(&options, heartbeat_writer));
        let (mut dataplane, mut features) = (None, Features::new());
        let mut node_deadline = None;
        let mut patient = shared.config.manifests.is_none();
        let mut reported = Vec::new();
        let (mut next_upkeep, mut new_devices) = (Instant::now() + UPKEEP_DELAY, true);
        loop {
            let missing = self.missing(dataplane.is_some(), patient);
            if missing != reported {
                self.announce(&missing);
            }
            if let Some(dataplane) = dataplane.take_if(|_| missing.is_empty()) {
                return Ok((dataplane, features));
            }
            reported = missing;
            if self.cluster.is_node_listed() {
                node_deadline.get_or_insert_with(|| Instant::now() + NODE_PATIENCE);
            }
            let gives_up = node_deadline.filter(|_| patient && !self.node.has_addresses());
            tokio::select! {
                news = self.next() => new_devices |= matches!(news?, News::Host | News::Filters),
                () = sleep_until(next_upkeep), if dataplane.is_some() => {
                    let dataplane = dataplane.as_mut().context("the dataplane is open")?;
                    next_upkeep = Instant::now() + self.maintain(dataplane, &mut new_devices);
                }
                opened = &mut opening, if dataplane.is_none() => {
                    features = features::start(&shared, dataplane.insert(opened??), &mut self.cluster)?;
                }
                () = sleep_until(gives_up.unwrap_or_else(Instant::now)), if gives_up.is_some() => {
                    let name = &shared.config.node_name;
                    warn!("going on without a Node {name} that has addresses; check --hostname-override");
                    patient = false;
                }
            }
        }
    }

    /// Maintains the dataplane during the start: the API server may stay away for long, while pods
    /// start and flows pile up. Returns the time until the next call.
    fn maintain(&self, dataplane: &mut Dataplane, new_devices: &mut bool) -> Duration {
        let attached = match self
            .inventory()
            .filter(|_| *new_devices || dataplane.has_new_filters())
        {
            Some(inventory) => dataplane.keep_alive(&self.shared.config.node_policy, &inventory),
            None => Ok(()),
        };
        *new_devices = attached.is_err();
        if let Err(error) = dataplane.maintain_flows().and(attached) {
            warn!("cannot look after the dataplane while starting: {error:#}");
            return NODE_PATIENCE;
        }
        FLOW_TICK
    }

    fn announce(&self, missing: &[&'static str]) {
        let steps = if missing.is_empty() { &["the first sync"] } else { missing };
        self.shared.health.set_waiting_for(steps.to_vec());
        // Only a wait for the Node can be long without something else logging the cause.
        if self.cluster.is_node_listed() && matches!(steps, [.., NODE_ADDRESSES | POD_RANGES]) {
            info!("waiting for {}", steps.join(", "));
        } else {
            debug!("waiting for {}", steps.join(", "));
        }
    }

    fn missing(&self, has_programs: bool, waits_for_addresses: bool) -> Vec<&'static str> {
        let needs_ranges = self.shared.config.uses_node_cidrs;
        let steps = [
            ("the kernel programs", has_programs),
            ("the host's devices", self.inventory.borrow().is_some()),
            ("the list of Services, EndpointSlices and Nodes", self.cluster.can_apply()),
            (NODE_ADDRESSES, !waits_for_addresses || self.node.has_addresses()),
            (POD_RANGES, !needs_ranges || self.node.has_pod_ranges()),
        ];
        steps.into_iter().filter(|(_, done)| !done).map(|(step, _)| step).collect()
    }
}
