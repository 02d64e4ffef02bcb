//! Routes around backends that are Ready but dead.
//!
//! The programs raise an alarm for a failed handshake or an unanswered UDP flow, a [`probe`] confirms it, and the backend is
//! left out of its Service's plan for an ejection time. While all backends answer, nothing here runs.

mod decision;
mod limit;
mod probe;
mod report;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::SocketAddr,
    time::Duration,
};

use anyhow::Result;
use futures::future::BoxFuture;
use ipnet::IpNet;
use proxy_common::{
    base::net::{Protocol, Seconds},
    features::handshake::{Cause, Ejection, Tally},
    service::{EndpointKey, ServiceId},
};
use tokio::{sync::mpsc::Receiver, task::JoinSet, time::sleep};
use tracing::debug;

pub use self::report::{Report, Reporter, reports};
use self::{
    decision::Decision,
    limit::Limit,
    probe::{Probe, ProbeResult},
};
use super::handshake::{Alarms, HealthMaps};
use super::interface::{Context, Feature, Trigger};
use crate::{bpf::pins::Pins, problems::Work};
use crate::{
    cluster::Cluster,
    config::Config,
    dataplane::service_id,
    host::probe::Method,
    model::ObjectName,
    plan::{Policy, PortPlan, ServicePlan},
};

/// The ejection times, in seconds. The last is repeated, and brings a backend back within a minute
/// of its recovery.
const DURATIONS: [u32; 4] = [5, 10, 20, 40];
/// A backend that fails again within this time of its return gets the next, longer ejection time.
const BACKOFF_RESET: Seconds = Seconds::new(120);
/// Each probe takes up to three sockets.
const MAX_PROBES: usize = 128;

pub struct Ejector {
    /// Whether to eject the backends of Services that have no annotation.
    by_default: bool,
    /// The ranges that the node may probe, or `None` for any address. An annotation alone must not
    /// make the node connect to a host that the Service's clients may not reach.
    pod_ranges: Option<Vec<IpNet>>,
    health_maps: HealthMaps,
    alarms: Alarms,
    reports: Receiver<Report>,
    ejected: HashMap<ObjectName, HashMap<EndpointKey, Ejection>>,
    /// The last ejections of the backends that have returned.
    recently_restored: HashMap<EndpointKey, Ejection>,
    being_probed: HashSet<EndpointKey>,
    probes: JoinSet<(ProbedBackend, ProbeResult)>,
    /// The event that ended [`Feature::wait`], until [`Feature::update`] handles it.
    event: Option<Event>,
}

struct ProbedBackend {
    name: ObjectName,
    key: EndpointKey,
    /// The backend's handshake counts when the probe began.
    tally: Tally,
}

enum Event {
    Alarms(BTreeSet<EndpointKey>),
    Probed(ProbedBackend, ProbeResult),
    Reported(Report),
    EjectionEnded,
}

impl Feature for Ejector {
    fn wait(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            self.event = Some(self.next().await?);
            Ok(())
        })
    }

    fn update(&mut self, _: Trigger, Context { shared, cluster, plan_policy, .. }: &mut Context) {
        let Some(event) = self.event.take() else { return };
        let outcome = self.handle(event, cluster, plan_policy);
        if let Some(decision) = shared.problems.report(Work::Ejection, outcome).flatten() {
            decision.announce(shared, cluster);
        }
    }

    /// Leaves the ejected backends out of a new plan, and restores those that the limit no longer
    /// allows to be left out.
    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, context: &mut Context) {
        let Some(ejected) = self.ejected.get(name) else { return };
        let mut released: HashSet<_> = ejected.keys().copied().collect();
        let plan = plan.filter(|_| self.applies_to(name, context.cluster));
        for port in plan.into_iter().flat_map(|plan| &mut plan.ports) {
            let service = service_id(name, port);
            for backend in self.leave_out(name, service, &mut Limit::of(port)) {
                let key = EndpointKey { service, backend: backend.into() };
                released.remove(&key);
                if port.protocol == Protocol::Tcp {
                    context.dataplane.end_handshakes(key);
                }
            }
        }
        released.iter().for_each(|key| self.restore(name, key));
    }
}

