//! Takes the agent off nodes, and cleans each once its agent has stopped.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use futures::{StreamExt, stream};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Container, Node, Pod, PodSpec, ServiceAccount},
    rbac::v1::{ClusterRole, ClusterRoleBinding},
};
use kube::ResourceExt;

use super::{
    Target,
    adopt::pull_secrets,
    api::{Api, Object, Objects, retry_until},
    block_on, guard,
    kube_proxy::KubeProxy,
    node_pods::NodePods,
    objects::{IMAGE, NAME, NAME_LABEL, ServerUrl},
    placement::{Reach, Scope, Stage, pod_of},
    pods::{critical_pod, image_of},
    reader, scheduling, status, tell,
    watch::Pods,
};
use crate::util::{duration::GoDuration, printable::Printable};

const AT_ONCE: usize = 50;

#[derive(Debug, clap::Args)]
pub struct Uninstall {
    #[command(flatten)]
    target: Target,

    /// The image that cleans the nodes [default: the installed one, or else this version's]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    image: Option<String>,

    /// A Secret with which nodes pull that image [default: the installed ones, or else kube-proxy's]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    image_pull_secret: Vec<String>,

    /// Give up on a node that has made no progress for this long
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: GoDuration,
}

impl Uninstall {
    pub fn run(self) -> Result<()> {
        block_on(async {
            let api = &self.target.connect().await?;
            let (installed, nodes) =
                (api.local::<DaemonSet>().get(NAME).await?, self.target.nodes(api).await?);
            let kube_proxy = KubeProxy::find(api).await?;
            if let Some(set) = kube_proxy.daemon_set() {
                ensure_kube_proxy_runs(set, &nodes)?;
            }
            let nodes = served(api, nodes, &kube_proxy).await?;
            let mut agent = pod_template(installed.as_ref(), self.image.as_deref());
            agent.image_pull_secrets = (pull_secrets(&self.image_pull_secret)
                .or(agent.image_pull_secrets))
            .or(kube_proxy.pod().and_then(|pod| pod.image_pull_secrets.clone()));
            if self.target.selector.is_none() {
                delete_objects(api).await?;
                if let Some(set) = kube_proxy.daemon_set() {
                    scheduling::place_kube_proxy(api, set, Reach::Unchanged).await?;
                }
            } else if let Some(set) = &installed {
                scheduling::place_agent(api, set, &Scope::of(set)).await?;
                for node in &nodes {
                    scheduling::set_stage(api, &node.name_any(), Some(Stage::Leaving)).await?;
                }
            }
            let stage = self.target.selector.as_ref().map(|_| Stage::KubeProxy);
            let relabel = async |node: &Node| match stage.or(Stage::of(node)) {
                Some(_) => scheduling::set_stage(api, &node.name_any(), stage).await,
                None => Ok(()),
            };
            clean(api, agent, &nodes, self.timeout.0, relabel).await
        })
    }
}

/// The chart's hook: cleans the nodes with pods like its own.
#[derive(Debug, clap::Args)]
pub struct CleanNodes {
    #[arg(long)]
    api_server: ServerUrl,

    #[arg(long)]
    own_pod: String,

    #[arg(long)]
    timeout: GoDuration,

    /// Only tell whether the nodes can do without the agent.
    #[arg(long)]
    check: bool,

    /// The agent's arguments, which reach the cleaning pods by way of this pod's spec.
    #[arg(last = true)]
    agent_arguments: Vec<String>,
}

impl CleanNodes {
    pub fn run(self) -> Result<()> {
        block_on(async {
            let api = &Api::inside(&self.api_server)?;
            let own = api.local::<Pod>().get(&self.own_pod).await?.and_then(|pod| pod.spec);
            let (own, nodes) = (own.context("this pod is gone")?, api.nodes("").await?);
            let kube_proxy = KubeProxy::find(api).await?;
            if self.check {
                return kube_proxy
                    .daemon_set()
                    .map_or(Ok(()), |set| ensure_kube_proxy_runs(set, &nodes));
            }
            clean(api, own, &served(api, nodes, &kube_proxy).await?, self.timeout.0, async |_| {
                Ok(())
            })
            .await
        })
    }
}

