//! kube-proxy's metrics, under its names, labels and buckets.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError, atomic::AtomicU64},
    time::Duration,
};

use jiff::Timestamp;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family as Labelled,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets, linear_buckets},
    },
    registry::{Metric, Registry},
};
use proxy_common::{
    base::net::Family,
    service::{FrontendKind, TrafficPolicy},
};

use super::Labels;
use crate::{
    cluster::Changes,
    model::ObjectName,
    plan::{PortPlan, ServicePlan},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Healthz,
    Livez,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncKind {
    Full,
    Partial,
}

type Histograms = Labelled<Labels<1>, Histogram>;
type Timestamps = Labelled<Labels<1>, Gauge<f64, AtomicU64>>;

/// One sync serves both families, so both report it.
pub struct KubeProxyMetrics {
    families: Vec<Labels<1>>,
    syncs: Histograms,
    syncs_by_kind: [Histograms; 2],
    flow_collections: Histograms,
    programming: Histograms,
    last_sync: Timestamps,
    last_queued: Timestamps,
    /// The counts are of Services, then of EndpointSlices.
    changes: [Counter; 2],
    pending: [Gauge; 2],
    probes: [Labelled<Labels<1>, Counter>; 2],
    no_local_endpoints: Labelled<Labels<2>, Gauge>,
    /// What each Service adds to `no_local_endpoints`, if anything.
    lacking: Mutex<HashMap<ObjectName, Vec<Labels<2>>>>,
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn sync_histograms() -> Histograms {
    Labelled::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 15)))
}

fn programming_histograms() -> Histograms {
    Labelled::new_with_constructor(|| {
        let steps = [(0.25, 0.25, 2), (1.0, 1.0, 59), (60.0, 5.0, 12), (120.0, 30.0, 7)];
        Histogram::new(steps.into_iter().flat_map(|(from, by, n)| linear_buckets(from, by, n)))
    })
}

impl KubeProxyMetrics {
    pub(super) fn new(families: &[Family], registry: &mut Registry) -> Self {
        let [syncs, full, partial, flow_collections] = [
            ("sync_proxy_rules", "a sync"),
            ("sync_full_proxy_rules", "a sync of all Services"),
            ("sync_partial_proxy_rules", "a sync of the changed Services"),
            ("conntrack_reconciler_sync", "the upkeep of the flow table"),
        ]
        .map(|(name, what)| {
            let (name, help) = (format!("{name}_duration_seconds"), format!("Length of {what}"));
            register(registry, &name, &help, sync_histograms())
        });
        let [last_sync, last_queued] =
            [("last", "ended"), ("last_queued", "was called for")].map(|(name, what)| {
                let name = format!("sync_proxy_rules_{name}_timestamp_seconds");
                register(
                    registry,
                    &name,
                    &format!("When the last sync {what}"),
                    Labelled::default(),
                )
            });
        let watched = [("service", "Services"), ("endpoint", "EndpointSlices")]
            .map(|(name, what)| (format!("sync_proxy_rules_{name}_changes"), what));
        let metrics = Self {
            families: families.iter().map(|family| [("ip_family", family.to_string())]).collect(),
            syncs,
            syncs_by_kind: [full, partial],
            flow_collections,
            programming: register(
                registry,
                "network_programming_duration_seconds",
                "Time from the change of a pod or Service to its effect on this node",
                programming_histograms(),
            ),
            last_sync,
            last_queued,
            changes: watched.each_ref().map(|(name, what)| {
                register(registry, name, &format!("Changes of {what}"), Counter::default())
            }),
            pending: watched.each_ref().map(|(name, what)| {
                let help = format!("Changes of {what} that are not yet applied");
                register(registry, &format!("{name}_pending"), &help, Gauge::default())
            }),
            probes: ["healthz", "livez"].map(|path| {
                let help = format!("Answers of /{path}, by status");
                register(registry, &format!("proxy_{path}"), &help, Labelled::default())
            }),
            no_local_endpoints: register(
                registry,
                "sync_proxy_rules_no_local_endpoints_total",
                "Service ports with a Local traffic policy, and endpoints on other nodes only",
                Labelled::default(),
            ),
            lacking: Mutex::default(),
        };
        for &family in families {
            for internal in [true, false] {
                metrics.no_local_endpoints.get_or_create(&policy_labels(family, internal)).set(0);
            }
        }
        metrics
    }

    pub fn count_probe(&self, probe: Probe, status: u16) {
        self.probes[probe as usize].get_or_create(&[("code", status.to_string())]).inc();
    }

    pub fn set_pending(&self, changes: &Changes) {
        for (pending, count) in self.pending.iter().zip(counts(changes)) {
            pending.set(count.cast_signed());
        }
    }

    /// The changes have reached the kernel.
    pub fn applied(&self, changes: &Changes) {
        for (total, count) in self.changes.iter().zip(counts(changes)) {
            total.inc_by(count);
        }
        self.set_pending(&Changes::default());
        for triggered in &changes.trigger_times {
            self.observe(&self.programming, triggered.elapsed().unwrap_or_default());
        }
    }

    pub fn queued(&self) {
        self.stamp(&self.last_queued);
    }

    pub fn synced(&self, kind: SyncKind, took: Duration) {
        self.observe(&self.syncs, took);
        self.observe(&self.syncs_by_kind[kind as usize], took);
    }

    /// The maps are equal to the cluster as it is now.
    pub fn caught_up(&self) {
        self.stamp(&self.last_sync);
    }

    pub fn collected_flows(&self, took: Duration) {
        self.observe(&self.flow_collections, took);
    }

    pub fn planned(&self, name: &ObjectName, plan: Option<&ServicePlan>) {
        let ports = plan.into_iter().flat_map(|plan| &plan.ports);
        let now: Vec<_> = ports.flat_map(policies_without_local_endpoints).collect();
        let mut lacking = self.lacking.lock().unwrap_or_else(PoisonError::into_inner);
        for labels in lacking.remove(name).unwrap_or_default() {
            self.no_local_endpoints.get_or_create(&labels).dec();
        }
        for labels in &now {
            self.no_local_endpoints.get_or_create(labels).inc();
        }
        if !now.is_empty() {
            lacking.insert(name.clone(), now);
        }
    }

    fn observe(&self, histograms: &Histograms, took: Duration) {
        for family in &self.families {
            histograms.get_or_create(family).observe(took.as_secs_f64());
        }
    }

    fn stamp(&self, timestamps: &Timestamps) {
        for family in &self.families {
            timestamps.get_or_create(family).set(Timestamp::now().as_duration().as_secs_f64());
        }
    }
}

fn counts(changes: &Changes) -> [u64; 2] {
    [changes.service_changes, changes.endpoint_changes]
}

fn policy_labels(family: Family, internal: bool) -> Labels<2> {
    let policy = if internal { "internal" } else { "external" };
    [("ip_family", family.to_string()), ("traffic_policy", policy.into())]
}

fn policies_without_local_endpoints(port: &PortPlan) -> impl Iterator<Item = Labels<2>> {
    let states = || port.endpoints.iter().map(|endpoint| endpoint.state);
    let lacks = move |internal: &bool| {
        (port.frontends.iter())
            .filter(|frontend| (frontend.kind == FrontendKind::ClusterIp) == *internal)
            .any(|frontend| frontend.policy == TrafficPolicy::Local)
            && states().any(|state| state.ready || state.serving)
            && !states().any(|state| state.in_local_set)
    };
    [true, false].into_iter().filter(lacks).map(|internal| policy_labels(port.family, internal))
}
