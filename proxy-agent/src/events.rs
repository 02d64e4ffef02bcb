//! Kubernetes Events, with kube-proxy's reasons where it has any. An Event that cannot be recorded
//! is only logged.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use http::{Request, header::CONTENT_TYPE};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::warn;

use crate::{
    model::ObjectName,
    util::{digest::digest, printable::Printable},
};

pub const HEALTH_FAILED: &str = "FailedToStartProxierHealthcheck";
pub const METRICS_FAILED: &str = "FailedToStartMetricServer";

const PATIENCE: Duration = Duration::from_secs(5);
const MAX_INSTANCE_BYTES: usize = 128;
const MAX_NOTE_BYTES: usize = 1024;

/// An Event's `type`, `reason` and `action`.
#[derive(Clone, Copy)]
pub struct Reason {
    pub kind: &'static str,
    pub name: &'static str,
    pub action: &'static str,
}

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
        let (name, uid) = ("FailedToStartServiceHealthcheck", service.to_string());
        let reason = Reason { kind: "Warning", name, action: "Listen" };
        self.on_service((service, Some(&uid)), reason, &note)
    }

    pub fn on_service(
        &self,
        (service, uid): (&ObjectName, Option<&str>),
        reason: Reason,
        note: &str,
    ) -> impl Future<Output = ()> + use<> {
        self.clone().record(service.clone(), about_service((service, uid), reason, note))
    }

    /// Records an Event that every node would send. It has one name, so the API server keeps only
    /// the first.
    pub fn once_on_service(
        &self,
        (service, uid): (&ObjectName, Option<&str>),
        reason: Reason,
        note: &str,
    ) -> impl Future<Output = ()> + use<> {
        let mut event = about_service((service, uid), reason, note);
        let parts = [uid.unwrap_or_default(), reason.name, note].map(str::as_bytes);
        let name = format!("{}.{:016x}", service.name, digest(&parts));
        event["metadata"] = json!({ "name": name });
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

fn about_service((service, uid): (&ObjectName, Option<&str>), reason: Reason, note: &str) -> Value {
    let ObjectName { namespace, name } = service;
    json!({
        "regarding": {
            "apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": uid,
        },
        "type": reason.kind,
        "reason": reason.name,
        "action": reason.action,
        "note": note[..note.floor_char_boundary(MAX_NOTE_BYTES)],
    })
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
