//! Keeps the `healthCheckNodePort` listeners equal to what the kernel serves.

use std::collections::HashMap;

use super::interface::{Context, Feature, Trigger};
use crate::{
    dataplane::Outcome,
    http::HealthCheckPorts,
    model::ObjectName,
    plan::{HealthCheckPlan, ServicePlan},
    shared::Shared,
};

pub struct HealthCheckListeners {
    ports: HealthCheckPorts,
    unapplied: HashMap<ObjectName, HealthCheckPlan>,
}

impl HealthCheckListeners {
    pub fn new(shared: &Shared) -> Self {
        let events = shared.events.clone();
        let ports = HealthCheckPorts::new(shared.health.clone(), move |service, note| {
            tokio::spawn(events.health_check_failed(service, note));
        });
        Self { ports, unapplied: HashMap::new() }
    }
}

impl Feature for HealthCheckListeners {
    fn update(&mut self, trigger: Trigger, context: &mut Context) {
        if let (Trigger::Devices, Some(inventory)) = (trigger, context.dataplane.inventory()) {
            self.ports.set_addresses(context.node_policy, inventory.addresses());
        }
    }

    fn amend(&mut self, name: &ObjectName, plan: Option<&mut ServicePlan>, _: &mut Context) {
        match plan.and_then(|plan| plan.health_check.clone()) {
            Some(check) => self.unapplied.insert(name.clone(), check),
            None => self.unapplied.remove(name),
        };
    }

    fn note_outcome(&mut self, name: &ObjectName, outcome: Outcome) {
        let check = match outcome {
            Outcome::Applied => self.unapplied.remove(name),
            _ => self.unapplied.get(name).cloned(),
        };
        self.ports.set_service(name, check, outcome);
    }
}
