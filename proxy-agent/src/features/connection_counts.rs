//! `--count-connections`: the programs count, and the agent forgets deleted Services.

use anyhow::Result;

use super::interface::Feature;
use crate::{
    bpf::{map, pins::Pins},
    config::Config,
};

pub struct ConnectionCounts {
    pins: Pins,
    is_on: bool,
    /// Avoids needless scans of the map, which take a millisecond even if it is empty.
    may_have_counts: bool,
}

impl ConnectionCounts {
    pub fn new(config: &Config, pins: &Pins) -> Self {
        Self {
            pins: pins.clone(),
            is_on: config.dataplane.count_connections,
            may_have_counts: true,
        }
    }
}

impl Feature for ConnectionCounts {
    fn repair(&mut self) -> Result<()> {
        if !self.may_have_counts {
            return Ok(());
        }
        let (services, connections) =
            (self.pins.map(&map::SERVICES)?, self.pins.map(&map::CONNECTIONS)?);
        let mut counted = Vec::new();
        connections.scan(|service, _| counted.push(service))?;
        for &service in &counted {
            if !self.is_on || services.get(&service)?.is_none() {
                connections.delete(&service)?;
            }
        }
        self.may_have_counts = self.is_on || !counted.is_empty();
        Ok(())
    }
}
