//! Tells a Service's owner, once, of what it asks for and does not get.

use std::collections::{BTreeSet, HashMap};

use tracing::warn;

use super::interface::{Context, Feature};
use crate::{
    events::Reason,
    model::ObjectName,
    plan::{Refusal, ServicePlan},
};

#[derive(Default)]
pub struct Refusals(HashMap<ObjectName, BTreeSet<Refusal>>);

impl Feature for Refusals {
    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, context: &mut Context) {
        let known = self.0.remove(name).unwrap_or_default();
        let Some(refusals) = plan.map(|plan| &plan.refusals).filter(|it| !it.is_empty()) else {
            return;
        };
        for (reason, note) in refusals.difference(&known).map(|refusal| refusal.words()) {
            warn!("Service {name}: {note}");
            let uid = context.cluster.service(name).and_then(|it| it.uid.as_deref());
            let reason = Reason { kind: "Warning", name: reason, action: "Serve" };
            tokio::spawn(context.shared.events.once_on_service((name, uid), reason, note));
        }
        self.0.insert(name.clone(), refusals.clone());
    }
}
