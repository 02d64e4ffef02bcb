//! Gives the map of `ClientIP` affinity its full size once a Service needs it. That takes 8.5 MiB.

use anyhow::Result;

use super::interface::{Context, Feature};
use crate::{
    bpf::{
        map,
        pins::Pins,
        programs::{Programs, lru_capacity},
        table::Table,
    },
    model::ObjectName,
    plan::ServicePlan,
};

const CLIENTS: u32 = 65_536;
/// For the time in which the map cannot grow.
const FIRST_CLIENTS: u32 = 256;

pub struct Affinity {
    table: Table,
    is_needed: bool,
}

impl Affinity {
    pub fn open(pins: &Pins, programs: &Programs) -> Result<Self> {
        let table = Table::open(&map::AFFINITY, lru_capacity(FIRST_CLIENTS)?, pins, programs)?;
        Ok(Self { table, is_needed: false })
    }
}

impl Feature for Affinity {
    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, _: &mut Context) {
        if !self.is_needed && plan.iter().flat_map(|it| &it.ports).any(|it| it.affinity.is_some()) {
            self.is_needed = true;
            if let Err(error) = self.repair() {
                tracing::warn!("no room for the affinity of {name} yet: {error:#}");
            }
        }
    }

    fn repair(&mut self) -> Result<()> {
        self.table.repair()?;
        // An earlier release's map is large enough, and its programs may still write to it.
        if self.is_needed && self.table.map().capacity() == lru_capacity(FIRST_CLIENTS)? {
            self.table.reserve(lru_capacity(CLIENTS)?)?;
        }
        Ok(())
    }
}
