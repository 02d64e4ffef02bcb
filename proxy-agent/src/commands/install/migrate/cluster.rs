//! What a migration knows of the whole cluster, and does for it before the first node and after the last.

use std::{cell::Cell, net::SocketAddr, sync::Arc};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, PodSpec},
};
use kube::ResourceExt;

use super::{options::Migrate, state::NodeState};
use crate::commands::install::{
    adopt::{Existing, pull_secrets},
    api::{Api, retry_until},
    apply, guard,
    kube_proxy::{self, KubeProxy},
    objects::{NAME, Settings},
    placement::{LABEL, Reach, Scope, Stage, pod_of},
    pods::{image_of, tolerate_all},
    preflight, scheduling, status, tell,
    uninstall::{is_agent, pod_template},
    watch::{Nodes, Pods},
};

const LABELS_AT_ONCE: usize = 20;

pub struct Cluster<'a> {
    pub api: &'a Api,
    pub options: &'a Migrate,
    pub nodes: Nodes,
    pub pods: Pods,
    pub kube_proxy: KubeProxy,
    /// The spec of kube-proxy's pods, with the pull secrets of their ServiceAccount.
    pub kube_proxys_pod: Option<PodSpec>,
    /// Whether kube-proxy's DaemonSet runs our image.
    pub is_swapped: bool,
    /// The image of a DaemonSet's kube-proxy, or the one on the command line.
    pub kube_proxy_image: Option<String>,
    /// The spec of the agents' pods.
    pub agent: PodSpec,
    /// The API server's own Service, which every cluster has.
    pub service: SocketAddr,
    /// Where kube-proxy's DaemonSet runs by now, if there is one.
    reach: Cell<Option<Reach>>,
    /// Whether this run has changed which proxy new nodes get.
    has_concluded: Cell<bool>,
    /// What is to be installed, if anything.
    settings: Option<Settings>,
}

impl<'a> Cluster<'a> {
    pub async fn read(api: &'a Api, options: &'a Migrate) -> Result<Self> {
        let (kube_proxy, image) = (KubeProxy::find(api).await?, options.choices.image.as_deref());
        let (existing, is_swapped) =
            (Existing::read(api, &kube_proxy).await?, kube_proxy.is_swapped(image));
        let installed =
            if is_swapped { kube_proxy.daemon_set() } else { existing.daemon_set.as_ref() };
        ensure!(
            !options.back || (installed.is_some() && !is_swapped),
            "there is no DaemonSet {NAME} to move from. To undo an image swap, set kube-proxy's image \
             again, and then run `proxy-agent uninstall --image IMAGE`"
        );
        let installs =
            !options.back && !is_swapped && (installed.is_none() || !options.choices.are_empty());
        let settings = installs.then(|| existing.settings(&options.choices)).transpose()?;
        let mut agent = match &settings {
            Some(settings) => {
                preflight::check(api, settings).await?;
                settings.agent_pod()
            }
            None => pod_template(installed, image),
        };
        // The installed options count, since installing again keeps them.
        if settings.is_some()
            && let Some(installed) = installed.and_then(pod_of)
        {
            for (new, old) in agent.containers.iter_mut().zip(&installed.containers) {
                (new.args, new.env) = (old.args.clone(), old.env.clone());
            }
        }
        let kube_proxys_pod = existing.kube_proxy.as_ref().map(|it| it.pod.clone());
        let inherited = kube_proxys_pod
            .as_ref()
            .filter(|_| is_swapped)
            .and_then(|it| it.image_pull_secrets.clone());
        agent.image_pull_secrets = pull_secrets(&options.choices.image_pull_secret)
            .or(agent.image_pull_secrets)
            .or(inherited);
        let kube_proxy_image = match options.kube_proxy_image.clone() {
            None if is_swapped => kube_proxy::earlier_image(api, image).await?,
            None => {
                kube_proxy.daemon_set().and(kube_proxy.pod()).and_then(image_of).map(String::from)
            }
            given => given,
        };
        Ok(Self {
            api,
            options,
            nodes: Nodes::watch(api).await?,
            pods: Pods::of_both_proxies(api).await?,
            reach: kube_proxy.daemon_set().map(Reach::of).into(),
            has_concluded: false.into(),
            kube_proxy,
            kube_proxys_pod,
            is_swapped,
            kube_proxy_image,
            agent,
            service: preflight::api_service(api).await?,
            settings,
        })
    }

