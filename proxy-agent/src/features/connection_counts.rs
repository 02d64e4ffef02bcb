//! `--count-connections`: the programs count, and the agent forgets deleted Services.

use anyhow::Result;

use super::interface::Feature;
use crate::{
    bpf::{map, pins::Pins, programs::Programs, table::Table},
    config::Config,
};

const MOST_COUNTED: u32 = 1 << 17;

pub struct ConnectionCounts {
    pins: Pins,
    table: Table,
    is_on: bool,
}

impl ConnectionCounts {
    pub fn open(config: &Config, pins: &Pins, programs: &Programs) -> Result<Self> {
        let mut table = Table::open(&map::CONNECTIONS, 1, pins, programs)?;
        let is_on = config.dataplane.count_connections;
        if is_on {
            table.reserve(MOST_COUNTED)?;
        }
        Ok(Self { pins: pins.clone(), table, is_on })
    }
}

impl Feature for ConnectionCounts {
    fn repair(&mut self) -> Result<()> {
        self.table.repair()?;
        let (services, connections) =
            (self.pins.map(&map::SERVICES)?, self.pins.map(&map::CONNECTIONS)?);
        let mut counted = Vec::new();
        connections.scan(|service, _| counted.push(service))?;
        for &service in &counted {
            if !self.is_on || services.get(&service)?.is_none() {
                connections.delete(&service)?;
            }
        }
        Ok(())
    }
}
