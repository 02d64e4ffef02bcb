//! Routes around backends that are Ready but dead.
//!
//! The programs raise an alarm for a failed handshake, a [`trial`] decides, and the backend is left
//! out of its Service's plan for a term. While all is well, nothing here runs.

mod decision;
mod limit;
#[cfg(test)]
mod tests;
mod trial;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::SocketAddr,
    time::Duration,
};

use anyhow::Result;
use futures::future::BoxFuture;
use ipnet::IpNet;
use proxy_common::{
    base::net::Seconds,
    features::handshake::{Cause, Ejection, Tally},
    service::{EndpointKey, ServiceId},
};
use tokio::{task::JoinSet, time::sleep};
use tracing::debug;

use self::{
    decision::Ruling,
    limit::Limit,
    trial::{Finding, Trial},
};
use super::handshake::{Alarms, Ledger};
use super::interface::{Context, Feature, Trigger};
use crate::{bpf::pins::Pins, problems::Work};
use crate::{
    cluster::Cluster,
    config::Config,
    dataplane::service_id,
    model::ObjectName,
    plan::{Policy, PortPlan, ServicePlan},
};

/// In seconds. The last is repeated, and brings a backend back within a minute of its recovery.
const TERMS: [u32; 4] = [5, 10, 20, 40];
/// One that fails again within this time of its return goes on with the next term.
const PROBATION: Seconds = Seconds::new(120);
/// Each takes up to three sockets.
const MAX_TRIALS: usize = 128;

pub struct Ejector {
    /// For Services that do not say.
    by_default: bool,
    /// The addresses that the node may dial, unless that is any. An annotation alone must not make it
    /// dial a host that the Service's clients may not reach.
    pod_ranges: Option<Vec<IpNet>>,
    ledger: Ledger,
    alarms: Alarms,
    ejected: HashMap<ObjectName, HashMap<EndpointKey, Ejection>>,
    /// The last ejections of the backends that have returned.
    on_probation: HashMap<EndpointKey, Ejection>,
    on_trial: HashSet<EndpointKey>,
    trials: JoinSet<(Case, Finding)>,
    /// What has woken it.
    matter: Option<Matter>,
}

struct Case {
    name: ObjectName,
    key: EndpointKey,
    /// As the trial began.
    tally: Tally,
}

/// Something to attend to.
enum Matter {
    Alarms(BTreeSet<EndpointKey>),
    Tried(Case, Finding),
    TermEnded,
}

impl Feature for Ejector {
    fn wait(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            self.matter = Some(self.next().await?);
            Ok(())
        })
    }

    fn update(&mut self, _: Trigger, Context { shared, cluster, plan_policy, .. }: &mut Context) {
        let Some(matter) = self.matter.take() else { return };
        let outcome = self.attend(matter, cluster, plan_policy);
        if let Some(ruling) = shared.problems.report(Work::Ejection, outcome).flatten() {
            ruling.announce(shared, cluster);
        }
    }

    /// Leaves the ejected out of a new plan. Those that may no longer be left out are released.
    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, context: &mut Context) {
        let Some(ejected) = self.ejected.get(name) else { return };
        let mut released: HashSet<_> = ejected.keys().copied().collect();
        let plan = plan.filter(|_| self.applies_to(name, context.cluster));
        for port in plan.into_iter().flat_map(|plan| &mut plan.ports) {
            let service = service_id(name, port);
            for backend in self.leave_out(name, service, &mut Limit::of(port)) {
                released.remove(&EndpointKey { service, backend: backend.into() });
            }
        }
        released.iter().for_each(|key| self.release(name, key));
    }
}

impl Ejector {
    /// An earlier agent's ejections run their terms.
    pub fn adopt(config: &Config, pins: &Pins) -> Result<Self> {
        let ledger = Ledger::open(pins)?;
        let by_default = config.eject_failing_backends;
        let pod_ranges =
            (!by_default && config.manifests.is_none()).then(|| config.pod_ranges.clone());
        let mut ejected = HashMap::<_, HashMap<_, _>>::new();
        for (name, key, ejection) in ledger.ejections(|cause| cause != Cause::Check)? {
            ejected.entry(name).or_default().insert(key, ejection);
        }
        let (on_probation, on_trial, trials) = Default::default();
        let alarms = ledger.alarms()?;
        Ok(Self {
            by_default,
            pod_ranges,
            ledger,
            alarms,
            ejected,
            on_probation,
            on_trial,
            trials,
            matter: None,
        })
    }

    /// Nothing is lost if the future is dropped.
    async fn next(&mut self) -> Result<Matter> {
        let first_end = self.waiting().map(|(.., ejection)| ejection.until).min();
        let wait = first_end.filter(|_| self.trials.len() < MAX_TRIALS);
        let wait = wait.map(|end| end.seconds.saturating_sub(self.ledger.now().seconds));
        tokio::select! {
            keys = self.alarms.next() => Ok(Matter::Alarms(keys?)),
            Some(tried) = self.trials.join_next() => Ok(tried.map(|(case, it)| Matter::Tried(case, it))?),
            () = sleep(Duration::from_secs(wait.unwrap_or(0).into())), if wait.is_some() => Ok(Matter::TermEnded),
        }
    }