    /// The nodes that match the selector and need a proxy, as they are now.
    pub fn chosen(&self) -> Vec<Arc<Node>> {
        let mut nodes = self.in_need();
        nodes
            .retain(|node| self.options.target.selector.as_ref().is_none_or(|it| it.matches(node)));
        nodes
    }

    fn in_need(&self) -> Vec<Arc<Node>> {
        let mut nodes = self.nodes.all();
        nodes.retain(|node| self.kube_proxy.is_for(node) || self.state(node).is_agent_ready);
        nodes
    }

    pub fn state(&self, node: &Node) -> NodeState {
        let (name, stage) = (node.name_any(), Stage::of(node));
        let agents = Vec::from_iter(self.pods.on(&name).filter(|pod| is_agent(pod)));
        NodeState {
            stage,
            has_agent: !agents.is_empty()
                || (stage.is_none() && self.reach.get() == Some(Reach::OnlyIfAsked)),
            is_agent_ready: agents.iter().any(|pod| status::is_ready(pod)),
            has_kube_proxy: self.pods.find(&name, kube_proxy::is_pod).is_some()
                || self.reach.get().is_some_and(|reach| reach.includes(stage)),
            is_in_doubt: stage.is_none() && self.has_concluded.get(),
        }
    }

    /// kube-proxy's DaemonSet, if its affinity has yet to follow the nodes' label.
    fn unplaced_kube_proxy(&self) -> Option<&DaemonSet> {
        let is_needed = !self.is_swapped && !self.options.back;
        self.kube_proxy.daemon_set().filter(|set| is_needed && Reach::of(set) == Reach::Unchanged)
    }

    /// What [`Self::prepare`] would do.
    pub fn preparations(&self) -> Vec<String> {
        let install = self
            .settings
            .as_ref()
            .map(|it| format!("install the agent, with the image {}", it.image));
        let place = self.unplaced_kube_proxy().map(|_| {
            format!(
                "have kube-proxy follow the nodes' label {LABEL}, which restarts it once on each"
            )
        });
        install.into_iter().chain(place).collect()
    }

    pub async fn prepare(&self) -> Result<()> {
        self.preparations().iter().for_each(|line| tell(line));
        if let Some(settings) = &self.settings {
            apply(self.api, settings).await?;
        }
        // The first release's DaemonSet knows nothing of the label.
        if let Some(agent) = self.api.local::<DaemonSet>().get(NAME).await? {
            scheduling::place_agent(self.api, &agent, &Scope::of(&agent)).await?;
        }
        if self.unplaced_kube_proxy().is_none() {
            return Ok(());
        }
        // If kube-proxy has come back, it must not stop on all moved nodes at once, and leave its rules.
        self.relabel(
            |stage| matches!(stage, Some(Stage::Switching | Stage::Ebpf)),
            |_| Stage::Both,
        )
        .await?;
        self.place_kube_proxy(Reach::UnlessMigrated).await
    }

    /// Makes new nodes start with the proxy that the others have got. Each node that is there keeps
    /// what it has, by a label. The inner result says why new nodes have yet to be provided for.
    pub async fn conclude(&self) -> Result<Result<()>> {
        let agent = self.api.local::<DaemonSet>().get(NAME).await?;
        let Some(agent) =
            agent.filter(|_| self.options.target.selector.is_none() && !self.is_swapped)
        else {
            return Ok(Ok(()));
        };
        if self.options.back {
            self.conclude_way_back(&agent).await.map(Ok)
        } else {
            self.conclude_way_in(&agent).await
        }
    }