impl Ejector {
    /// An earlier agent's ejections last until their ejection time ends.
    pub fn adopt(config: &Config, pins: &Pins, reports: Receiver<Report>) -> Result<Self> {
        let health_maps = HealthMaps::open(pins)?;
        let by_default = config.eject_failing_backends;
        let pod_ranges =
            (!by_default && config.manifests.is_none()).then(|| config.pod_ranges.clone());
        let mut ejected = HashMap::<_, HashMap<_, _>>::new();
        for (name, key, ejection) in health_maps.ejections(|cause| cause != Cause::Check)? {
            ejected.entry(name).or_default().insert(key, ejection);
        }
        let (recently_restored, being_probed, probes) = Default::default();
        let alarms = health_maps.alarms()?;
        Ok(Self {
            by_default,
            pod_ranges,
            health_maps,
            alarms,
            reports,
            ejected,
            recently_restored,
            being_probed,
            probes,
            event: None,
        })
    }

    /// Nothing is lost if the future is dropped.
    async fn next(&mut self) -> Result<Event> {
        let first_end = self.waiting().map(|(.., ejection)| ejection.until).min();
        let wait = first_end.filter(|_| self.probes.len() < MAX_PROBES);
        let wait = wait.map(|end| end.seconds.saturating_sub(self.health_maps.now().seconds));
        tokio::select! {
            keys = self.alarms.next() => Ok(Event::Alarms(keys?)),
            Some(report) = self.reports.recv() => Ok(Event::Reported(report)),
            Some(tried) = self.probes.join_next() => Ok(tried.map(|(subject, it)| Event::Probed(subject, it))?),
            () = sleep(Duration::from_secs(wait.unwrap_or(0).into())), if wait.is_some() => Ok(Event::EjectionEnded),
        }
    }

    /// Returns the decision, if there is one, and marks its Service to be planned again.
    fn handle(
        &mut self,
        event: Event,
        cluster: &mut Cluster,
        policy: &Policy,
    ) -> Result<Option<Decision>> {
        match event {
            Event::Alarms(keys) => {
                for key in keys {
                    if let Some(name) = self.health_maps.name_of(key.service)?
                        && self.ejection(&name, &key).is_none()
                    {
                        self.start_probe(name, key, cluster, policy)?;
                    }
                }
                Ok(None)
            }
            Event::Reported(report) => {
                let decision = self.follow(report, cluster, policy)?;
                Ok(decision.inspect(|decision| cluster.touch(&decision.service)))
            }
            Event::EjectionEnded => {
                let now = self.health_maps.now();
                let due = self.waiting().filter(|(.., ejection)| ejection.until <= now);
                for (name, key) in Vec::from_iter(due.map(|(name, key, _)| (name.clone(), *key))) {
                    self.start_probe(name, key, cluster, policy)?;
                }
                Ok(None)
            }
            Event::Probed(subject, result) => {
                self.being_probed.remove(&subject.key);
                let decision = match self.ejection(&subject.name, &subject.key) {
                    Some(ejection) => self.extend_or_restore(subject, result, ejection)?,
                    None => self.decide(subject, result, cluster, policy)?,
                };
                Ok(decision.inspect(|decision| cluster.touch(&decision.service)))
            }
        }
    }

    /// Takes the ejected backends out of a port, the oldest ejection first. Returns those that the
    /// limit allows.
    fn leave_out(
        &self,
        name: &ObjectName,
        service: ServiceId,
        limit: &mut Limit,
    ) -> Vec<SocketAddr> {
        let ejected = self.ejected.get(name).into_iter().flatten();
        let ejected = ejected.filter(|(key, _)| key.service == service);
        let ejected = BTreeSet::from_iter(ejected.map(|(key, it)| (it.since, key.backend)));
        ejected.into_iter().map(|(_, it)| it.into()).filter(|&it| limit.eject(it)).collect()
    }

