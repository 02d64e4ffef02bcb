//! Reads the pinned maps, whether or not an agent is running.

mod backends;
mod connections;
mod events;
mod flows;
mod leases;
mod names;
mod node;
mod presence;
mod services;
mod shortcuts;
mod sockets;
mod tables;

use std::path::Path;

use anyhow::{Result, ensure};
use proxy_common::{
    LAYOUT_VERSION,
    base::drop::DropReason,
    event::Counters,
    features::offload::DeclineReason,
    node::shortcuts::Shortcut,
    node::{Occupancy, Status, nat::Engine},
    service::ServiceLabel,
};

pub use self::{
    backends::BackendHealth,
    connections::Shares,
    events::{Batch, Record},
    flows::TrackedFlow,
    leases::OffloadedFlow,
    names::{ServicePort, pod_key},
    presence::Presence,
    tables::PinnedTables,
};
use crate::{
    bpf::{anchor, map, pins::Pins},
    host::conntrack,
};

pub struct Reader {
    pins: Pins,
}

/// Figures that are cheap to read, at any size of the maps.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub counters: Counters,
    /// The status as the agent last recorded it, but for the flows, which the programs count.
    pub status: Status,
    /// The engine of new flows.
    pub engine: Engine,
    /// For each shortcut, what keeps it off.
    pub observers: Vec<(Shortcut, Option<String>)>,
    pub offloads: bool,
    /// How full conntrack's whole table is, while it may hold flows of ours.
    pub conntrack: Option<Occupancy>,
    /// New connections for each Service port and family, under `--count-connections`.
    pub connections: Vec<(ServiceLabel, u64)>,
}

impl Reader {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        Self::new(Pins::at(pin_dir))
    }

    /// Also finds the maps of an agent whose pins are private to its container. That makes a mount
    /// namespace, so the process must have one thread.
    pub fn find(pin_dir: &Path) -> Result<Self> {
        Self::new(anchor::find_pins(pin_dir)?)
    }

    /// For the agent itself, which may be in the middle of an upgrade.
    pub fn of(pins: &Pins) -> Self {
        Self { pins: pins.clone() }
    }

    fn new(pins: Pins) -> Result<Self> {
        let layout = pins.check_layout()?;
        ensure!(
            layout == LAYOUT_VERSION,
            "the maps in {} still have layout {layout}; use the proxy-agent that made them, or start \
             this one, which upgrades them",
            pins.root().display()
        );
        Ok(Self { pins })
    }

    pub fn counters(&self) -> Result<Counters> {
        let mut counters = self.pins.map(&map::COUNTERS)?.total()?;
        counters.events_lost += self.events_lost()?;
        if self.nat()?.engine == Engine::Conntrack {
            for (reason, drops) in conntrack::drops().into_iter().flatten() {
                counters.drops[reason as usize] += drops;
            }
        }
        Ok(counters)
    }

    pub fn stats(&self) -> Result<Stats> {
        let (services, mut connections) = (self.pins.map(&map::SERVICES)?, Vec::new());
        self.pins.map(&map::CONNECTIONS)?.scan(|service, count| {
            if let Ok(Some(label)) = services.get(&service) {
                connections.push((label, count));
            }
        })?;
        let mut status = self.pins.map(&map::STATUS)?.read()?;
        status.flows.used = self.pins.map(&map::FLOW_CENSUS)?.read()?.tuples as u32;
        let nat = self.nat()?;
        let conntrack = nat.consults_conntrack.then(conntrack::occupancy).flatten();
        let offloads = self.offload()?.is_on && self.allows(Shortcut::Offload)?;
        let observers = Shortcut::ALL.into_iter().map(|it| Ok((it, self.observer_of(it)?)));
        let (counters, observers) = (self.counters()?, observers.collect::<Result<_>>()?);
        Ok(Stats {
            counters,
            status,
            engine: nat.engine,
            observers,
            offloads,
            conntrack,
            connections,
        })
    }
}

impl Stats {
    pub fn drops(&self) -> [(DropReason, u64); DropReason::ALL.len()] {
        DropReason::ALL.map(|reason| (reason, self.counters.drops[reason as usize]))
    }

    pub fn leases_refused(&self) -> [(DeclineReason, u64); DeclineReason::ALL.len()] {
        DeclineReason::ALL.map(|decline_reason| {
            (decline_reason, self.counters.leases_refused[decline_reason as usize])
        })
    }

    /// How full each map is, by its name.
    pub fn occupancy(&self) -> [(&'static str, Occupancy); 5] {
        [
            (map::FRONTENDS.name, self.status.frontends),
            (map::BACKENDS.name, self.status.backends),
            (map::ENDPOINTS.name, self.status.endpoints),
            (map::SERVICES.name, self.status.services),
            (map::FLOWS.name, self.status.flows),
        ]
    }
}
