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

use crate::{
    firewall::findings::{self, Serving},
    host::Inventory,
    model::ObjectName,
    plan::ServicePlan,
    util::pacing::paced,
};

pub struct Audit {
    health_check_ports: BTreeMap<ObjectName, Port>,
    direct: BTreeSet<ObjectName>,
    fast_path: bool,
    /// The engine at the last look, or `None` if anything else has changed since.
    audited: Option<Engine>,
    requests: mpsc::Sender<Serving>,
}

impl Audit {
    /// A large rule set takes a while to read, so the work has a thread of its own.
    pub fn start(node_ips: Vec<IpAddr>, fast_path: bool) -> io::Result<Self> {
        let (requests, queue) = mpsc::channel();
        thread::Builder::new().name("audit".into()).spawn(move || audit(&node_ips, &queue))?;
        let (health_check_ports, direct) = Default::default();
        Ok(Self { health_check_ports, direct, fast_path, audited: None, requests })
    }

    pub fn note(&mut self, name: &ObjectName, plan: Option<&ServicePlan>) {
        let port = plan.and_then(|plan| Some(plan.health_check.as_ref()?.port));
        let before = match port {
            Some(port) => self.health_check_ports.insert(name.clone(), port),
            None => self.health_check_ports.remove(name),
        };
        let is_direct = plan.iter().flat_map(|plan| &plan.ports).any(|it| !it.homes.is_empty());
        let is_news = is_direct && self.direct.insert(name.clone());
        if !is_direct {
            self.direct.remove(name);
        }
        if is_news || (port.is_some() && port != before) {
            self.audited = None;
        }
    }

    /// For when the rules may have changed.
    pub fn expire(&mut self) {
        self.audited = None;
    }

    pub fn look_if_changed(&mut self, engine: Engine) {
        if self.audited.replace(engine) != Some(engine) {
            // The thread ends only with this value.
            let _ = self.requests.send(Serving {
                engine,
                fast_path: self.fast_path,
                health_check_ports: Some(self.health_check_ports.values().copied().collect()),
                direct: self.direct.first().map(ToString::to_string),
            });
        }
    }
}

fn audit(node_ips: &[IpAddr], requests: &mpsc::Receiver<Serving>) {
    /// So that rules which keep changing cost at most a hundredth of a processor.
    const PAUSE_FACTOR: u32 = 100;
    let mut known = Vec::new();
    while let Ok(first) = requests.recv() {
        let serving = requests.try_iter().last().unwrap_or(first);
        paced(PAUSE_FACTOR, || {
            let inventory = Inventory::read().unwrap_or_default();
            let unforwarded = match node_ips {
                [] => findings::unforwarded(inventory.source_addresses()),
                known => findings::unforwarded(known.iter().copied()),
            };
            let findings = (unforwarded.into_iter())
                .chain(findings::unserved_devices(&inventory))
                .chain(findings::firewall(&serving, &inventory));
            let before = BTreeSet::from_iter(std::mem::replace(&mut known, findings.collect()));
            known.iter().filter(|it| !before.contains(it)).for_each(|finding| warn!("{finding}"));
        });
    }
}