    fn applies_to(&self, name: &ObjectName, cluster: &Cluster) -> bool {
        cluster.service(name).is_some_and(|service| service.ejects.unwrap_or(self.by_default))
    }

    fn ejection(&self, name: &ObjectName, key: &EndpointKey) -> Option<Ejection> {
        self.ejected.get(name)?.get(key).copied()
    }

    /// The ejected backends that are not being probed.
    fn waiting(&self) -> impl Iterator<Item = (&ObjectName, &EndpointKey, &Ejection)> {
        let all = self.ejected.iter();
        let all = all.flat_map(|(name, keys)| keys.iter().map(move |(key, it)| (name, key, it)));
        all.filter(|(_, key, _)| !self.being_probed.contains(key))
    }

    /// Plans the backend's port without it and the other ejected backends. Returns `None` if the
    /// backend may not be ejected.
    fn without(
        &self,
        name: &ObjectName,
        key: &EndpointKey,
        cluster: &Cluster,
        policy: &Policy,
    ) -> Option<PortPlan> {
        let plan = self.applies_to(name, cluster).then(|| cluster.plan(name, policy))??;
        let mut port = plan.ports.into_iter().find(|it| service_id(name, it) == key.service)?;
        let (mut limit, backend) = (Limit::of(&mut port), key.backend.into());
        let is_out = self.leave_out(name, key.service, &mut limit).contains(&backend);
        (is_out || limit.eject(backend)).then_some(port)
    }

    fn start_probe(
        &mut self,
        name: ObjectName,
        key: EndpointKey,
        cluster: &mut Cluster,
        policy: &Policy,
    ) -> Result<()> {
        if self.probes.len() >= MAX_PROBES || self.being_probed.contains(&key) {
            return Ok(());
        }
        let Some(port) = self.without(&name, &key, cluster, policy) else {
            if self.ejection(&name, &key).is_some() {
                self.restore(&name, &key);
                cluster.touch(&name);
            }
            return Ok(());
        };
        let target = key.backend.into();
        let own_ranges = cluster.node().map_or(&[][..], |node| &node.pod_cidrs);
        let may_dial = |backend: SocketAddr| {
            let is_pod = |all: &Vec<IpNet>| {
                all.iter().chain(own_ranges).any(|it| it.contains(&backend.ip()))
            };
            self.pod_ranges.as_ref().is_none_or(is_pod)
        };
        let (mut is_local, mut remote_siblings) = (false, Vec::new());
        for endpoint in &port.endpoints {
            let sibling = EndpointKey { backend: endpoint.address.into(), ..key };
            if endpoint.address == target {
                is_local = endpoint.state.local;
            } else if endpoint.state.ready
                && !endpoint.state.local
                && may_dial(endpoint.address)
                && self.ejection(&name, &sibling).is_none()
            {
                remote_siblings.push(endpoint.address);
            }
        }
        let subject = ProbedBackend { name, key, tally: self.health_maps.tally(&key)? };
        let mut methods =
            port.frontends.iter().map(|it| Method::of(port.protocol, it.address.port()));
        let method = methods.find_map(|method| method).filter(|_| may_dial(target));
        let probe = method.map(|method| Probe { method, target, is_local, remote_siblings });
        self.being_probed.insert(key);
        self.probes.spawn(async move {
            let result = match probe {
                Some(probe) => probe.run().await,
                None => ProbeResult::by_clients(&subject.tally),
            };
            (subject, result)
        });
        Ok(())
    }

