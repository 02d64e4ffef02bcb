//! The loop that keeps the dataplane equal to the cluster. It sleeps unless there is work.

use std::{collections::BTreeSet, future, sync::Arc, time::Duration};

use anyhow::Result;
use futures::future::select_all;
use sd_notify::NotifyState;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, info, warn};

use super::{
    inputs::{Inputs, News},
    node,
};
use crate::{
    bpf::attach::UnservedDevices,
    dataplane::{Dataplane, FLOW_TICK, Outcome, WaitingFlows, Wakeup, ensure_node_ports_stay_open},
    features::{Context, Features, Trigger},
    metrics::SyncKind,
    model::ObjectName,
    options::NodePolicy,
    plan::Policy,
    problems::Work,
    shared::Shared,
};

/// The programs and the health checks are told of the changes after each batch of this many Services.
const BATCH: usize = 256;
/// The pause before failed work is tried again, unless the sync period is shorter.
const RETRY: Duration = Duration::from_secs(5);

struct Syncer {
    shared: Arc<Shared>,
    inputs: Inputs,
    dataplane: Dataplane,
    features: Features,
    node_policy: NodePolicy,
    plan_policy: Policy,
    /// The Services whose latest plans are not applied.
    unapplied: BTreeSet<ObjectName>,
    /// Whether all Services have been applied at one time. Later failures leave the agent ready:
    /// they tend to hit every node, and a rollout replaces unready pods all at once.
    has_applied_all: bool,
    has_notified: bool,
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
    let (dataplane, features) = inputs.start().await?;
    let node_policy = inputs.node.policy(&shared.config, &shared.families)?;
    // Under `primary`, a Node that has yet to get its addresses is no mistake in the settings.
    let is_guarded = shared.config.guards_node_ports && !node_policy.node_ips.is_empty();
    if let Some(inventory) = inputs.inventory().filter(|_| is_guarded) {
        ensure_node_ports_stay_open(dataplane.pins(), &node_policy, &inventory)?;
    }
    let mut syncer = Syncer {
        plan_policy: node::plan_policy(&shared.config, &shared.families, &node_policy),
        node_policy,
        shared: shared.clone(),
        inputs,
        dataplane,
        features,
        unapplied: BTreeSet::new(),
        has_applied_all: false,
        has_notified: false,
        configured: true,
        pruned: false,
        next_reconcile: began,
        next_collection: began,
    };
    tokio::spawn(shared.events.starting());
    match syncer.configure() {
        Err(error) if !error.is::<UnservedDevices>() && !error.is::<WaitingFlows>() => {
            return Err(error);
        }
        outcome => syncer.configured = shared.problems.report(Work::Devices, outcome).is_some(),
    }
    let services = syncer.inputs.cluster.pending_changes().services.len();
    syncer.sync(SyncKind::Full);
    match &syncer.publish_health()[..] {
        [] => info!("ready: serving {services} Services after {:.2?}", began.elapsed()),
        missing => warn!("not ready: waiting for {}", missing.join(", ")),
    }
    loop {
        syncer.step().await?;
    }
}

impl Syncer {
    async fn step(&mut self) -> Result<()> {
        let news = self.wait().await?;
        self.shared.health.queued();
        if news == Some(News::Node) {
            self.follow_node();
        }
        let reconcile = Instant::now() >= self.next_reconcile
            || (self.inputs.cluster.is_listed() && !self.pruned);
        if matches!(news, Some(News::Node | News::Host)) || (reconcile && !self.configured) {
            let outcome = self.configure();
            self.configured = self.shared.problems.report(Work::Devices, outcome).is_some();
        }
        let is_tick = Instant::now() >= self.next_collection;
        if news == Some(News::Filters) || (is_tick && self.dataplane.has_new_filters()) {
            self.follow_filters(false);
        }
        self.sync(if reconcile { SyncKind::Full } else { SyncKind::Partial });
        if is_tick {
            self.maintain_flows();
        }
        if !self.configured {
            self.next_reconcile = self.next_reconcile.min(Instant::now() + RETRY);
        }
        self.publish_health();
        Ok(())
    }

    /// Waits until there is work. The work that a feature or the dataplane woke up for is done here.
    async fn wait(&mut self) -> Result<Option<News>> {
        let has_changes = !self.inputs.cluster.pending_changes().services.is_empty();
        let waits = select_all(self.features.iter_mut().map(|feature| feature.wait()));
        let woken = async {
            let (outcome, place, _) = waits.await;
            outcome.map(|()| place)
        };
        tokio::select! {
            news = self.inputs.next() => return news.map(Some),
            () = sleep_until(self.next_reconcile.min(self.next_collection)) => {}
            place = woken => {
                let (features, mut context) = self.features();
                features[place?].update(Trigger::Woken, &mut context);
            }
            wakeup = self.dataplane.wakeup() => match wakeup {
                Wakeup::Announce => self.dataplane.announce(),
                Wakeup::FollowFilters => return Ok(Some(News::Filters)),
            },
            // Planning one Service can mark it again.
            () = future::ready(()), if has_changes => {}
        }
        Ok(None)
    }

