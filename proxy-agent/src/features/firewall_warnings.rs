//! Warns of what gets in the way of Services, at the start and whenever that may have changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    sync::mpsc,
    thread,
};

use proxy_common::{base::net::Port, node::nat::Engine};
use tracing::warn;

use super::interface::{Context, Feature, Trigger};
use crate::{
    firewall::findings::{self, Code, Serving},
    host::Inventory,
    model::ObjectName,
    plan::ServicePlan,
    problems::{Problems, Work},
    util::pacing::paced,
};

pub struct FirewallWarnings {
    health_check_ports: BTreeMap<ObjectName, Port>,
    direct: BTreeSet<ObjectName>,
    /// The engine at the last audit, or `None` if anything else has changed since.
    audited: Option<Engine>,
    requests: mpsc::Sender<Request>,
}

/// What to audit for, and the Node's addresses.
type Request = (Serving, Vec<IpAddr>);

impl FirewallWarnings {
    /// A large rule set takes a while to read, so the work has a thread of its own.
    pub fn start(problems: Problems) -> io::Result<Self> {
        let (requests, queue) = mpsc::channel();
        thread::Builder::new().name("audit".into()).spawn(move || audit(&queue, &problems))?;
        let (health_check_ports, direct) = Default::default();
        Ok(Self { health_check_ports, direct, audited: None, requests })
    }
}

impl Feature for FirewallWarnings {
    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, _: &mut Context) {
        let plan = plan.as_deref();
        let port = plan.and_then(|plan| Some(plan.health_check.as_ref()?.port));
        let before = match port {
            Some(port) => self.health_check_ports.insert(name.clone(), port),
            None => self.health_check_ports.remove(name),
        };
        let is_direct =
            plan.iter().flat_map(|plan| &plan.ports).any(|it| !it.backend_nodes.is_empty());
        let is_news = is_direct && self.direct.insert(name.clone());
        if !is_direct {
            self.direct.remove(name);
        }
        if is_news || (port.is_some() && port != before) {
            self.audited = None;
        }
    }

    fn update(
        &mut self,
        trigger: Trigger,
        Context { shared, dataplane, node_policy, .. }: &mut Context,
    ) {
        let engine = dataplane.engine();
        match trigger {
            Trigger::Rules => self.audited = None,
            Trigger::Synced(_) if self.audited.replace(engine) != Some(engine) => {
                let serving = Serving {
                    engine,
                    fast_path: shared.config.dataplane.fast_path,
                    health_check_ports: Some(self.health_check_ports.values().copied().collect()),
                    direct: self.direct.first().map(ToString::to_string),
                };
                // Sending cannot fail, since the thread runs until this value is dropped.
                let _ = self.requests.send((serving, node_policy.node_ips.clone()));
            }
            _ => {}
        }
    }
}

fn audit(requests: &mpsc::Receiver<Request>, problems: &Problems) {
    /// The pause after an audit keeps rules that change often to a hundredth of a processor.
    const PAUSE_FACTOR: u32 = 100;
    let mut known = Vec::new();
    while let Ok(first) = requests.recv() {
        let (serving, node_ips) = requests.try_iter().last().unwrap_or(first);
        paced(PAUSE_FACTOR, || {
            let inventory = Inventory::read().unwrap_or_default();
            let unforwarded = match &node_ips[..] {
                [] => findings::unforwarded(inventory.source_addresses()),
                known => findings::unforwarded(known.iter().copied()),
            };
            let findings = (unforwarded.into_iter())
                .chain(findings::unserved_devices(&inventory))
                .chain(findings::firewall(&serving, &inventory));
            let before = BTreeSet::from_iter(std::mem::replace(&mut known, findings.collect()));
            known.iter().filter(|it| !before.contains(it)).for_each(|finding| warn!("{finding}"));
            // Stale rules catch what the agent does not, such as the node's flows to a new Service.
            let leftovers = known.iter().find(|it| it.code == Code::KubeProxyRules);
            problems.set(Work::KubeProxyRules, leftovers.map(ToString::to_string));
        });
    }
}