    async fn conclude_way_in(&self, agent: &DaemonSet) -> Result<Result<()>> {
        let (needed, mut scope) = (self.kube_proxy.scope_to_take_over(), Scope::of(agent));
        let is_narrow = !Scope::with_node_selector(agent).covers(&needed);
        scope.widen(needed.clone());
        let can_widen = scheduling::is_installers(agent) && scope != Scope::of(agent);
        if (is_narrow && !can_widen) || !self.tolerates_as_much(agent) {
            return Ok(Err(anyhow::anyhow!(
                "new nodes still get kube-proxy, because the agent's DaemonSet leaves some out. Where it \
                 is kept, set migratedNodesOnly to false, and make its selectors and tolerations as wide as \
                 kube-proxy's. Then run this again"
            )));
        }
        if is_narrow || self.reach.get() == Some(Reach::UnlessMigrated) {
            let stage = |state: NodeState| match (state.has_agent, state.has_kube_proxy) {
                (true, false) => Stage::Ebpf,
                (false, _) if is_narrow => Stage::KubeProxy,
                _ => Stage::Both,
            };
            self.relabel(|stage| stage.is_none(), stage).await?;
            self.has_concluded.set(true);
        }
        if is_narrow {
            scheduling::place_agent(self.api, agent, &scope).await?;
            let agent = self.api.local::<DaemonSet>().get(NAME).await?;
            if !agent.is_some_and(|it| Scope::with_node_selector(&it).covers(&needed)) {
                return Ok(Err(anyhow::anyhow!(
                    "new nodes still get kube-proxy; remove the agent's nodeSelector"
                )));
            }
        }
        if self.reach.get().is_some() {
            guard::apply(self.api).await?;
        }
        self.place_kube_proxy(Reach::OnlyIfAsked).await.map(Ok)
    }

    async fn conclude_way_back(&self, agent: &DaemonSet) -> Result<()> {
        self.place_kube_proxy(Reach::Unchanged).await?;
        guard::delete(self.api).await?;
        if Scope::of(agent) == Scope::NOWHERE {
            return Ok(());
        }
        if !scheduling::is_installers(agent) {
            tell(
                "new nodes still get the agent too; set the chart's migratedNodesOnly to true, or uninstall",
            );
            return Ok(());
        }
        self.relabel(|stage| stage.is_none(), |_| Stage::Both).await?;
        self.has_concluded.set(true);
        // The policy that was deleted may still be in force for a moment.
        retry_until(self.options.timeout.0, async || {
            scheduling::place_agent(self.api, agent, &Scope::NOWHERE).await
        })
        .await?;
        self.await_controller(agent).await
    }

    fn tolerates_as_much(&self, agent: &DaemonSet) -> bool {
        let [own, needed] = [Some(agent), self.kube_proxy.daemon_set()].map(|set| {
            set.and_then(pod_of).and_then(|pod| pod.tolerations.as_deref()).unwrap_or_default()
        });
        own.contains(&tolerate_all()) || needed.iter().all(|it| own.contains(it))
    }

    /// Returns once the copies of the nodes show the new labels.
    async fn relabel(
        &self,
        is_due: impl Fn(Option<Stage>) -> bool,
        stage: impl Fn(NodeState) -> Stage,
    ) -> Result<()> {
        let nodes = self.api.nodes("").await?;
        let due =
            nodes.iter().filter(|node| is_due(Stage::of(node)) && self.kube_proxy.is_for(node));
        let label = async |name: String, stage| {
            let outcome = scheduling::set_stage(self.api, &name, Some(stage)).await;
            if outcome.is_err() && self.api.global::<Node>().get(&name).await?.is_some() {
                return outcome;
            }
            retry_until(self.options.timeout.0, async || {
                let has_it =
                    self.nodes.get(&name).is_none_or(|node| Stage::of(&node) == Some(stage));
                ensure!(has_it, "something has changed the label {LABEL} of the node {name}");
                Ok(())
            })
            .await
        };
        stream::iter(due)
            .map(|node| label(node.name_any(), stage(self.state(node))))
            .buffer_unordered(LABELS_AT_ONCE)
            .try_collect()
            .await
    }

    async fn place_kube_proxy(&self, reach: Reach) -> Result<()> {
        let current = KubeProxy::find(self.api).await?;
        let Some(set) = current.daemon_set() else { return Ok(()) };
        scheduling::place_kube_proxy(self.api, set, reach).await?;
        self.reach.set(Some(reach));
        self.await_controller(set).await
    }

    /// Returns once the DaemonSet's controller has acted on its latest change.
    async fn await_controller(&self, set: &DaemonSet) -> Result<()> {
        let name = set.name_any();
        retry_until(self.options.timeout.0, async || {
            let set = self.api.system::<DaemonSet>().get(&name).await?;
            let is_seen = |it: DaemonSet| {
                it.status.and_then(|it| it.observed_generation) >= it.metadata.generation
            };
            ensure!(set.is_none_or(is_seen), "no controller follows the DaemonSet {name}");
            Ok(())
        })
        .await
    }
}
