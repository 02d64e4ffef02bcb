//! Changes the labels and the affinities that decide which proxy runs on a node.

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, NodeSelector},
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    api::Api,
    objects::NAME,
    placement::{LABEL, Reach, Scope, Stage, affinity, pod_of, required},
};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub async fn set_stage(api: &Api, node: &str, stage: Option<Stage>) -> Result<()> {
    let labels = json!({ LABEL: stage.map(Stage::name) });
    api.global::<Node>().change(node, json!({ "metadata": { "labels": labels } })).await
}

pub async fn place_agent(api: &Api, agent: &DaemonSet, scope: &Scope) -> Result<()> {
    place(api, agent, Some(scope.for_agent())).await
}

pub async fn place_kube_proxy(api: &Api, kube_proxy: &DaemonSet, reach: Reach) -> Result<()> {
    if Reach::of(kube_proxy) == reach {
        return Ok(());
    }
    place(api, kube_proxy, reach.applied_to(kube_proxy)).await
}

/// Replaces the DaemonSet's pods in a rolling update, unless there is nothing to change.
async fn place(api: &Api, set: &DaemonSet, wanted: Option<NodeSelector>) -> Result<()> {
    let old = required(set).cloned();
    if old == wanted {
        return Ok(());
    }
    let has_no_other = pod_of(set).and_then(|pod| pod.affinity.clone()) == Some(affinity(old));
    let affinity = match wanted {
        None if has_no_other => Value::Null,
        _ => {
            json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": wanted } })
        }
    };
    let patch = json!({ "spec": { "template": { "spec": { "affinity": affinity } } } });
    api.within::<DaemonSet>(&set.namespace().unwrap_or_default())
        .change(&set.name_any(), patch)
        .await
}

/// Whether the DaemonSet is the installer's alone. Helm, `kubectl apply` or a GitOps controller
/// would undo a change to their own.
pub fn is_installers(set: &DaemonSet) -> bool {
    let appliers =
        set.managed_fields().iter().filter(|it| it.operation.as_deref() == Some("Apply"));
    let appliers = Vec::from_iter(appliers.map(|it| it.manager.as_deref()));
    appliers == [Some(NAME)] && !set.annotations().contains_key(LAST_APPLIED)
}
