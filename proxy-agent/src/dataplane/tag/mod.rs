//! Keeps the elements of our nftables table equal to the Service maps.
//!
//! The elements are derived from the maps and not from the cluster, so they can be repaired while
//! the API server is away. A backend's element exists before a frontend leads to it, and for a
//! moment after, since a packet that was tagged for it may be on its way.

mod elements;
mod stale;
pub mod table;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io, mem,
    time::Duration,
};

use anyhow::{Context, Result};
use elements::Elements;
pub use elements::{NodeFacts, Served};
use ipnet::IpNet;
use proxy_common::{
    base::net::{Peer, Port, Protocol},
    features::tag::NumberKey,
    service::{FrontendKind, ServiceId},
};
use stale::{Cleaner, StaleKinds};
pub use stale::{PATIENCE, deleted_entries};
use tokio::time::{Instant, sleep_until};

use super::tag::table::{Changes, Fact, Key, Masquerading};
use crate::bpf::{
    map,
    mirror::{mirror_change, mirror_table},
    pins::Pins,
    programs::Programs,
    table::Table,
};

/// How long a backend's element outlasts the backend.
const GRACE: Duration = Duration::from_millis(20);

/// All that the table depends on, beside the Service maps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setup {
    pub masquerading: Masquerading,
    /// `None` while the table only keeps conntrack's earlier flows translated.
    pub node: Option<NodeFacts>,
}

pub struct Translations {
    /// `None` until the table is wanted, and again once it is not.
    table: Option<(table::Table, Setup)>,
    /// Whether the table must be written anew.
    is_stale: bool,
    numbers: Table,
    unsent: Changes,
    /// The elements of removed backends, each with the time at which to delete it.
    pending_deletes: BTreeMap<Key, Instant>,
    node_port_addresses: BTreeSet<IpNet>,
    /// How many frontends have a backend on each TCP port.
    ports: HashMap<Port, u32>,
    /// The backend to which affinity binds the node's flows that have no tag.
    held: HashMap<ServiceId, Peer>,
    pub cleaner: Cleaner,
}

impl Translations {
    pub fn open(pins: &Pins, programs: &Programs) -> Result<Self> {
        Ok(Self {
            table: None,
            is_stale: false,
            numbers: Table::open(&map::NUMBERS, 64, pins, programs)?,
            unsent: Changes::default(),
            pending_deletes: BTreeMap::new(),
            node_port_addresses: BTreeSet::new(),
            ports: HashMap::new(),
            held: HashMap::new(),
            cleaner: Cleaner::start(pins.clone())?,
        })
    }

