//! Active checks, which do for a plain host what a kubelet's probes do for a cluster.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
};

use anyhow::Result;
use futures::future::BoxFuture;
use proxy_common::{
    base::net::Protocol,
    features::handshake::{Cause, Ejection, Outcome},
    service::EndpointKey,
};
use simple_dns::RCODE;
use tokio::{
    sync::{Semaphore, mpsc},
    task::AbortHandle,
    time::sleep,
};
use tracing::{info, warn};

use super::{
    backend_table::keyed,
    handshake::HealthMaps,
    interface::{Context, Feature, Trigger},
};
use crate::{
    bpf::pins::Pins,
    cluster::Cluster,
    config::Config,
    host::probe::{Method, dns, http},
    model::{Check, CheckRequest, ObjectName},
    plan::ServicePlan,
    util::printable::Printable,
};

/// How many results in a row change a backend's state. The very first result sets it alone.
const STREAK: u32 = 2;

/// Limits how many checks run at once.
static PERMITS: Semaphore = Semaphore::const_new(256);

pub struct ActiveChecks {
    /// False in a cluster, where a tenant could otherwise make every node send requests.
    is_allowed: bool,
    health_maps: HealthMaps,
    services: HashMap<ObjectName, BTreeMap<SocketAddr, Checked>>,
    sender: mpsc::UnboundedSender<Change>,
    changes: mpsc::UnboundedReceiver<Change>,
    received: Option<Change>,
}

#[derive(Default)]
struct Checked {
    task: Option<Task>,
    is_down: bool,
    /// The keys under which the health maps show the backend as down, one for each port that it serves.
    recorded: Vec<EndpointKey>,
}

struct Task(Arc<Check>, AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.1.abort();
    }
}

struct Change {
    service: ObjectName,
    backend: SocketAddr,
    result: Result<(), String>,
}

impl Feature for ActiveChecks {
    fn wait(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            self.received = self.changes.recv().await;
            Ok(())
        })
    }

    fn update(&mut self, _: Trigger, context: &mut Context) {
        if let Some(change) = self.received.take() {
            self.take(change, context.cluster);
        }
    }

    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, context: &mut Context) {
        self.follow(name, plan.as_deref(), context.cluster);
    }
}

impl ActiveChecks {
    /// Backends that an earlier agent found down stay down until they pass a check.
    pub fn adopt(config: &Config, pins: &Pins, cluster: &mut Cluster) -> Result<Self> {
        let (health_maps, is_allowed) = (HealthMaps::open(pins)?, config.manifests.is_some());
        let mut services = HashMap::<_, BTreeMap<_, Checked>>::new();
        for (service, key, _) in health_maps.ejections(|cause| cause == Cause::Check)? {
            cluster.set_down(&service, key.backend.into(), true);
            let checked =
                services.entry(service).or_default().entry(key.backend.into()).or_default();
            checked.is_down = true;
            checked.recorded.push(key);
        }
        let (sender, changes) = mpsc::unbounded_channel();
        Ok(Self { is_allowed, health_maps, services, sender, changes, received: None })
    }

    fn take(&mut self, Change { service, backend, result }: Change, cluster: &mut Cluster) {
        let checked = self.services.get_mut(&service).and_then(|it| it.get_mut(&backend));
        let Some(checked) = checked.filter(|it| it.is_down != result.is_err()) else { return };
        checked.is_down = result.is_err();
        cluster.set_down(&service, backend, checked.is_down);
        match result {
            Ok(()) => info!("backend {backend} of Service {service} passes its check again"),
            Err(cause) => {
                warn!(
                    "backend {backend} of Service {service} fails its check: {}",
                    Printable(&cause)
                )
            }
        }
    }

