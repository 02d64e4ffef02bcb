//! kube-proxy as a distribution runs it: a DaemonSet, or a static pod on each node.

mod command;
mod settings;

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::{ControllerRevision, DaemonSet},
    core::v1::{Node, Pod, PodSpec},
};
use kube::ResourceExt;
pub use settings::{Adopted, parse, proxy_variables};

use super::{
    api::Api,
    objects::NAME,
    placement::{Reach, Scope, Stage, pod_of, tolerates},
    pods::image_of,
    status,
};

pub const KUBE_PROXY: &str = "kube-proxy";
/// kube-proxy has the first label in kubeadm, EKS and kops, and the second in AKS, GKE and RKE2.
const LABELS: [&str; 2] = ["k8s-app=kube-proxy", "component=kube-proxy"];

/// The labels of nodes that run no DaemonSet's pods.
const VIRTUAL: [(&str, &str); 2] =
    [("type", "virtual-kubelet"), ("eks.amazonaws.com/compute-type", "fargate")];

pub enum KubeProxy {
    DaemonSet(Box<DaemonSet>),
    /// The spec of one of the static pods.
    StaticPods(Box<PodSpec>),
    /// There is no kube-proxy, or it is a process that the API server does not know.
    Absent,
}

impl KubeProxy {
    pub async fn find(api: &Api) -> Result<Self> {
        if let Some(set) = api.system::<DaemonSet>().get(KUBE_PROXY).await? {
            // GKE has a DaemonSet that matches no node, beside its static pods.
            let is_idle = set.status.as_ref().is_none_or(|it| it.desired_number_scheduled == 0);
            let is_ours = Reach::of(&set) != Reach::Unchanged;
            let instead = if is_idle && !is_ours { Self::static_pods(api).await? } else { None };
            return Ok(instead.unwrap_or(Self::DaemonSet(set.into())));
        }
        Ok(Self::static_pods(api).await?.unwrap_or(Self::Absent))
    }

    async fn static_pods(api: &Api) -> Result<Option<Self>> {
        for labels in LABELS {
            let pods = api.system::<Pod>().list(labels, "").await?;
            if let Some(spec) = pods.into_iter().find(is_static).and_then(|pod| pod.spec) {
                return Ok(Some(Self::StaticPods(spec.into())));
            }
        }
        Ok(None)
    }

    pub fn daemon_set(&self) -> Option<&DaemonSet> {
        if let Self::DaemonSet(set) = self { Some(set) } else { None }
    }

    pub fn pod(&self) -> Option<&PodSpec> {
        match self {
            Self::DaemonSet(set) => pod_of(set),
            Self::StaticPods(pod) => Some(pod),
            Self::Absent => None,
        }
    }

    /// The nodes that need a proxy, apart from their stages.
    pub fn scope(&self) -> Scope {
        self.daemon_set().map_or_else(Scope::everywhere, Scope::with_node_selector)
    }

    /// The nodes to which a migration widens the agent. Without a DaemonSet only their labels tell
    /// which run no pods.
    pub fn scope_to_take_over(&self) -> Scope {
        self.daemon_set().map_or_else(|| Scope::without(&VIRTUAL), Scope::with_node_selector)
    }

    /// A node that kube-proxy leaves out needs no proxy, unless it has been given one.
    pub fn is_for(&self, node: &Node) -> bool {
        let is_virtual = VIRTUAL
            .iter()
            .any(|(key, value)| node.labels().get(*key).is_some_and(|it| it == value));
        let is_tolerated = self.daemon_set().is_none_or(|set| tolerates(set, node));
        Stage::of(node).is_some() || (!is_virtual && is_tolerated && self.scope().contains(node))
    }

    /// Whether kube-proxy's DaemonSet runs the agent. `ours` is an image of ours under any name.
    pub fn is_swapped(&self, ours: Option<&str>) -> bool {
        self.daemon_set().and_then(pod_of).and_then(image_of).is_some_and(|it| is_agent(it, ours))
    }
}

fn is_agent(image: &str, ours: Option<&str>) -> bool {
    image.contains(NAME) || Some(image) == ours
}

/// The image that kube-proxy's DaemonSet had before the agent's.
pub async fn earlier_image(api: &Api, ours: Option<&str>) -> Result<Option<String>> {
    let revisions = api.system::<ControllerRevision>().list("", "").await?;
    let images = revisions.into_iter().filter_map(|revision| {
        revision
            .owner_references()
            .iter()
            .find(|it| it.kind == "DaemonSet" && it.name == KUBE_PROXY)?;
        let pod = serde_json::from_value(revision.data?.0.pointer("/spec/template/spec")?.clone())
            .ok()?;
        Some((revision.revision, image_of(&pod).filter(|image| !is_agent(image, ours))?.to_owned()))
    });
    Ok(images.max().map(|(_, image)| image))
}

pub fn is_static(pod: &Pod) -> bool {
    pod.annotations().contains_key("kubernetes.io/config.mirror")
}

pub fn is_pod(pod: &Pod) -> bool {
    status::belongs_to(pod, KUBE_PROXY)
        || (is_static(pod) && pod.name_any().starts_with(KUBE_PROXY))
}