    /// Whether [`Self::switch`] must be called for each change of a frontend.
    pub fn is_in_use(&self) -> bool {
        self.table.is_some()
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Marks the table stale, because the maps were wrong and the elements may be too.
    pub fn mark_stale(&mut self) {
        self.is_stale = self.is_in_use();
    }

    pub fn has_setup(&self, setup: &Setup) -> bool {
        self.table.as_ref().is_some_and(|(_, written)| written == setup)
    }

    /// Whether the table is in the kernel, and nobody else has changed it.
    pub fn is_intact(&mut self) -> io::Result<bool> {
        self.table.as_mut().map_or(Ok(false), |(table, _)| table.is_intact())
    }

    pub fn close(&mut self) {
        (self.table, self.is_stale) = (None, false);
    }

    /// Replaces the table in one step. `bound` tells a backend that affinity has given the node.
    pub fn write(
        &mut self,
        setup: Setup,
        frontends: impl Iterator<Item = io::Result<Served>>,
        bound: impl Fn(&Served) -> Option<Peer>,
    ) -> Result<()> {
        let (mut changes, mut numbers) = (Changes::default(), BTreeMap::new());
        (self.is_stale, self.unsent) = (true, Changes::default());
        self.pending_deletes.clear();
        self.ports.clear();
        self.cleaner.forget_frontends();
        for served in frontends {
            let served = served.context("cannot read the Service maps")?;
            self.cleaner.note_frontend(&served.key, [None, Some(served.frontend.service)]);
            if let Some(node) = &setup.node {
                if served.is_sticky() && !self.held.contains_key(&served.frontend.service) {
                    let earlier = table::backend_of(&Key::Plain(served.key, Fact::Fallback));
                    self.held.extend(
                        earlier.or_else(|| bound(&served)).map(|it| (served.frontend.service, it)),
                    );
                }
                let Elements { all, renumbered } =
                    served.elements(node, hold(&mut self.held, &served, node));
                all.iter().for_each(|(key, backend)| changes.add(key, *backend));
                served
                    .tcp_ports()
                    .into_iter()
                    .for_each(|it| *self.ports.entry(it).or_default() += 1);
                numbers.extend(
                    renumbered
                        .into_iter()
                        .map(|(backend, it)| (NumberKey { frontend: served.key, backend }, it)),
                );
            }
        }
        self.node_port_addresses
            .iter()
            .for_each(|&it| changes.add(&Key::NodePortAddresses(it), None));
        self.ports.keys().for_each(|&it| changes.add(&Key::BackendPort(it), None));
        let table = self.table.take().map_or_else(table::Table::open, |(table, _)| Ok(table));
        let (table, setup) = self.table.insert((table.context(CANNOT_WRITE)?, setup));
        table.write(setup.masquerading, changes).context(CANNOT_WRITE)?;
        mirror_table(&mut self.numbers, &numbers).context("cannot write the backends' numbers")?;
        self.is_stale = false;
        Ok(())
    }

    pub fn set_node_port_addresses(&mut self, ranges: Vec<IpNet>) {
        let new = BTreeSet::from_iter(IpNet::aggregate(&ranges));
        let old = mem::replace(&mut self.node_port_addresses, new.clone());
        old.difference(&new).for_each(|&it| self.unsent.delete(&Key::NodePortAddresses(it)));
        new.difference(&old).for_each(|&it| self.unsent.add(&Key::NodePortAddresses(it), None));
        self.send();
    }

    /// Call it before the programs see a frontend's new value. The elements of a new frontend wait
    /// for [`Self::send`], and its packets stay untranslated until then.
    pub fn switch(&mut self, old: Option<&Served>, new: Option<&Served>) -> io::Result<()> {
        let (Some(Served { key: frontend, .. }), Some((_, setup))) = (new.or(old), &self.table)
        else {
            return Ok(());
        };
        self.cleaner.note_frontend(frontend, [old, new].map(|it| Some(it?.frontend.service)));
        let Some(node) = setup.node.clone() else { return Ok(()) };
        if old.is_some() {
            // One transaction cannot add an element and then delete it.
            self.send();
        }
        let before = old.map(|it| it.elements(&node, None)).unwrap_or_default();
        let after =
            new.map(|it| it.elements(&node, hold(&mut self.held, it, &node))).unwrap_or_default();
        if let Some(old) =
            old.filter(|it| new.is_none() && it.frontend.kind == FrontendKind::ClusterIp)
        {
            self.held.remove(&old.frontend.service);
        }
        for key in before.all.keys().filter(|key| !after.all.contains_key(key)) {
            match key {
                Key::Backend(..) => _ = self.pending_deletes.insert(*key, Instant::now() + GRACE),
                _ => self.unsent.delete(key),
            }
        }
        let was_held = old.is_some_and(Served::is_sticky);
        for (key, backend) in &after.all {
            let earlier = before.all.get(key);
            if earlier != Some(backend)
                || (was_held && matches!(key, Key::Plain(_, Fact::Fallback)))
            {
                if self.pending_deletes.remove(key).is_some() || earlier.is_some() {
                    self.unsent.delete(key);
                }
                self.unsent.add(key, *backend);
            }
        }
        self.count_ports([old, new].map(|it| it.map(Served::tcp_ports).unwrap_or_default()));
        if old.is_some() || self.unsent.count >= 4096 {
            self.send();
        }
        let key = |backend| NumberKey { frontend: *frontend, backend };
        let [old, new] = [before, after].map(|it| {
            BTreeMap::from_iter(it.renumbered.into_iter().map(|(to, number)| (key(to), number)))
        });
        mirror_change(&mut self.numbers, &old, &new)
    }

    fn count_ports(&mut self, [old, new]: [BTreeSet<Port>; 2]) {
        for &port in new.difference(&old) {
            if *self.ports.entry(port).and_modify(|count| *count += 1).or_insert(1) == 1 {
                self.unsent.add(&Key::BackendPort(port), None);
            }
        }
        for &port in old.difference(&new) {
            if *self.ports.entry(port).and_modify(|count| *count -= 1).or_default() == 0 {
                self.ports.remove(&port);
                self.unsent.delete(&Key::BackendPort(port));
            }
        }
    }

    /// Sends the queued changes. A failure leaves the table stale, which [`Self::write`] repairs.
    pub fn send(&mut self) {
        let changes = mem::take(&mut self.unsent);
        if let Some((table, _)) =
            self.table.as_mut().filter(|_| changes.count != 0 && !self.is_stale)
            && let Err(error) = table.change(changes)
        {
            tracing::debug!("the nftables table must be written anew: {error}");
            self.is_stale = true;
        }
    }

    /// Resolves when [`Self::maintain`] has work. Nothing is lost if the future is dropped.
    pub async fn due(&self) {
        let next = self.pending_deletes.values().min().copied();
        tokio::select! {
            () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
            () = self.cleaner.has_deleted() => {}
        }
    }

    /// Sends the queued changes, deletes the elements that are due, and starts the cleaner. Returns
    /// the kinds of conntrack entries that it looks for. `has_helpers` says whether the programs
    /// can delete entries too.
    pub fn maintain(&mut self, has_helpers: bool) -> StaleKinds {
        let (now, mut udp) = (Instant::now(), false);
        for (key, _) in self.pending_deletes.extract_if(.., |_, due| *due <= now) {
            self.unsent.delete(&key);
            udp |= matches!(key, Key::Backend(frontend, _) if frontend.protocol == Protocol::Udp);
        }
        self.send();
        // A socket of the node keeps its tag, and may have made a new entry for a removed UDP backend.
        self.cleaner.note_stale(StaleKinds { udp, ..StaleKinds::default() });
        self.cleaner.look(has_helpers)
    }
}

pub(super) const CANNOT_WRITE: &str = "cannot write the agent's nftables table";

/// The node's backend under affinity, which changes only once it has left the Service.
fn hold(held: &mut HashMap<ServiceId, Peer>, served: &Served, node: &NodeFacts) -> Option<Peer> {
    let service = Some(served.frontend.service).filter(|_| served.is_sticky())?;
    if held.get(&service).is_none_or(|backend| !served.has(backend)) {
        held.insert(service, *served.node_slots(node).first()?);
    }
    held.get(&service).copied()
}
