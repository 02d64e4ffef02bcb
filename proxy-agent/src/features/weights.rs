//! Keeps the backends' weights in a map, for the commands. The sets have them only as shares.

use anyhow::Result;

use super::{
    backend_table::{BackendTable, keyed},
    interface::{Context, Feature},
};
use crate::{
    bpf::map,
    dataplane::Dataplane,
    model::{ObjectName, Weight},
    plan::{PortPlan, ServicePlan},
};

pub struct Weights(BackendTable<Weight>);

impl Weights {
    pub fn open(dataplane: &mut Dataplane) -> Result<Self> {
        BackendTable::open(&map::WEIGHTS, dataplane).map(Self)
    }
}

impl Feature for Weights {
    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, _: &mut Context) {
        let has_any = |it: &&PortPlan| it.endpoints.iter().any(|it| it.weight != Weight::default());
        let ports = plan.iter().flat_map(|plan| &plan.ports).filter(has_any);
        let weights = ports.flat_map(|port| keyed(name, port)).map(|(key, it)| (key, it.weight));
        self.0.set(name, weights.filter(|(_, weight)| *weight != Weight::default()).collect());
    }

    fn repair(&mut self) -> Result<()> {
        self.0.repair()
    }
}
