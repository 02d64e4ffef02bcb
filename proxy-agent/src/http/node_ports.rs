//! The `healthCheckNodePort` listeners, which tell a load balancer whether to send traffic here.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use axum::{
    Router,
    response::{IntoResponse, Response},
};
use proxy_common::base::net::Family;
use serde_json::json;
use tokio::sync::watch;

use super::{
    Health,
    routes::{JSON, respond, verdict},
    server::{self, Task},
};
use crate::{dataplane::Outcome, model::ObjectName, options::NodePolicy, plan::HealthCheckPlan};

/// Told of a Service whose port is taken, with the reason.
type OnFailure = Arc<dyn Fn(&ObjectName, String) + Send + Sync>;

pub struct HealthCheckPorts {
    health: Health,
    on_failure: OnFailure,
    addresses: Vec<IpAddr>,
    services: HashMap<ObjectName, Service>,
}

struct Service {
    plan: watch::Sender<HealthCheckPlan>,
    listeners: BTreeMap<SocketAddr, Task>,
}

impl HealthCheckPorts {
    pub fn new(
        health: Health,
        on_failure: impl Fn(&ObjectName, String) + Send + Sync + 'static,
    ) -> Self {
        let on_failure = Arc::new(on_failure);
        Self { health, on_failure, addresses: Vec::new(), services: HashMap::new() }
    }

    pub fn set_addresses(&mut self, policy: &NodePolicy, local: impl Iterator<Item = IpAddr>) {
        // A family without restrictions needs one socket, however many addresses it has.
        let mut addresses = Family::ALL.map(Family::unspecified).to_vec();
        addresses.retain(|&any| policy.serves_node_ports(any));
        addresses.extend(local.filter(|&ip| {
            let needs_scope = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
            policy.serves_node_ports(ip)
                && !policy.serves_node_ports(Family::of(ip).unspecified())
                && !needs_scope
        }));
        if addresses != self.addresses {
            self.addresses = addresses;
            for name in self.services.keys().cloned().collect::<Vec<_>>() {
                self.listen(&name);
            }
        }
    }

    /// A load balancer must not hear of an endpoint before the kernel has it. So a plan that is
    /// not applied can only lower the counts.
    pub fn set_service(
        &mut self,
        name: &ObjectName,
        plan: Option<HealthCheckPlan>,
        outcome: Outcome,
    ) {
        let Some(mut plan) = plan else {
            self.services.remove(name);
            return;
        };
        if outcome != Outcome::Applied {
            let served = self.services.get(name).map(|service| service.plan.borrow());
            for (family, count) in &mut plan.local_endpoints {
                let served = served.as_ref().and_then(|served| local_endpoints(served, *family));
                *count = served.unwrap_or(0).min(*count);
            }
        }
        let new = || Service { plan: watch::Sender::new(plan.clone()), listeners: BTreeMap::new() };
        self.services.entry(name.clone()).or_insert_with(new).plan.send_replace(plan);
        self.listen(name);
    }

    /// Opens and closes a Service's listeners. Those that stay are not disturbed.
    fn listen(&mut self, name: &ObjectName) {
        let Some(Service { plan, listeners }) = self.services.get_mut(name) else { return };
        let wanted: Vec<_> = (self.addresses.iter())
            .filter(|&&ip| local_endpoints(&plan.borrow(), Family::of(ip)).is_some())
            .map(|&ip| SocketAddr::new(ip, plan.borrow().port.number))
            .collect();
        listeners.retain(|address, _| wanted.contains(address));
        for address in wanted {
            listeners.entry(address).or_insert_with(|| {
                let check = Check {
                    service: name.clone(),
                    address,
                    plan: plan.subscribe(),
                    health: self.health.clone(),
                };
                Task::spawn(check.serve(self.on_failure.clone()))
            });
        }
    }
}

fn local_endpoints(plan: &HealthCheckPlan, family: Family) -> Option<usize> {
    plan.local_endpoints.iter().find(|(of, _)| *of == family).map(|&(_, count)| count)
}

/// One Service's health check on one address.
#[derive(Clone)]
struct Check {
    service: ObjectName,
    address: SocketAddr,
    plan: watch::Receiver<HealthCheckPlan>,
    health: Health,
}

impl Check {
    async fn serve(self, on_failure: OnFailure) {
        let address = self.address;
        let listener = server::bind_with_retries(address, server::bind_one_family, |error| {
            on_failure(
                &self.service,
                format!("cannot serve the health check on {address}: {error}"),
            );
        });
        let listener = listener.await;
        server::serve(listener, Router::new().fallback(async move || self.answer())).await;
    }

    fn answer(&self) -> Response {
        let family = Family::of(self.address.ip());
        let count = local_endpoints(&self.plan.borrow(), family).unwrap_or(0);
        let healthy = self.health.is_healthy();
        let (namespace, name) = (json!(self.service.namespace), json!(self.service.name));
        let body = format!(
            "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\
             \t\"localEndpoints\": {count},\n\t\"serviceProxyHealthy\": {healthy}\n}}"
        );
        let weight = [("x-load-balancing-endpoint-weight", count.to_string())];
        (weight, respond(verdict(count > 0 && healthy), JSON, body)).into_response()
    }
}
