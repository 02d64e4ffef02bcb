//! Tells a Service's owner, once, of what it asks for and does not get.

use std::collections::{BTreeSet, HashMap};

use tracing::warn;

use crate::{
    cluster::Cluster,
    events::Events,
    model::ObjectName,
    plan::{Refusal, ServicePlan},
};

#[derive(Default)]
pub struct Refusals(HashMap<ObjectName, BTreeSet<Refusal>>);

impl Refusals {
    pub fn note(
        &mut self,
        name: &ObjectName,
        plan: Option<&ServicePlan>,
        cluster: &Cluster,
        events: &Events,
    ) {
        let known = self.0.remove(name).unwrap_or_default();
        let Some(refusals) = plan.map(|plan| &plan.refusals).filter(|it| !it.is_empty()) else {
            return;
        };
        for refusal in refusals.difference(&known) {
            warn!("Service {name}: {}", refusal.words().1);
            let uid = cluster.service(name).and_then(|it| it.uid.as_deref());
            tokio::spawn(events.refusal(name, uid, *refusal));
        }
        self.0.insert(name.clone(), refusals.clone());
    }
}
