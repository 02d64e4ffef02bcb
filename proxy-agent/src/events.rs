//! Kubernetes Events, with kube-proxy's reasons where it has any. They are a courtesy: a lost one is only logged.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use http::{Request, header::CONTENT_TYPE};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::warn;

use crate::{ejection::Ruling, model::ObjectName, plan::Refusal, util::printable::Printable};

pub const HEALTH_FAILED: &str = "FailedToStartProxierHealthcheck";
pub const METRICS_FAILED: &str = "FailedToStartMetricServer";

const PATIENCE: Duration = Duration::from_secs(5);
const MAX_INSTANCE_BYTES: usize = 128;

#[derive(Clone)]
pub struct Events {
    /// Without an API server, nothing is recorded.
    client: Option<kube::Client>,
    node_name: Arc<str>,
}

impl Events {
    pub fn new(client: Option<kube::Client>, node_name: Arc<str>) -> Self {
        Self { client, node_name }
    }

    pub fn starting(&self) -> impl Future<Output = ()> + use<> {
        self.on_node("Normal", "Starting", String::new())
    }

    pub fn node_warning(&self, reason: &str, note: String) -> impl Future<Output = ()> + use<> {
        self.on_node("Warning", reason, note)
    }

    pub fn health_check_failed(
        &self,
        service: &ObjectName,
        note: String,
    ) -> impl Future<Output = ()> + use<> {
        let ObjectName { namespace, name } = service;
        let uid = service.to_string();
        let event = json!({
            "regarding": { "kind": "Service", "namespace": namespace, "name": name, "uid": uid },
            "type": "Warning",
            "reason": "FailedToStartServiceHealthcheck",
            "action": "Listen",
            "note": note,
        });
        self.clone().record(service.clone(), event)
    }

    pub fn ruling(&self, ruling: &Ruling, uid: Option<&str>) -> impl Future<Output = ()> + use<> {
        let ObjectName { namespace, name } = &ruling.service;
        let (kind, reason, action) = match ruling.cause {
            Some(_) => ("Warning", "BackendEjected", "Eject"),
            None => ("Normal", "BackendRestored", "Restore"),
        };
        let event = json!({
            "regarding": {
                "apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": uid,
            },
            "type": kind,
            "reason": reason,
            "action": action,
            "note": format!("On node {}, {}", self.node_name, ruling.note()),
        });
        self.clone().record(ruling.service.clone(), event)
    }

    /// Every node would say the same. The Event has one name, so the API server keeps the first.
    pub fn refusal(
        &self,
        service: &ObjectName,
        uid: Option<&str>,
        refusal: Refusal,
    ) -> impl Future<Output = ()> + use<> {
        let (ObjectName { namespace, name }, (reason, note)) = (service, refusal.words());
        let event = json!({
            "metadata": { "name": format!("{name}.{}.{}", uid.unwrap_or("0"), reason.to_lowercase()) },
            "regarding": {
                "apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": uid,
            },
            "type": "Warning",
            "reason": reason,
            "action": "Serve",
            "note": note,
        });
        self.clone().record(service.clone(), event)
    }

    fn on_node(&self, kind: &str, reason: &str, note: String) -> impl Future<Output = ()> + use<> {
        let name = &self.node_name;
        let event = json!({
            // `kubectl describe node` looks for Events whose UID is the Node's name.
            "regarding": { "kind": "Node", "name": name, "uid": name },
            "type": kind,
            "reason": reason,
            "action": "StartKubeProxy",
            "note": note,
        });
        self.clone().record(ObjectName { namespace: "default".into(), name: name.clone() }, event)
    }

    async fn record(self, subject: ObjectName, mut event: Value) {
        let Some(client) = self.client else { return };
        let instance = format!("kube-proxy-{}", self.node_name);
        event["metadata"]["generateName"] = json!(format!("{}-", subject.name));
        event["eventTime"] = json!(format!("{:.6}", Timestamp::now()));
        event["reportingController"] = json!("kube-proxy");
        event["reportingInstance"] =
            json!(instance[..instance.floor_char_boundary(MAX_INSTANCE_BYTES)]);
        if let Err(error) = post(&client, &subject.namespace, &event).await {
            let cause = format!("{error:#}");
            warn!("cannot record the Event {}: {}", event["reason"], Printable(&cause));
        }
    }
}

async fn post(client: &kube::Client, namespace: &str, event: &Value) -> Result<()> {
    let request = Request::post(format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events"))
        .header(CONTENT_TYPE, "application/json")
        .body(serde_json::to_vec(event)?)?;
    match timeout(PATIENCE, client.request_text(request)).await? {
        Err(kube::Error::Api(status)) if status.code == http::StatusCode::CONFLICT.as_u16() => {
            Ok(())
        }
        answer => Ok(answer.map(drop)?),
    }
}
