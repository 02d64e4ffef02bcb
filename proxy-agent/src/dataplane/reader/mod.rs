//! Reads the pinned maps, whether or not an agent is running.

mod events;
mod flows;
mod node;
mod services;

use std::path::Path;

use anyhow::Result;
use proxy_common::{
    event::{Counters, DropReason},
    node::{Occupancy, Status},
    service::ServiceLabel,
};

pub use self::flows::TrackedFlow;
use super::{map, pins::Pins};

pub struct Reader {
    pins: Pins,
}

/// Cheap to read, at any size.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub counters: Counters,
    /// As the agent last recorded it.
    pub status: Status,
    /// New connections for each Service port and family, under `--count-connections`.
    pub connections: Vec<(ServiceLabel, u64)>,
}

impl Reader {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let pins = Pins::at(pin_dir);
        pins.check_layout()?;
        Ok(Self { pins })
    }

    pub fn counters(&self) -> Result<Counters> {
        Ok(self.pins.map(&map::COUNTERS)?.total()?)
    }

    pub fn stats(&self) -> Result<Stats> {
        let (services, mut connections) = (self.pins.map(&map::SERVICES)?, Vec::new());
        self.pins.map(&map::CONNECTIONS)?.scan(|service, count| {
            if let Ok(Some(label)) = services.get(&service) {
                connections.push((label, count));
            }
        })?;
        let counters = self.counters()?;
        Ok(Stats { counters, status: self.pins.map(&map::STATUS)?.read()?, connections })
    }
}

impl Stats {
    pub fn drops(&self) -> [(DropReason, u64); DropReason::ALL.len()] {
        DropReason::ALL.map(|reason| (reason, self.counters.drops[reason as usize]))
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