/// Leaves out the nodes that need no proxy and run no agent, such as virtual ones.
async fn served(api: &Api, mut nodes: Vec<Node>, kube_proxy: &KubeProxy) -> Result<Vec<Node>> {
    let agents =
        api.local::<Pod>().list(&format!("{NAME_LABEL}={NAME}"), "status.phase=Running").await?;
    let with_agent = BTreeSet::from_iter(agents.into_iter().filter_map(|pod| pod.spec?.node_name));
    nodes.retain(|node| kube_proxy.is_for(node) || with_agent.contains(&node.name_any()));
    Ok(nodes)
}

fn ensure_kube_proxy_runs(kube_proxy: &DaemonSet, nodes: &[Node]) -> Result<()> {
    let lacks_it = |node: &&Node| !Reach::of(kube_proxy).includes(Stage::of(node));
    let node = nodes.iter().find(lacks_it).map(ResourceExt::name_any);
    ensure!(
        node.is_none(),
        "{} would have no proxy at all; run `proxy-agent migrate --back` first",
        Printable(&node.unwrap_or_default())
    );
    Ok(())
}

pub fn pod_template(installed: Option<&DaemonSet>, image: Option<&str>) -> PodSpec {
    let bare = || critical_pod(Container { image: Some(IMAGE.into()), ..Container::default() });
    let mut pod = installed.and_then(pod_of).cloned().unwrap_or_else(bare);
    if let Some(image) = image {
        pod.containers.iter_mut().for_each(|container| container.image = Some(image.into()));
    }
    pod
}

async fn delete_objects(api: &Api) -> Result<()> {
    async fn delete<K: Object>(objects: Objects<'_, K>) -> Result<()> {
        if objects.delete(NAME).await? {
            tell(&format!("deleted {} {NAME}", K::kind(&())));
        }
        Ok(())
    }
    guard::delete(api).await?;
    reader::delete(api).await?;
    delete(api.local::<DaemonSet>()).await?;
    delete(api.local::<ConfigMap>()).await?;
    delete(api.global::<ClusterRoleBinding>()).await?;
    delete(api.global::<ClusterRole>()).await?;
    delete(api.local::<ServiceAccount>()).await
}

pub fn is_agent(pod: &Pod) -> bool {
    pod.labels().get(NAME_LABEL).is_some_and(|it| it == NAME)
}

/// Waits until a node's agent has stopped, and removes what it left.
pub async fn clean_node(node_pods: &NodePods<'_>, node: &str) -> Result<()> {
    retry_until(node_pods.patience, async || {
        ensure!(node_pods.pods.find(node, is_agent).is_none(), "its agent has not stopped");
        Ok(())
    })
    .await?;
    node_pods.agent(node, &["--cleanup"]).await
}

/// One node's failure stops no other.
async fn clean(
    api: &Api,
    agent: PodSpec,
    nodes: &[Node],
    patience: Duration,
    afterwards: impl AsyncFn(&Node) -> Result<()>,
) -> Result<()> {
    let image = image_of(&agent).unwrap_or(IMAGE).to_owned();
    let pods = Pods::of_agent(api).await?;
    let node_pods = NodePods::new(api, &pods, agent, patience);
    let attempt = async |node: &Node| {
        ensure!(status::is_node_ready(node), "the node is not ready");
        clean_node(&node_pods, &node.name_any()).await?;
        tell(&format!("cleaned node {}", node.name_any()));
        afterwards(node).await
    };
    let line = async |node: &Node| match attempt(node).await {
        Ok(()) => String::new(),
        Err(error) => format!("  {}: {error:#}\n", Printable(&node.name_any())),
    };
    node_pods
        .supervise(async {
            let left: String =
                stream::iter(nodes).map(|node| line(node)).buffered(AT_ONCE).collect().await;
            ensure!(
                left.is_empty(),
                "these nodes were not cleaned, and may go on serving Services as they were:\n{left}\
                 Run `proxy-agent uninstall --image {}` again, or on each node run \
                 `proxy-agent --cleanup` or reboot",
                Printable(&image)
            );
            Ok(())
        })
        .await
}
