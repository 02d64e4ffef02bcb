//! What a test learns from a source's events.

use std::collections::BTreeMap;

use super::{Event, Origin};
use crate::cluster::Cluster;

#[derive(Default)]
pub struct Follower {
    pub cluster: Cluster,
    pub failures: BTreeMap<Origin, String>,
}

impl Follower {
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Failing(origin, cause) => drop(self.failures.insert(origin, cause)),
            Event::Recovered(origin) => drop(self.failures.remove(&origin)),
            event => self.cluster.apply(event),
        }
    }
}
