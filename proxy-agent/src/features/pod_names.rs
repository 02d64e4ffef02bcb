//! Keeps the names of the backends' pods in a map, for the commands and the flow log.

use std::{
    collections::{BTreeMap, HashMap},
    io, mem,
    sync::Arc,
};

use anyhow::{Context as _, Result};
use proxy_common::{features::pod_names::PodKey, service::Label};

use super::interface::{Context, Feature, Trigger};
use crate::{
    bpf::{
        map,
        mirror::{mirror_change, mirror_table},
        pins::Pins,
        programs::Programs,
        table::Table,
    },
    model::{EndpointSlice, ObjectName, PodName},
    plan::ServicePlan,
    reader::pod_key,
};

type Slices = Box<[Arc<EndpointSlice>]>;

pub struct PodNames {
    table: Table,
    /// The slices that the map reflects, for each Service that has a pod.
    written: HashMap<ObjectName, Slices>,
    /// Names are written after the Services, which must not wait for them.
    changed: Vec<(ObjectName, Slices)>,
    /// Whether the map may differ from `written`, as it does after a restart.
    is_stale: bool,
}

impl PodNames {
    pub fn open(pins: &Pins, programs: &Programs) -> Result<Self> {
        let table = Table::open(&map::PODS, 1024, pins, programs)?;
        Ok(Self { table, written: HashMap::new(), changed: Vec::new(), is_stale: true })
    }

    fn write(&mut self, service: ObjectName, slices: Slices) -> io::Result<()> {
        let old = entries(&service, &self.written.remove(&service).unwrap_or_default());
        let new = entries(&service, &slices);
        if !new.is_empty() {
            self.written.insert(service, slices);
        }
        mirror_change(&mut self.table, &old, &new)
    }
}

impl Feature for PodNames {
    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, context: &mut Context) {
        let slices = context.cluster.slices(name).iter();
        let slices: Slices =
            slices.filter(|it| plan.is_some() && !it.pods.is_empty()).cloned().collect();
        if !slices.is_empty() || self.written.contains_key(name) {
            self.changed.push((name.clone(), slices));
        }
    }

    fn update(&mut self, _: Trigger, _: &mut Context) {
        for (service, slices) in mem::take(&mut self.changed) {
            self.is_stale |= self.write(service, slices).is_err();
        }
    }

    fn repair(&mut self) -> Result<()> {
        if self.is_stale {
            for (service, slices) in mem::take(&mut self.changed) {
                self.written.insert(service, slices);
            }
            let all = self.written.iter().flat_map(|(service, slices)| entries(service, slices));
            mirror_table(&mut self.table, &all.collect())
                .context("cannot write the pods' names")?;
            self.is_stale = false;
        }
        Ok(())
    }
}

fn entries(service: &ObjectName, slices: &[Arc<EndpointSlice>]) -> BTreeMap<PodKey, Label> {
    let mut pods = Vec::from_iter(slices.iter().flat_map(|slice| &slice.pods));
    // Of two pods with one address, the one that is not terminating comes last, and stays.
    pods.sort_unstable_by(|a, b| b.cmp(a));
    let entry = |PodName { ip, name, .. }: &PodName| {
        (pod_key(&service.namespace, &service.name, *ip), label(name))
    };
    pods.into_iter().map(entry).collect()
}

/// A pod's name may have 253 bytes. One that does not fit shows that it is cut short.
fn label(name: &str) -> Label {
    const ROOM: usize = size_of::<Label>();
    match name.len() {
        ..=ROOM => Label::new(name),
        _ => Label::new(&format!("{}...", &name[..name.floor_char_boundary(ROOM - 3)])),
    }
}