    /// Marks the Service of a ruling in the cluster, to be planned again.
    fn attend(
        &mut self,
        matter: Matter,
        cluster: &mut Cluster,
        policy: &Policy,
    ) -> Result<Option<Ruling>> {
        match matter {
            Matter::Alarms(keys) => {
                for key in keys {
                    if let Some(name) = self.ledger.name_of(key.service)?
                        && self.ejection(&name, &key).is_none()
                    {
                        self.open(name, key, cluster, policy)?;
                    }
                }
                Ok(None)
            }
            Matter::TermEnded => {
                let now = self.ledger.now();
                let due = self.waiting().filter(|(.., ejection)| ejection.until <= now);
                for (name, key) in Vec::from_iter(due.map(|(name, key, _)| (name.clone(), *key))) {
                    self.open(name, key, cluster, policy)?;
                }
                Ok(None)
            }
            Matter::Tried(case, finding) => {
                self.on_trial.remove(&case.key);
                let ruling = match self.ejection(&case.name, &case.key) {
                    Some(ejection) => self.review(case, finding, ejection)?,
                    None => self.judge(case, finding, cluster, policy)?,
                };
                Ok(ruling.inspect(|ruling| cluster.touch(&ruling.service)))
            }
        }
    }

    /// The longest ejected go first. Returns those that the limit allows.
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

    /// The ejected that are not on trial.
    fn waiting(&self) -> impl Iterator<Item = (&ObjectName, &EndpointKey, &Ejection)> {
        let all = self.ejected.iter();
        let all = all.flat_map(|(name, keys)| keys.iter().map(move |(key, it)| (name, key, it)));
        all.filter(|(_, key, _)| !self.on_trial.contains(key))
    }

    /// The backend's port without it and the other ejected, if it may be left out.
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

    fn open(
        &mut self,
        name: ObjectName,
        key: EndpointKey,
        cluster: &mut Cluster,
        policy: &Policy,
    ) -> Result<()> {
        if self.trials.len() >= MAX_TRIALS || self.on_trial.contains(&key) {
            return Ok(());
        }
        let Some(port) = self.without(&name, &key, cluster, policy) else {
            if self.ejection(&name, &key).is_some() {
                self.release(&name, &key);
                cluster.touch(&name);
            }
            return Ok(());
        };
        let suspect = key.backend.into();
        let own_ranges = cluster.node().map_or(&[][..], |node| &node.pod_cidrs);
        let may_dial = |backend: SocketAddr| {
            let is_pod = |all: &Vec<IpNet>| {
                all.iter().chain(own_ranges).any(|it| it.contains(&backend.ip()))
            };
            self.pod_ranges.as_ref().is_none_or(is_pod)
        };
        let mut trial = Trial { suspect, is_local: false, remote_siblings: Vec::new() };
        for endpoint in &port.endpoints {
            let sibling = EndpointKey { backend: endpoint.address.into(), ..key };
            if endpoint.address == suspect {
                trial.is_local = endpoint.state.local;
            } else if endpoint.state.ready
                && !endpoint.state.local
                && may_dial(endpoint.address)
                && self.ejection(&name, &sibling).is_none()
            {
                trial.remote_siblings.push(endpoint.address);
            }
        }
        let case = Case { name, key, tally: self.ledger.tally(&key)? };
        let (is_dialled, hearsay) = (may_dial(suspect), Finding::by_clients(&case.tally));
        self.on_trial.insert(key);
        self.trials
            .spawn(async move { (case, if is_dialled { trial.run().await } else { hearsay }) });
        Ok(())
    }

    fn judge(
        &mut self,
        case: Case,
        finding: Finding,
        cluster: &Cluster,
        policy: &Policy,
    ) -> Result<Option<Ruling>> {
        let Case { name, key, tally } = &case;
        debug!("backend {} of Service {name} is found {finding:?}", SocketAddr::from(key.backend));
        let port = (finding != Finding::Alive).then(|| self.without(name, key, cluster, policy));
        let Some(port) = port.flatten() else { return Ok(None) };
        let siblings = port.endpoints.iter().filter_map(|endpoint| {
            self.ledger.tally(&EndpointKey { backend: endpoint.address.into(), ..*key }).ok()
        });
        let Some(cause) = finding.verdict([tally, &self.ledger.tally(key)?], siblings) else {
            return Ok(None);
        };
        let now = self.ledger.now();
        self.on_probation.retain(|_, last| now.since(last.until) <= PROBATION);
        let terms = self.on_probation.remove(key).map_or(0, |last| last.terms + 1);
        self.sentence(&case, Ejection { since: now, terms, cause, ..Ejection::default() });
        Ok(Some(case.ruling(Some(cause), terms == 0)))
    }

    /// Where the node cannot tell, clients have to try the backend again.
    fn review(&mut self, case: Case, finding: Finding, last: Ejection) -> Result<Option<Ruling>> {
        if let Finding::Dead(cause) = finding {
            self.sentence(&case, Ejection { terms: last.terms + 1, cause, ..last });
            return Ok(None);
        }
        self.release(&case.name, &case.key);
        self.on_probation.insert(case.key, last);
        if finding == Finding::Alive {
            self.ledger.forgive(&case.key)?;
        }
        Ok(Some(case.ruling(None, finding == Finding::Alive)))
    }

    fn sentence(&mut self, case: &Case, mut ejection: Ejection) {
        let term = TERMS[(ejection.terms as usize).min(TERMS.len() - 1)];
        ejection.until = Seconds::new(self.ledger.now().seconds + term);
        self.ledger.record(&case.key, &ejection);
        self.ejected.entry(case.name.clone()).or_default().insert(case.key, ejection);
    }

    fn release(&mut self, name: &ObjectName, key: &EndpointKey) {
        self.ledger.erase(key);
        if self
            .ejected
            .get_mut(name)
            .is_some_and(|keys| keys.remove(key).is_some() && keys.is_empty())
        {
            self.ejected.remove(name);
        }
    }
}

impl Case {
    fn ruling(self, cause: Option<Cause>, is_news: bool) -> Ruling {
        Ruling { service: self.name, backend: self.key.backend.into(), cause, is_news }
    }
}
