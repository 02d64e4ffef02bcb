//! The loop that keeps the dataplane equal to the cluster. It sleeps unless there is work.

use std::{collections::BTreeMap, future, sync::Arc, time::Duration};

use anyhow::Result;
use proxy_common::node::nat::Engine;
use sd_notify::NotifyState;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, error, info, warn};

use super::{
    Shared,
    audit::Audit,
    inputs::{Inputs, News},
    node,
    refusals::Refusals,
    tuning,
};
use crate::{
    bpf::attach::UnservedDevices,
    checks::Checks,
    dataplane::{Chore, Dataplane, FLOW_TICK, Outcome, WaitingFlows},
    dsr::DirectReturn,
    ejection::{Ejector, Matter},
    http::HealthCheckPorts,
    metrics::SyncKind,
    model::ObjectName,
    options::NodePolicy,
    plan::{HealthCheckPlan, Policy},
    problems::Work,
};

/// How many Services' plans exist at once.
const BATCH: usize = 256;
/// The pause before failed work is tried again, unless the sync period is shorter.
const RETRY: Duration = Duration::from_secs(5);

struct Syncer {
    shared: Arc<Shared>,
    inputs: Inputs,
    dataplane: Dataplane,
    health_checks: HealthCheckPorts,
    checks: Checks,
    ejector: Ejector,
    direct_return: DirectReturn,
    audit: Audit,
    refusals: Refusals,
    node_policy: NodePolicy,
    plan_policy: Policy,
    /// The Services whose latest plans are not applied, and their health checks once they are.
    unapplied: BTreeMap<ObjectName, Option<HealthCheckPlan>>,
    /// Whether all Services have been applied at one time. Later failures leave the agent ready:
    /// they tend to hit every node, and a rollout replaces unready pods all at once.
    has_applied_all: bool,
    has_notified: bool,
    /// Whether the last attempt to follow the node's policy and the host's devices succeeded.
    configured: bool,
    /// Whether what an earlier agent left has been removed. That takes a complete list.
    pruned: bool,
    tuned_for: Option<Engine>,
    next_reconcile: Instant,
    next_collection: Instant,
}

/// Blocks its thread, and returns only if something fails for good.
pub async fn run(shared: Arc<Shared>, mut inputs: Inputs) -> Result<()> {
    let began = Instant::now();
    let mut dataplane = inputs.start().await?;
    let node_policy = inputs.node.policy(&shared.config, &shared.families)?;
    let events = shared.events.clone();
    let is_plain_host = shared.config.manifests.is_some();
    let mut syncer = Syncer {
        checks: Checks::adopt(dataplane.ledger()?, is_plain_host, &mut inputs.cluster)?,
        ejector: Ejector::adopt(dataplane.ledger()?, &shared.config)?,
        direct_return: DirectReturn::adopt(dataplane.dsr_maps()?, shared.need_of_peers.clone())?,
        health_checks: HealthCheckPorts::new(shared.health.clone(), move |service, note| {
            tokio::spawn(events.health_check_failed(service, note));
        }),
        audit: Audit::start(node_policy.node_ips.clone(), shared.config.dataplane.fast_path)?,
        refusals: Refusals::default(),
        plan_policy: node::plan_policy(&shared.config, &shared.families, &node_policy),
        node_policy,
        shared: shared.clone(),
        inputs,
        dataplane,
        unapplied: BTreeMap::new(),
        has_applied_all: false,
        has_notified: false,
        configured: true,
        pruned: false,
        tuned_for: None,
        next_reconcile: began,
        next_collection: began,
    };
    tokio::spawn(shared.events.starting());
    match syncer.configure() {
        Err(error) if !error.is::<UnservedDevices>() && !error.is::<WaitingFlows>() => {
            return Err(error);
        }
        outcome => syncer.configured = syncer.report(Work::Devices, outcome).is_some(),
    }
    let services = syncer.inputs.cluster.pending_changes().services.len();
    syncer.sync(SyncKind::Full);
    match &syncer.publish_health()[..] {
        [] => info!("ready: serving {services} Services after {:.2?}", began.elapsed()),
        missing => warn!("not ready: waiting for {}", missing.join(", ")),
    }
    loop {
        syncer.audit.look_if_changed(syncer.dataplane.engine());
        syncer.step().await?;
    }
}

