//! What the status of a node or a pod says.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use crate::util::printable::Printable;

/// A node that is younger, and whose kubelet says that it is not ready, is taken to be joining.
const JOINING: Duration = Duration::from_mins(10);

fn readiness(node: &Node) -> Option<&str> {
    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.find(|it| it.type_ == "Ready").map(|it| &*it.status)
}

pub fn is_node_ready(node: &Node) -> bool {
    readiness(node) == Some("True")
}

/// A node whose kubelet is silent has the status `Unknown` instead.
pub fn is_joining(node: &Node) -> bool {
    readiness(node) == Some("False")
        && node.creation_timestamp().is_some_and(|it| it.0 + JOINING > Timestamp::now())
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

pub fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

pub fn belongs_to(pod: &Pod, daemon_set: &str) -> bool {
    pod.owner_references().iter().any(|it| it.kind == "DaemonSet" && it.name == daemon_set)
}

pub fn is_rejected(pod: &Pod) -> bool {
    let reason = pod.status.as_ref().and_then(|status| status.reason.as_ref());
    reason.is_some_and(|it| it.starts_with("OutOf") || it == "Evicted")
}

/// The termination message of a pod with one container.
pub fn last_words(pod: &Pod) -> Option<&str> {
    let container = pod.status.as_ref()?.container_statuses.as_ref()?.first()?;
    container.state.as_ref()?.terminated.as_ref()?.message.as_deref()
}

/// Why a pod is not ready or has failed, in the kubelet's words.
pub fn account(pod: &Pod) -> String {
    let containers = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
    let states = containers.flat_map(|it| [&it.state, &it.last_state]).flatten();
    let ends = states.clone().filter_map(|state| state.terminated.as_ref()?.message.as_ref());
    let waits = states.filter_map(|state| state.waiting.as_ref());
    let waits = waits.flat_map(|it| [&it.message, &it.reason]).flatten();
    let own = pod.status.iter().flat_map(|status| &status.message);
    // A message may be the end of a log.
    let message = ends.chain(waits).chain(own).find_map(|text| text.trim().lines().last());
    let account =
        format!("the pod {} is {} ({})", pod.name_any(), phase(pod), message.unwrap_or("no news"));
    Printable(&account).to_string()
}
