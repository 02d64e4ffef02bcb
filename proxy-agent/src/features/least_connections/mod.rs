//! Tells the programs which backends' connections to count, and keeps those counts true.

mod audit;

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use anyhow::{Context as _, Result};
use bytemuck::bytes_of;
use futures::future::BoxFuture;
use proxy_common::{features::least_connections::Load, flow::Connection, service::Algorithm};

use self::audit::Audit;
use super::{
    backend_table::{Rows, keyed},
    interface::{Context, Feature, Trigger},
    scan::Scan,
};
use crate::{
    bpf::{map, pins::Pins, table::Table},
    dataplane::Dataplane,
    model::{ObjectName, Weight},
    plan::ServicePlan,
    problems::Work,
};

/// More connections than this are served, but not counted.
const MAX_COUNTED: u32 = 1 << 18;
const AUDIT_PERIOD: Duration = Duration::from_secs(5);

pub struct LeastConnections {
    pins: Pins,
    loads: Table,
    counted: Table,
    services: HashMap<ObjectName, Rows<Weight>>,
    audits: Scan<Audit>,
    /// The connections that the last audit found open, but not counted.
    uncounted: HashSet<Connection>,
    /// Until all Services are known, the counts of an earlier agent stay as they are.
    knows_all: bool,
}

impl LeastConnections {
    pub fn adopt(dataplane: &mut Dataplane) -> Result<Self> {
        let (pins, programs) = (dataplane.pins().clone(), dataplane.programs());
        let (loads, counted) = (
            Table::open(&map::LOADS, 64, &pins, programs)?,
            Table::open(&map::COUNTED, 1, &pins, programs)?,
        );
        let (services, audits, uncounted) = Default::default();
        Ok(Self { pins, loads, counted, services, audits, uncounted, knows_all: false })
    }

    /// Gives backends their weights, and starts the counting.
    fn write(&mut self, weights: &Rows<Weight>, dataplane: &mut Dataplane) -> Result<()> {
        for (key, &weight) in weights {
            let load = self.pins.map(&map::LOADS)?.get(key)?;
            if load.is_none_or(|load| load.weight != weight) {
                let load = Load { weight, ..load.unwrap_or_default() };
                self.loads.put(bytes_of(key), bytes_of(&load), u32::MAX)?;
            }
        }
        if !weights.is_empty() && !dataplane.settings.value.switches.counts_load {
            self.counted.reserve(MAX_COUNTED)?;
            dataplane.settings.update(|it| it.switches.counts_load = true)?;
        }
        Ok(())
    }

    fn all_weights(&self) -> Rows<Weight> {
        self.services.values().flatten().map(|(key, weight)| (*key, *weight)).collect()
    }

    fn correct(&mut self, audit: Audit, dataplane: &mut Dataplane) -> Result<()> {
        let weights = self.all_weights();
        self.write(&weights, dataplane).context("cannot write the backends' weights")?;
        let is_done = weights.is_empty() && audit.is_empty();
        self.uncounted = audit.correct(&self.pins, &weights, &self.uncounted)?;
        if is_done {
            dataplane.settings.update(|it| it.switches.counts_load = false)?;
        }
        Ok(())
    }
}

impl Feature for LeastConnections {
    fn wait(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.audits.wait())
    }

    fn update(&mut self, trigger: Trigger, Context { shared, dataplane, .. }: &mut Context) {
        if trigger == Trigger::Woken {
            let pins = self.pins.clone();
            let Some(audit) = self.audits.advance(|| move || Audit::take(&pins)) else { return };
            let corrected = audit.and_then(|audit| self.correct(audit, dataplane));
            shared.problems.report(Work::LeastConnections, corrected);
        }
        let is_on = dataplane.settings.value.switches.counts_load || !self.services.is_empty();
        if is_on && self.knows_all {
            self.audits.request(AUDIT_PERIOD);
        }
    }

    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, context: &mut Context) {
        let (ports, mut weights) = (plan.iter().flat_map(|it| &it.ports), Rows::new());
        for port in ports.filter(|port| port.algorithm == Algorithm::LeastConnections) {
            weights.extend(keyed(name, port).map(|(key, endpoint)| (key, endpoint.weight)));
        }
        let old = self.services.remove(name).unwrap_or_default();
        let changed = weights.iter().filter(|(key, weight)| old.get(key) != Some(weight));
        // The next audit tries again, and reports a failure.
        let _ = self.write(&changed.map(|(key, it)| (*key, *it)).collect(), context.dataplane);
        if !weights.is_empty() {
            self.services.insert(name.clone(), weights);
        }
    }

    fn repair(&mut self) -> Result<()> {
        self.knows_all = true;
        Ok(self.loads.repair().and(self.counted.repair())?)
    }
}
