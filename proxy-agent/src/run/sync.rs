//! The loop that keeps the dataplane equal to the cluster. It sleeps unless there is work.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
use proxy_common::net::Family;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep_until},
};
use tracing::{debug, error, info, warn};

use super::{
    Shared,
    inputs::{Inputs, News},
    node, tuning,
};
use crate::{
    dataplane::{Dataplane, FLOW_TICK, NodePolicy, UnservedDevices},
    host::netfilter,
    http::HealthCheckPorts,
    metrics::SyncKind,
    model::ObjectName,
    plan::Policy,
};

/// How many Services' plans exist at once.
const BATCH: usize = 256;
/// The pause before failed work is tried again, unless the sync period is shorter.
const RETRY: Duration = Duration::from_secs(5);

const ATTACHING: &str = "attaching to devices";

struct Syncer {
    shared: Arc<Shared>,
    inputs: Inputs,
    dataplane: Dataplane,
    health_checks: HealthCheckPorts,
    node_policy: NodePolicy,
    plan_policy: Policy,
    /// Whether the last attempt to follow the node's policy and the host's devices succeeded.
    configured: bool,
    /// Whether what an earlier agent left has been removed. That takes a complete list.
    pruned: bool,
    next_reconcile: Instant,
    next_collection: Instant,
}

/// Blocks its thread, and returns only if something fails for good.
pub async fn run(shared: Arc<Shared>, mut inputs: Inputs) -> Result<()> {
    let began = Instant::now();
    let dataplane = inputs.start().await?;
    let node_policy = inputs.node.policy(&shared.config, &shared.families)?;
    let events = shared.events.clone();
    let mut syncer = Syncer {
        health_checks: HealthCheckPorts::new(shared.health.clone(), move |service, note| {
            tokio::spawn(events.health_check_failed(service, note));
        }),
        plan_policy: node::plan_policy(&shared.config, &shared.families, &node_policy),
        node_policy,
        shared: shared.clone(),
        inputs,
        dataplane,
        configured: true,
        pruned: false,
        next_reconcile: began,
        next_collection: began,
    };
    tokio::spawn(shared.events.starting());
    match syncer.configure() {
        Err(error) if !error.is::<UnservedDevices>() => return Err(error),
        outcome => syncer.configured = syncer.report(ATTACHING, outcome).is_some(),
    }
    let services = syncer.inputs.cluster.pending_changes().services.len();
    syncer.sync(SyncKind::Full);
    if tuning::tune_conntrack(&shared.config.conntrack).is_err() {
        let note = "/sys is read-only, so the conntrack hash table keeps its size";
        tokio::spawn(shared.events.node_warning("readOnlySysFS", note.into()));
    }
    shared.health.updated();
    info!("ready: serving {services} Services after {:.2?}", began.elapsed());
    let node_ips = syncer.node_policy.node_ips.clone();
    spawn_blocking(move || warn_of_obstacles(&node_ips));
    loop {
        syncer.step().await?;
    }
}

/// A large rule set takes a while to read, so no sync waits for this.
fn warn_of_obstacles(node_ips: &[IpAddr]) {
    // A node has no reason to forward a family in which it has no address.
    let unforwarded = node_ips.iter().filter_map(|&ip| netfilter::forwarding_off(Family::of(ip)));
    unforwarded.chain(netfilter::findings()).for_each(|finding| warn!("{finding}"));
}

impl Syncer {
    async fn step(&mut self) -> Result<()> {
        let news = tokio::select! {
            news = self.inputs.next() => Some(news?),
            () = sleep_until(self.next_reconcile.min(self.next_collection)) => None,
        };
        self.shared.health.queued();
        if news == Some(News::Node) {
            self.follow_node();
        }
        let reconcile = Instant::now() >= self.next_reconcile
            || (self.inputs.cluster.is_listed() && !self.pruned);
        if matches!(news, Some(News::Node | News::Host)) || (reconcile && !self.configured) {
            let outcome = self.configure();
            self.configured = self.report(ATTACHING, outcome).is_some();
        }
        self.sync(if reconcile { SyncKind::Full } else { SyncKind::Partial });
        if Instant::now() >= self.next_collection {
            self.collect_flows();
        }
        if !self.configured {
            self.next_reconcile = self.next_reconcile.min(Instant::now() + RETRY);
        }
        self.shared.health.updated();
        Ok(())
    }

    fn follow_node(&mut self) {
        let Shared { config, families, .. } = &*self.shared;
        let outcome = self.inputs.node.policy(config, families);
        let Some(policy) = self.report("following the Node", outcome) else { return };
        if policy.node_ips != self.node_policy.node_ips {
            self.plan_policy = node::plan_policy(config, families, &policy);
            self.inputs.cluster.mark_all();
        }
        self.node_policy = policy;
    }

    fn configure(&mut self) -> Result<()> {
        let Some(inventory) = self.inputs.inventory() else { return Ok(()) };
        self.health_checks.set_addresses(&self.node_policy, inventory.addresses());
        self.dataplane.configure(&self.node_policy, &inventory)
    }

    /// Applies the changed Services. A full sync then compares all of the kernel's state.
    fn sync(&mut self, kind: SyncKind) {
        let (shared, began) = (self.shared.clone(), Instant::now());
        let metrics = &shared.metrics.kube_proxy;
        let changes = self.inputs.cluster.take_changes();
        if !changes.services.is_empty() {
            metrics.queued();
            let names: Vec<_> = changes.services.iter().collect();
            names.chunks(BATCH).for_each(|batch| self.apply(batch));
            debug!("applied {} changed Services in {:.2?}", names.len(), began.elapsed());
        }
        metrics.applied(&changes);
        if kind == SyncKind::Full {
            self.pruned = self.inputs.cluster.is_listed();
            let outcome = self.dataplane.reconcile(self.pruned);
            let period = shared.config.sync_period;
            let done = self.report("checking the kernel's state", outcome);
            self.next_reconcile = Instant::now() + done.map_or(period.min(RETRY), |()| period);
        } else if changes.services.is_empty() {
            return;
        }
        metrics.synced(kind, began.elapsed());
    }

    fn apply(&mut self, names: &[&ObjectName]) {
        let mut health_checks = Vec::with_capacity(names.len());
        self.dataplane.apply(names.iter().map(|&name| {
            let plan = self.inputs.cluster.plan(name, &self.plan_policy);
            self.shared.metrics.kube_proxy.planned(name, plan.as_ref());
            health_checks.push((name, plan.as_ref().and_then(|plan| plan.health_check.clone())));
            (name.clone(), plan)
        }));
        // A load balancer must not hear of an endpoint before the kernel has it.
        for (name, health_check) in health_checks {
            self.health_checks.set_service(name, health_check);
        }
    }

    fn collect_flows(&mut self) {
        let began = Instant::now();
        let outcome = self.dataplane.collect_flows();
        self.shared.metrics.kube_proxy.collected_flows(began.elapsed());
        let pause = self.report("collecting expired flows", outcome).map_or(RETRY, |()| FLOW_TICK);
        self.next_collection = Instant::now() + pause;
    }

    /// Shows a failure in the health reports until the same work succeeds, and logs it once.
    fn report<T>(&self, work: &str, outcome: Result<T>) -> Option<T> {
        let problem = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if self.shared.health.set_problem(work, problem.clone()) {
            match problem {
                Some(problem) => error!("{work} failed: {problem}"),
                None => info!("{work} works again"),
            }
        }
        outcome.ok()
    }
}