    fn decide(
        &mut self,
        subject: ProbedBackend,
        result: ProbeResult,
        cluster: &Cluster,
        policy: &Policy,
    ) -> Result<Option<Decision>> {
        let ProbedBackend { name, key, tally } = &subject;
        debug!("backend {} of Service {name} is found {result:?}", SocketAddr::from(key.backend));
        let port = (result != ProbeResult::Alive).then(|| self.without(name, key, cluster, policy));
        let Some(port) = port.flatten() else { return Ok(None) };
        let siblings = port.endpoints.iter().filter_map(|endpoint| {
            self.health_maps.tally(&EndpointKey { backend: endpoint.address.into(), ..*key }).ok()
        });
        let Some(cause) = result.verdict([tally, &self.health_maps.tally(key)?], siblings) else {
            return Ok(None);
        };
        let now = self.health_maps.now();
        self.recently_restored.retain(|_, last| now.since(last.until) <= BACKOFF_RESET);
        let repeats = self.recently_restored.remove(key).map_or(0, |last| last.repeats + 1);
        self.eject(&subject, Ejection { since: now, repeats, cause, ..Ejection::default() });
        Ok(Some(subject.decision(Some(cause), repeats == 0)))
    }

    /// Keeps a backend out while its own node reports it, and for the shortest ejection time after.
    fn follow(
        &mut self,
        Report { key, cause, .. }: Report,
        cluster: &Cluster,
        policy: &Policy,
    ) -> Result<Option<Decision>> {
        let Some(name) = self.health_maps.name_of(key.service)? else { return Ok(None) };
        let (last, now) = (self.ejection(&name, &key), self.health_maps.now());
        if last.is_none() && self.without(&name, &key, cluster, policy).is_none() {
            return Ok(None);
        }
        let mut ejection = last.unwrap_or(Ejection { since: now, cause, ..Ejection::default() });
        ejection.until = ejection.until.max(Seconds::new(now.seconds + DURATIONS[0]));
        self.record(&name, key, ejection);
        // The backend's node has sent the Event.
        let (backend, cause) = (key.backend.into(), Some(cause));
        Ok(last.is_none().then_some(Decision { service: name, backend, cause, sends_event: false }))
    }

    /// Extends or ends an ejection after its probe. If the probe proves nothing, the ejection ends,
    /// so that clients try the backend again.
    fn extend_or_restore(
        &mut self,
        subject: ProbedBackend,
        result: ProbeResult,
        last: Ejection,
    ) -> Result<Option<Decision>> {
        if let ProbeResult::Dead(cause) = result {
            self.eject(&subject, Ejection { repeats: last.repeats + 1, cause, ..last });
            return Ok(None);
        }
        self.restore(&subject.name, &subject.key);
        self.recently_restored.insert(subject.key, last);
        if result == ProbeResult::Alive {
            self.health_maps.reset_streak(&subject.key)?;
        }
        Ok(Some(subject.decision(None, result == ProbeResult::Alive)))
    }

    fn eject(&mut self, subject: &ProbedBackend, mut ejection: Ejection) {
        let duration = DURATIONS[(ejection.repeats as usize).min(DURATIONS.len() - 1)];
        ejection.until = Seconds::new(self.health_maps.now().seconds + duration);
        self.record(&subject.name, subject.key, ejection);
    }

    fn record(&mut self, name: &ObjectName, key: EndpointKey, ejection: Ejection) {
        self.health_maps.record(&key, &ejection);
        self.ejected.entry(name.clone()).or_default().insert(key, ejection);
    }

    fn restore(&mut self, name: &ObjectName, key: &EndpointKey) {
        self.health_maps.erase(key);
        if self
            .ejected
            .get_mut(name)
            .is_some_and(|keys| keys.remove(key).is_some() && keys.is_empty())
        {
            self.ejected.remove(name);
        }
    }
}

impl ProbedBackend {
    fn decision(self, cause: Option<Cause>, sends_event: bool) -> Decision {
        Decision { service: self.name, backend: self.key.backend.into(), cause, sends_event }
    }
}