impl Syncer {
    async fn step(&mut self) -> Result<()> {
        let has_changes = !self.inputs.cluster.pending_changes().services.is_empty();
        let news = tokio::select! {
            news = self.inputs.next() => Some(news?),
            () = sleep_until(self.next_reconcile.min(self.next_collection)) => None,
            matter = self.ejector.next() => {
                self.attend(matter?);
                None
            }
            matter = self.direct_return.next() => {
                if self.direct_return.attend(matter) {
                    self.dataplane.announce();
                }
                None
            }
            chore = self.dataplane.chore() => {
                if chore == Chore::Announce {
                    self.dataplane.announce();
                }
                (chore == Chore::FollowFilters).then_some(News::Filters)
            }
            Some(change) = self.checks.next() => {
                self.checks.take(change, &mut self.inputs.cluster);
                None
            }
            // Planning one Service can mark it again.
            () = future::ready(()), if has_changes => None,
        };
        self.shared.health.queued();
        if news == Some(News::Node) {
            self.follow_node();
        }
        let reconcile = Instant::now() >= self.next_reconcile
            || (self.inputs.cluster.is_listed() && !self.pruned);
        if matches!(news, Some(News::Node | News::Host)) || (reconcile && !self.configured) {
            let outcome = self.configure();
            self.configured = self.report(Work::Devices, outcome).is_some();
        }
        let is_tick = Instant::now() >= self.next_collection;
        if news == Some(News::Filters) || (is_tick && self.dataplane.has_new_filters()) {
            self.follow_filters(false);
        }
        self.sync(if reconcile { SyncKind::Full } else { SyncKind::Partial });
        if is_tick {
            self.tend_flows();
        }
        if !self.configured {
            self.next_reconcile = self.next_reconcile.min(Instant::now() + RETRY);
        }
        self.publish_health();
        Ok(())
    }

