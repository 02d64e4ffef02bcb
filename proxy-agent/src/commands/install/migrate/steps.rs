//! What a migration does on one node.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::json;

use super::Migration;
use crate::commands::install::{
    api::retry_until,
    kube_proxy::{self, KUBE_PROXY},
    objects::{NAME, image_of},
    placement::Stage,
    scheduling::set_stage,
    status,
    uninstall::clean_node,
};

/// A static pod's image must be known after the pod has gone.
const IMAGE_NOTE: &str = "kube-ebpf-proxy.io/kube-proxy-image";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    StartAgent,
    AwaitSwap,
    StopKubeProxy,
    RemoveRules,
    StartKubeProxy,
    RemoveAgent,
    Verify,
}

use Step::*;

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            StartAgent => "start the agent",
            AwaitSwap => "wait for the swapped image",
            StopKubeProxy => "stop kube-proxy",
            RemoveRules => "remove kube-proxy's rules",
            StartKubeProxy => "start kube-proxy",
            RemoveAgent => "remove the agent",
            Verify => "verify with a connection",
        })
    }
}

impl Migration<'_> {
    pub(super) fn steps_for(&self, node: &Node) -> &'static [Step] {
        match (self.options.back, Stage::of(node)) {
            _ if self.cluster.is_swapped => &[AwaitSwap, RemoveRules, Verify],
            (false, Some(Stage::Ebpf)) | (true, Some(Stage::KubeProxy)) => &[],
            (false, Some(Stage::Switching)) => &[StopKubeProxy, RemoveRules, Verify],
            (false, _) => &[StartAgent, StopKubeProxy, RemoveRules, Verify],
            (true, Some(Stage::Leaving)) => &[RemoveAgent, Verify],
            (true, None) if !self.cluster.has_agent(node) => &[],
            (true, _) => &[StartKubeProxy, RemoveAgent, Verify],
        }
    }

    pub(super) async fn take(&self, step: Step, node: &str) -> Result<()> {
        let (api, node_pods) = (self.cluster.api, &self.node_pods);
        match step {
            StartAgent => {
                set_stage(api, node, Some(Stage::Both)).await?;
                self.ready_pod(node, |pod| status::belongs_to(pod, NAME)).await
            }
            AwaitSwap => {
                let is_swapped = |pod: &Pod| {
                    pod.spec.as_ref().and_then(image_of) == image_of(&self.cluster.agent)
                };
                self.ready_pod(node, |pod| kube_proxy::is_pod(pod) && is_swapped(pod)).await
            }
            StopKubeProxy => self.stop_kube_proxy(node).await,
            RemoveRules => self.remove_rules(node).await,
            StartKubeProxy => self.start_kube_proxy(node).await,
            RemoveAgent => self.remove_agent(node).await,
            Verify => {
                node_pods.probe(node, self.cluster.service).await?;
                if self.cluster.is_swapped {
                    Ok(())
                } else {
                    set_stage(api, node, Some(self.options.goal())).await
                }
            }
        }
    }

    async fn pod(&self, node: &str, is_wanted: impl Fn(&Pod) -> bool) -> Result<Option<Pod>> {
        Ok(self.cluster.api.pods_on(node).await?.into_iter().find(is_wanted))
    }

    async fn ready_pod(&self, node: &str, is_wanted: impl Fn(&Pod) -> bool) -> Result<()> {
        retry_until(self.node_pods.patience, async || {
            let pod = self.pod(node, &is_wanted).await?;
            let pod = pod.context(
                "it has no pod there; check its DaemonSet's nodeSelector and tolerations",
            )?;
            ensure!(
                status::is_ready(&pod),
                "{}, and not ready; see its log",
                status::account(&pod)
            );
            Ok(())
        })
        .await
    }

    async fn stop_kube_proxy(&self, node: &str) -> Result<()> {
        let api = self.cluster.api;
        if let Some(pod) = self.pod(node, kube_proxy::is_pod).await?.filter(kube_proxy::is_static) {
            let note = json!({ IMAGE_NOTE: pod.spec.as_ref().and_then(image_of) });
            api.global::<Node>()
                .change(node, json!({ "metadata": { "annotations": note } }))
                .await?;
            bail!(
                "it is a static pod, which only the node can stop. The agent serves the node now. \
                 There, move kube-proxy's manifest out of the kubelet's folder (kops and GKE: \
                 /etc/kubernetes/manifests), or on RKE2 set `disable-kube-proxy: true` and restart it"
            );
        }
        set_stage(api, node, Some(Stage::Switching)).await?;
        retry_until(self.node_pods.patience, async || {
            ensure!(
                self.pod(node, kube_proxy::is_pod).await?.is_none(),
                "its pod is still there. If an add-on manager has undone the change to the DaemonSet \
                 {KUBE_PROXY}, turn that off"
            );
            Ok(())
        })
        .await
    }

    async fn remove_rules(&self, node: &str) -> Result<()> {
        let (cluster, node_pods) = (self.cluster, &self.node_pods);
        let ends = self.options.end_ipvs_connections.then_some("--end-ipvs-connections");
        node_pods.step(node, &Vec::from_iter(["prepare"].into_iter().chain(ends))).await?;
        let noted = cluster.api.global::<Node>().get(node).await?;
        let noted = noted.as_ref().and_then(|node| node.annotations().get(IMAGE_NOTE));
        let removal = match cluster.kube_proxy_image.as_ref().or(noted) {
            Some(image) => {
                let remove =
                    async || node_pods.remove_rules(node, image, cluster.kube_proxy.pod()).await;
                // After IPVS mode the first attempt fails, over chains that it then stops using.
                if remove().await.is_ok() { Ok(()) } else { remove().await }
            }
            None => Err(anyhow::anyhow!(
                "its image is unknown; see that it is stopped, and pass --kube-proxy-image"
            )),
        };
        // kube-proxy may fail over a mode that it never used, so only the result counts.
        match (node_pods.step(node, &["finish"]).await, removal) {
            (Err(left), Err(cause)) => Err(left.context(format!("{cause:#}"))),
            (outcome, _) => outcome,
        }
    }

    async fn start_kube_proxy(&self, node: &str) -> Result<()> {
        set_stage(self.cluster.api, node, Some(Stage::Both)).await?;
        if self.cluster.kube_proxy.daemon_set().is_some() {
            self.ready_pod(node, kube_proxy::is_pod).await?;
        }
        let rules = self.node_pods.step(node, &["await-rules"]).await;
        match self.cluster.kube_proxy.daemon_set() {
            Some(_) => rules,
            None => rules.context("it has no DaemonSet, so start it on the node as it ran before"),
        }
    }

    async fn remove_agent(&self, node: &str) -> Result<()> {
        let api = self.cluster.api;
        set_stage(api, node, Some(Stage::Leaving)).await?;
        clean_node(api, &self.node_pods, node).await?;
        // kube-proxy is restarted, because it retries a health-check port that was taken only at
        // its next sync, which may be far off.
        if let Some(old) = self.pod(node, |pod| status::belongs_to(pod, KUBE_PROXY)).await? {
            api.local::<Pod>().delete(&old.name_any()).await?;
            self.ready_pod(node, |pod| kube_proxy::is_pod(pod) && pod.uid() != old.uid()).await?;
        }
        Ok(())
    }
}
