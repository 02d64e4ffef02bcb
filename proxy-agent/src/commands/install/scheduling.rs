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
    placement::{LABEL, Reach, Scope, Stage, affinity, pod_of, required},
};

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
    api.local::<DaemonSet>().change(&set.name_any(), patch).await
}
