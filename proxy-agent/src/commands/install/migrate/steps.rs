//! What a migration does on one node.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::json;

use super::{
    cluster::Cluster,
    state::Step::{self, *},
};
use crate::commands::install::{
    api::retry_until,
    kube_proxy::{self, KUBE_PROXY},
    node_pods::NodePods,
    placement::Stage,
    pods::image_of,
    scheduling::set_stage,
    status,
    uninstall::{clean_node, is_agent},
};

/// A static pod's image must be known after the pod has gone.
const IMAGE_NOTE: &str = "kube-ebpf-proxy.io/kube-proxy-image";

pub struct Steps<'a> {
    pub cluster: &'a Cluster<'a>,
    pub node_pods: &'a NodePods<'a>,
}

impl Steps<'_> {
    pub async fn take(&self, step: Step, node: &str) -> Result<()> {
        let (cluster @ Cluster { api, options, .. }, node_pods) = (self.cluster, self.node_pods);
        match step {
            StartAgent => {
                let state = cluster.state(&*cluster.nodes.get(node).context("the node is gone")?);
                set_stage(api, node, Some(state.starting_stage())).await?;
                self.ready_pod(node, is_agent).await
            }
            AwaitSwap => {
                let is_swapped =
                    |pod: &Pod| pod.spec.as_ref().and_then(image_of) == image_of(&cluster.agent);
                self.ready_pod(node, |pod| kube_proxy::is_pod(pod) && is_swapped(pod)).await
            }
            StopKubeProxy => self.stop_kube_proxy(node).await,
            RemoveRules => self.remove_rules(node).await,
            StartKubeProxy => self.start_kube_proxy(node).await,
            RemoveAgent => self.remove_agent(node).await,
            Verify => {
                node_pods.probe(node, cluster.service).await?;
                let goal = if options.back { Stage::KubeProxy } else { Stage::Ebpf };
                if cluster.is_swapped { Ok(()) } else { set_stage(api, node, Some(goal)).await }
            }
        }
    }

    async fn ready_pod(&self, node: &str, is_wanted: impl Fn(&Pod) -> bool) -> Result<()> {
        retry_until(self.node_pods.patience, async || {
            let pod = self
                .cluster
                .pods
                .on(node)
                .filter(|pod| is_wanted(pod))
                .max_by_key(|pod| status::is_ready(pod));
            let pod = pod.context(
                "it has no pod there; `kubectl describe` of its DaemonSet may have the cause",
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
        if let Some(pod) = self
            .cluster
            .pods
            .find(node, |pod| kube_proxy::is_pod(pod) && kube_proxy::is_static(pod))
        {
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
                self.cluster.pods.find(node, kube_proxy::is_pod).is_none(),
                "its pod is still there. If an add-on manager has undone the change to the DaemonSet \
                 {KUBE_PROXY}, turn that off"
            );
            Ok(())
        })
        .await
    }

    async fn remove_rules(&self, node: &str) -> Result<()> {
        let (cluster, node_pods) = (self.cluster, self.node_pods);
        let ends = cluster.options.end_ipvs_connections.then_some("--end-ipvs-connections");
        node_pods.step(node, &Vec::from_iter(["prepare"].into_iter().chain(ends))).await?;
        let noted = cluster.nodes.get(node);
        let noted = noted.as_ref().and_then(|node| node.annotations().get(IMAGE_NOTE));
        let removal = match cluster.kube_proxy_image.as_ref().or(noted) {
            Some(image) => {
                let remove = async || {
                    node_pods.remove_rules(node, image, cluster.kube_proxys_pod.as_ref()).await
                };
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

    /// On a node that has just joined, the DaemonSet's controller may have yet to act, and the
    /// agent's pod would come after the cleanup. One that never comes must not block the way back.
    async fn await_due_agent(&self, node: &str) {
        const CONTROLLER_DELAY: Duration = Duration::from_secs(30);
        let Cluster { nodes, pods, .. } = self.cluster;
        let _ = retry_until(self.node_pods.patience.min(CONTROLLER_DELAY), async || {
            let is_due = nodes.get(node).is_some_and(|it| Stage::of(&it) == Some(Stage::Both));
            ensure!(!is_due || pods.find(node, is_agent).is_some(), "the agent has no pod");
            Ok(())
        })
        .await;
    }

    async fn remove_agent(&self, node: &str) -> Result<()> {
        let api = self.cluster.api;
        self.await_due_agent(node).await;
        set_stage(api, node, Some(Stage::Leaving)).await?;
        clean_node(self.node_pods, node).await?;
        // kube-proxy is restarted, because it retries a health-check port that was taken only at
        // its next sync, which may be far off.
        if let Some(old) = self.cluster.pods.find(node, |pod| status::belongs_to(pod, KUBE_PROXY)) {
            api.system::<Pod>().delete(&old.name_any()).await?;
            self.ready_pod(node, |pod| kube_proxy::is_pod(pod) && pod.uid() != old.uid()).await?;
        }
        Ok(())
    }
}