    fn features(&mut self) -> (&mut Features, Context<'_>) {
        let Self { shared, inputs, dataplane, features, node_policy, plan_policy, .. } = self;
        (
            features,
            Context { shared, cluster: &mut inputs.cluster, dataplane, node_policy, plan_policy },
        )
    }

    fn update_features(&mut self, trigger: Trigger) {
        let (features, mut context) = self.features();
        features.iter_mut().for_each(|feature| feature.update(trigger, &mut context));
    }

    /// Returns what keeps the agent from being ready.
    fn publish_health(&mut self) -> Vec<&'static str> {
        self.has_applied_all |= self.unapplied.is_empty();
        let steps = [
            ("the programs on the node's own devices", self.dataplane.serves_node_devices()),
            ("all Services to be in the maps", self.has_applied_all),
        ];
        let missing = Vec::from_iter(steps.iter().filter(|(_, done)| !done).map(|&(step, _)| step));
        let problem = self.unapplied.first().map(|first| {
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

    fn follow_node(&mut self) {
        let Shared { config, families, problems, .. } = &*self.shared;
        let outcome = self.inputs.node.policy(config, families);
        let Some(policy) = problems.report(Work::Node, outcome) else { return };
        let earlier = std::mem::replace(&mut self.node_policy, policy);
        if earlier.node_ips != self.node_policy.node_ips {
            self.plan_policy = node::plan_policy(config, families, &self.node_policy);
            self.inputs.cluster.mark_all();
            self.update_features(Trigger::Nodes);
        }
    }

    fn configure(&mut self) -> Result<()> {
        let Some(inventory) = self.inputs.inventory() else { return Ok(()) };
        let outcome = self.dataplane.configure(&self.node_policy, &inventory);
        self.update_features(Trigger::Devices);
        outcome
    }

    fn follow_filters(&mut self, is_periodic: bool) {
        let Some(inventory) = self.inputs.inventory() else { return };
        self.shared.problems.report(Work::Filters, self.dataplane.follow_filters(&inventory));
        self.update_features(Trigger::Rules);
        let drained = if is_periodic { self.dataplane.finish_draining() } else { Ok(()) };
        self.shared
            .problems
            .report(Work::Engine, drained.and_then(|()| self.dataplane.check_engine()));
    }

    /// Applies the changed Services. A full sync then compares all of the kernel's state.
    fn sync(&mut self, mut kind: SyncKind) {
        let (shared, began) = (self.shared.clone(), Instant::now());
        let metrics = &shared.metrics.kube_proxy;
        let is_informed = !shared.problems.has_failing_watch();
        shared.heartbeat_writer.set_informed(is_informed);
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
        if changes.has_new_peers {
            self.update_features(Trigger::Nodes);
        }
        if kind == SyncKind::Full {
            self.reconcile();
        }
        self.update_features(Trigger::Synced(kind));
        if kind == SyncKind::Full || !changes.services.is_empty() {
            metrics.synced(kind, began.elapsed());
            if is_informed {
                metrics.caught_up();
            }
        }
    }

    fn apply(&mut self, names: &[&ObjectName]) {
        let (features, mut context) = self.features();
        let outcomes = Vec::from_iter(names.iter().map(|&name| {
            let mut plan = context.cluster.plan(name, context.plan_policy);
            features
                .iter_mut()
                .for_each(|feature| feature.amend(name, plan.as_mut(), &mut context));
            context.shared.metrics.kube_proxy.planned(name, plan.as_ref());
            context.dataplane.apply(name, plan)
        }));
        self.dataplane.announce();
        names.iter().zip(outcomes).for_each(|(name, outcome)| self.record(name, outcome));
    }

    fn reconcile(&mut self) {
        self.pruned = self.inputs.cluster.is_listed();
        let mut outcome = self.dataplane.reconcile(self.pruned);
        if self.pruned {
            outcome =
                self.features.iter_mut().map(|feature| feature.repair()).fold(outcome, Result::and);
        }
        self.follow_filters(true);
        let (period, done) =
            (self.shared.config.sync_period, self.shared.problems.report(Work::Repair, outcome));
        self.next_reconcile = Instant::now() + done.map_or(period.min(RETRY), |()| period);
        for name in std::mem::take(&mut self.unapplied) {
            self.record(&name, self.dataplane.outcome(&name));
        }
    }

    fn record(&mut self, name: &ObjectName, outcome: Outcome) {
        self.features.iter_mut().for_each(|feature| feature.note_outcome(name, outcome));
        match outcome {
            Outcome::Applied => self.unapplied.remove(name),
            _ => self.unapplied.insert(name.clone()),
        };
    }

    fn maintain_flows(&mut self) {
        let began = Instant::now();
        let outcome = self.dataplane.maintain_flows();
        self.shared.metrics.kube_proxy.collected_flows(began.elapsed());
        let pause = self.shared.problems.report(Work::Flows, outcome).map_or(RETRY, |()| FLOW_TICK);
        self.next_collection = Instant::now() + pause;
    }
}