    /// Returns what keeps the agent from being ready.
    fn publish_health(&mut self) -> Vec<&'static str> {
        self.has_applied_all |= self.unapplied.is_empty();
        let steps = [
            ("the programs on the node's own devices", self.dataplane.serves_node_devices()),
            ("all Services to be in the maps", self.has_applied_all),
        ];
        let missing = Vec::from_iter(steps.iter().filter(|(_, done)| !done).map(|&(step, _)| step));
        let problem = self.unapplied.keys().next().map(|first| {
            format!(
                "{} not up to date, such as {first}; the log has the cause",
                self.unapplied.len()
            )
        });
        let Shared { health, problems, .. } = &*self.shared;
        problems.set(Work::Services, problem);
        health.set_waiting_for(missing.clone());
        health.updated();
        if missing.is_empty() && !std::mem::replace(&mut self.has_notified, true) {
            // Without systemd this does nothing.
            if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
                warn!("cannot tell systemd that the agent is ready: {error}");
            }
        }
        missing
    }

    fn attend(&mut self, matter: Matter) {
        let outcome = self.ejector.attend(matter, &mut self.inputs.cluster, &self.plan_policy);
        let Some(ruling) = self.report(Work::Ejection, outcome).flatten() else { return };
        match ruling.cause {
            Some(_) => warn!("{}", ruling.note()),
            None => info!("{}", ruling.note()),
        }
        if ruling.is_news {
            let uid = self.inputs.cluster.service(&ruling.service).and_then(|it| it.uid.as_deref());
            tokio::spawn(self.shared.events.ruling(&ruling, uid));
        }
    }

    fn follow_node(&mut self) {
        let Shared { config, families, .. } = &*self.shared;
        let outcome = self.inputs.node.policy(config, families);
        let Some(policy) = self.report(Work::Node, outcome) else { return };
        if policy.node_ips != self.node_policy.node_ips {
            self.plan_policy = node::plan_policy(config, families, &policy);
            self.inputs.cluster.mark_all();
            self.tend_direct_return();
        }
        self.node_policy = policy;
    }

    fn configure(&mut self) -> Result<()> {
        let Some(inventory) = self.inputs.inventory() else { return Ok(()) };
        self.health_checks.set_addresses(&self.node_policy, inventory.addresses());
        let outcome = self.dataplane.configure(&self.node_policy, &inventory);
        self.tend_xdp();
        outcome
    }

    fn tend_xdp(&mut self) {
        let outcome = self.dataplane.tend_xdp();
        self.report(Work::Xdp, outcome);
    }

    fn tend_direct_return(&mut self) {
        if self.direct_return.is_wanted() {
            self.dataplane.make_room_for_direct_flows();
        }
        let outcome = self.direct_return.tend(&self.inputs.cluster, &self.plan_policy);
        self.report(Work::DirectReturn, outcome);
    }

    fn follow_filters(&mut self, is_periodic: bool) {
        let Some(inventory) = self.inputs.inventory() else { return };
        let outcome = self.dataplane.follow_filters(&inventory);
        self.report(Work::Filters, outcome);
        self.audit.expire();
        self.tune_conntrack();
        let outcome =
            self.dataplane.tend_offload(&inventory, self.shared.config.conntrack.tcp_be_liberal);
        self.report(Work::Offload, outcome);
        let drained = if is_periodic { self.dataplane.finish_draining() } else { Ok(()) };
        self.report(Work::Engine, drained.and_then(|()| self.dataplane.check_engine()));
    }

    /// Once for each engine, since a change may have loaded conntrack's module.
    fn tune_conntrack(&mut self) {
        let engine = self.dataplane.engine();
        if self.tuned_for.replace(engine) != Some(engine)
            && tuning::tune_conntrack(&self.shared.config.conntrack).is_err()
        {
            let note = "/sys is read-only, so the conntrack hash table keeps its size";
            tokio::spawn(self.shared.events.node_warning("readOnlySysFS", note.into()));
        }
    }

    /// Applies the changed Services. A full sync then compares all of the kernel's state.
    fn sync(&mut self, mut kind: SyncKind) {
        let (shared, began) = (self.shared.clone(), Instant::now());
        let metrics = &shared.metrics.kube_proxy;
        let is_informed = !shared.problems.has_failing_watch();
        shared.heart.set_informed(is_informed);
        let changes = self.inputs.cluster.take_changes();
        if !changes.services.is_empty() {
            metrics.queued();
            let names: Vec<_> = changes.services.iter().collect();
            names.chunks(BATCH).for_each(|batch| self.apply(batch));
            debug!("applied {} changed Services in {:.2?}", names.len(), began.elapsed());
        }
        metrics.applied(&changes);
        if self.dataplane.has_stale_rows() {
            kind = SyncKind::Full;
        }
        if kind == SyncKind::Full || changes.has_new_peers || self.direct_return.is_behind() {
            self.tend_direct_return();
        }
        if kind == SyncKind::Full {
            self.pruned = self.inputs.cluster.is_listed();
            let outcome = self.dataplane.reconcile(self.pruned);
            self.follow_filters(true);
            self.tend_xdp();
            let period = shared.config.sync_period;
            let done = self.report(Work::Repair, outcome);
            self.next_reconcile = Instant::now() + done.map_or(period.min(RETRY), |()| period);
            for (name, health_check) in std::mem::take(&mut self.unapplied) {
                self.record(&name, health_check, self.dataplane.outcome(&name));
            }
        } else if changes.services.is_empty() {
            return;
        }
        metrics.synced(kind, began.elapsed());
        if is_informed {
            metrics.caught_up();
        }
    }

    fn apply(&mut self, names: &[&ObjectName]) {
        let mut health_checks = Vec::with_capacity(names.len());
        let outcomes = self.dataplane.apply(names.iter().map(|&name| {
            let mut plan = self.inputs.cluster.plan(name, &self.plan_policy);
            self.checks.follow(name, plan.as_ref(), &mut self.inputs.cluster);
            self.ejector.amend(name, plan.as_mut(), &self.inputs.cluster);
            self.direct_return.follow(name, plan.as_ref());
            self.shared.metrics.kube_proxy.planned(name, plan.as_ref());
            self.audit.note(name, plan.as_ref());
            self.refusals.note(name, plan.as_ref(), &self.inputs.cluster, &self.shared.events);
            health_checks.push(plan.as_ref().and_then(|plan| plan.health_check.clone()));
            (name, plan)
        }));
        for ((name, health_check), outcome) in names.iter().zip(health_checks).zip(outcomes) {
            self.record(name, health_check, outcome);
        }
    }

    fn record(
        &mut self,
        name: &ObjectName,
        health_check: Option<HealthCheckPlan>,
        outcome: Outcome,
    ) {
        self.health_checks.set_service(name, health_check.clone(), outcome);
        match outcome {
            Outcome::Applied => self.unapplied.remove(name),
            _ => self.unapplied.insert(name.clone(), health_check),
        };
    }

    fn tend_flows(&mut self) {
        let began = Instant::now();
        let outcome = self.dataplane.tend_flows();
        self.shared.metrics.kube_proxy.collected_flows(began.elapsed());
        let pause = self.report(Work::Flows, outcome).map_or(RETRY, |()| FLOW_TICK);
        self.next_collection = Instant::now() + pause;
    }

    /// Shows a failure in the health reports until the same work succeeds, and logs it once.
    fn report<T>(&self, work: Work, outcome: Result<T>) -> Option<T> {
        let problem = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if self.shared.problems.set(work.clone(), problem.clone()) {
            match problem {
                Some(problem) => error!("{work} failed: {problem}"),
                None => info!("{work} works again"),
            }
        }
        outcome.ok()
    }
}