    /// Checks the backends of a Service's new plan, and no others.
    fn follow(&mut self, name: &ObjectName, plan: Option<&ServicePlan>, cluster: &mut Cluster) {
        let check = cluster.service(name).and_then(|service| service.check.clone());
        let mut old = self.services.remove(name).unwrap_or_default();
        let mut new = BTreeMap::new();
        if let Some((check, plan)) = check.zip(plan).filter(|_| self.is_allowed) {
            for (backend, keys) in targets(name, plan, &check) {
                let mut checked = old.remove(&backend).unwrap_or_default();
                if checked.task.as_ref().is_none_or(|task| task.0 != check) {
                    let run = run(name.clone(), backend, check.clone(), self.sender.clone());
                    checked.task = Some(Task(check.clone(), tokio::spawn(run).abort_handle()));
                }
                let keys = if checked.is_down { keys } else { Vec::new() };
                checked.record(&self.health_maps, keys);
                new.insert(backend, checked);
            }
            self.services.insert(name.clone(), new);
        }
        for (backend, mut checked) in old.into_iter().filter(|(_, it)| it.is_down) {
            checked.record(&self.health_maps, Vec::new());
            cluster.set_down(name, backend, false);
        }
    }
}

impl Checked {
    fn record(&mut self, health_maps: &HealthMaps, keys: Vec<EndpointKey>) {
        self.recorded.iter().filter(|it| !keys.contains(it)).for_each(|it| health_maps.erase(it));
        let down =
            Ejection { since: health_maps.now(), cause: Cause::Check, ..Ejection::default() };
        keys.iter()
            .filter(|it| !self.recorded.contains(it))
            .for_each(|it| health_maps.record(it, &down));
        self.recorded = keys;
    }
}

/// The backends to check. One of another protocol than the check's is checked only if the check
/// names a port, or if the same address and port serve both.
fn targets(
    name: &ObjectName,
    plan: &ServicePlan,
    check: &Check,
) -> impl Iterator<Item = (SocketAddr, Vec<EndpointKey>)> {
    let is_dns = matches!(check.request, CheckRequest::Dns(_));
    let protocol = if is_dns { Protocol::Udp } else { Protocol::Tcp };
    let mut targets = BTreeMap::<_, (bool, Vec<_>)>::new();
    for port in &plan.ports {
        for (key, endpoint) in keyed(name, port) {
            let (is_checked, keys) = targets.entry(endpoint.address).or_default();
            *is_checked |= port.protocol == protocol || check.port.is_some();
            keys.push(key);
        }
    }
    targets
        .into_iter()
        .filter_map(|(backend, (is_checked, keys))| is_checked.then_some((backend, keys)))
}

async fn run(
    service: ObjectName,
    backend: SocketAddr,
    check: Arc<Check>,
    changes: mpsc::UnboundedSender<Change>,
) {
    let target = SocketAddr::new(backend.ip(), check.port.map_or(backend.port(), |it| it.number));
    let (mut passes, mut streak) = (None, 0);
    loop {
        let result = attempt(target, &check).await;
        streak = if passes == Some(result.is_ok()) { 0 } else { streak + 1 };
        if passes.is_none() || streak >= STREAK {
            (passes, streak) = (Some(result.is_ok()), 0);
            let _ = changes.send(Change { service: service.clone(), backend, result });
        }
        // Jitter spreads out the checks that began together.
        sleep(check.interval.mul_f32(0.9 + 0.2 * fastrand::f32())).await;
    }
}

async fn attempt(target: SocketAddr, check: &Check) -> Result<(), String> {
    let _permit = PERMITS.acquire().await;
    match &check.request {
        CheckRequest::Handshake => match Method::Handshake.probe(target).await {
            Ok(Outcome::Answered) => Ok(()),
            Ok(Outcome::Refused) => Err(format!("{target} refuses the connection")),
            Ok(_) => Err(format!("{target} does not answer")),
            Err(error) => Err(error.to_string()),
        },
        CheckRequest::Http { path, host, uses_tls } => {
            let got = http::get(target, (host.as_ref(), path), *uses_tls).await;
            got.map_err(|error| format!("GET {path}: {error:#}"))
        }
        CheckRequest::Dns(name) => match (dns::ask(target, name.as_deref()).await, name) {
            (Ok(code), Some(name)) if code != RCODE::NoError => Err(format!("{name}: {code:?}")),
            (Ok(_), _) => Ok(()),
            (Err(error), _) => Err(format!("DNS query: {error}")),
        },
    }
}
