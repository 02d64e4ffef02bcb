//! Raises a new backend's weight in steps, from a tenth to the whole.

use std::{collections::HashMap, future, time::Duration};

use anyhow::Result;
use futures::future::BoxFuture;
use proxy_common::base::net::Seconds;
use tokio::time::sleep;

use super::{
    backend_table::{BackendTable, Rows, keyed},
    interface::{Context, Feature, Trigger},
};
use crate::{
    bpf::{clock::kernel_time, map},
    dataplane::Dataplane,
    model::ObjectName,
    plan::ServicePlan,
};

const STEPS: u32 = 10;
/// The start of a backend that has its full weight.
const LONG_AGO: Seconds = Seconds::new(0);

pub struct SlowStart {
    /// When each backend of the Services that ask for it began to take connections.
    starts: BackendTable<Seconds>,
    /// What an earlier agent left in that map, until all Services have been planned.
    inherited: Rows<Seconds>,
    /// When each Service's next step is due.
    due: HashMap<ObjectName, Seconds>,
}

impl SlowStart {
    pub fn adopt(dataplane: &mut Dataplane) -> Result<Self> {
        let (starts, mut inherited) = (BackendTable::open(&map::STARTS, dataplane)?, Rows::new());
        dataplane.pins().map(&map::STARTS)?.scan(|key, start| _ = inherited.insert(key, start))?;
        Ok(Self { starts, inherited, due: HashMap::new() })
    }
}

impl Feature for SlowStart {
    fn wait(&mut self) -> BoxFuture<'_, Result<()>> {
        let Some(&due) = self.due.values().min() else { return Box::pin(future::pending()) };
        Box::pin(async move {
            let seconds = due.seconds.saturating_sub(kernel_time()?.seconds);
            sleep(Duration::from_secs(seconds.into())).await;
            Ok(())
        })
    }

    fn update(&mut self, _: Trigger, context: &mut Context) {
        let due = self.due.extract_if(|_, due| kernel_time().is_ok_and(|now| *due <= now));
        due.for_each(|(name, _)| context.cluster.touch(&name));
    }

    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, context: &mut Context) {
        self.due.remove(name);
        let time = context.cluster.service(name).and_then(|service| service.slow_start);
        let Some((time, plan)) = time.zip(plan) else { return self.starts.set(name, Rows::new()) };
        let known = self.starts.rows(name).unwrap_or(&self.inherited);
        let (now, mut starts, mut next_steps) =
            (kernel_time().unwrap_or_default(), Rows::new(), Vec::new());
        for port in &mut plan.ports {
            let keys = Vec::from_iter(keyed(name, port).map(|(key, _)| key));
            // Without an older backend, there is nobody to take the rest of the share.
            let first_seen =
                if keys.iter().any(|it| known.contains_key(it)) { now } else { LONG_AGO };
            for (key, endpoint) in keys.into_iter().zip(&mut port.endpoints) {
                if endpoint.state.in_cluster_set || endpoint.state.in_local_set {
                    let start = known.get(&key).copied().unwrap_or(first_seen);
                    let step = step(start, time, now);
                    if let Some((step, next)) = step {
                        endpoint.weight.tenths = endpoint.weight.tenths * step / STEPS;
                        next_steps.push(next);
                    }
                    starts.insert(key, if step.is_some() { start } else { LONG_AGO });
                }
            }
        }
        self.due.extend(next_steps.into_iter().min().map(|due| (name.clone(), due)));
        self.starts.set(name, starts);
    }

    fn repair(&mut self) -> Result<()> {
        self.inherited.clear();
        self.starts.repair()
    }
}

/// How many of the [`STEPS`] a backend has now, and when it gets the next. `None` once it has all.
fn step(start: Seconds, time: Seconds, now: Seconds) -> Option<(u32, Seconds)> {
    let age = Some(now.since(start)).filter(|age| start != LONG_AGO && *age < time)?;
    let taken = age.seconds * (STEPS - 1) / time.seconds + 1;
    Some((taken, Seconds::new(start.seconds + (taken * time.seconds).div_ceil(STEPS - 1))))
}

#[cfg(test)]
#[test]
fn the_steps_rise_from_one_and_end_on_time() {
    for (time, expected) in [(1, &[1][..]), (4, &[1, 3, 5, 7]), (60, &[1, 2, 3, 4, 5, 6, 7, 8, 9])]
    {
        let (start, time) = (Seconds::new(100), Seconds::new(time));
        let (mut now, mut steps) = (start, Vec::new());
        while let Some((taken, next)) = step(start, time, now) {
            steps.push(taken);
            now = next;
        }
        assert_eq!((&steps[..], now.since(start)), (expected, time));
    }
    assert_eq!(step(LONG_AGO, Seconds::new(60), Seconds::new(5)), None);
}
