//! What a migration does for the whole cluster, before the first node and after the last.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod, PodSpec, Service},
};
use kube::ResourceExt;

use super::Migrate;
use crate::commands::install::{
    adopt::{Existing, is_helms},
    api::Api,
    apply,
    kube_proxy::{self, KubeProxy},
    objects::{NAME, NAME_LABEL, Settings, image_of},
    placement::{LABEL, Reach, Scope},
    scheduling, tell,
    uninstall::pod_template,
};

pub struct Cluster<'a> {
    pub api: &'a Api,
    pub kube_proxy: KubeProxy,
    /// Whether kube-proxy's DaemonSet runs our image.
    pub is_swapped: bool,
    /// The image of a DaemonSet's kube-proxy, or the one on the command line.
    pub kube_proxy_image: Option<String>,
    /// The spec of the agents' pods.
    pub agent: PodSpec,
    /// The API server's own Service, which every cluster has.
    pub service: SocketAddr,
    /// The nodes that have a pod of the agent.
    served: BTreeSet<String>,
    /// What is to be installed, if anything.
    settings: Option<Settings>,
    options: &'a Migrate,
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
        let agent = match &settings {
            Some(settings) if installed.is_none() => settings.agent_pod(),
            _ => pod_template(installed, image),
        };
        let kube_proxy_image = match options.kube_proxy_image.clone() {
            None if is_swapped => kube_proxy::earlier_image(api, image).await?,
            None => {
                kube_proxy.daemon_set().and(kube_proxy.pod()).and_then(image_of).map(String::from)
            }
            given => given,
        };
        let pods = api.local::<Pod>().list(&format!("{NAME_LABEL}={NAME}"), "").await?;
        let served = pods.into_iter().filter_map(|pod| pod.spec?.node_name).collect();
        let service = api_service(api).await?;
        Ok(Self {
            api,
            kube_proxy,
            is_swapped,
            kube_proxy_image,
            agent,
            service,
            served,
            settings,
            options,
        })
    }

    pub fn has_agent(&self, node: &Node) -> bool {
        self.served.contains(&node.name_any())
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
        match self.unplaced_kube_proxy() {
            Some(set) => scheduling::place_kube_proxy(self.api, set, Reach::UnlessMigrated).await,
            None => Ok(()),
        }
    }

    /// Once the whole cluster has moved, makes new nodes start with the same proxy as the others.
    pub async fn conclude(&self) -> Result<()> {
        let agent = self.api.local::<DaemonSet>().get(NAME).await?;
        let Some(agent) =
            agent.filter(|_| self.options.target.selector.is_none() && !self.is_swapped)
        else {
            return Ok(());
        };
        let goal = self.options.goal();
        let has_newcomers = !self.api.nodes(&format!("{LABEL}!={}", goal.name())).await?.is_empty();
        let (scope, reach) = match self.options.back {
            true => (Scope::NOWHERE, Reach::Unchanged),
            false => (Scope::everywhere(), Reach::OnlyIfAsked),
        };
        let changes_scope = Scope::of(&agent).is_everywhere() != scope.is_everywhere();
        if has_newcomers && !self.options.back {
            tell("some nodes have joined meanwhile; run the same command again");
            return Ok(());
        } else if changes_scope && is_helms(&agent) {
            let is_back = self.options.back;
            tell(&format!(
                "for new nodes, set the chart's migratedNodesOnly={is_back} and run this again"
            ));
            if !is_back {
                return Ok(());
            }
        } else if changes_scope {
            scheduling::place_agent(self.api, &agent, &scope).await?;
        }
        match KubeProxy::find(self.api).await?.daemon_set() {
            Some(set) => scheduling::place_kube_proxy(self.api, set, reach).await,
            None => Ok(()),
        }
    }
}

async fn api_service(api: &Api) -> Result<SocketAddr> {
    let service = api.within::<Service>("default").get("kubernetes").await?;
    let address = service.and_then(|service| {
        let spec = service.spec?;
        Some(SocketAddr::new(
            spec.cluster_ip?.parse().ok()?,
            spec.ports?.first()?.port.try_into().ok()?,
        ))
    });
    address.context(
        "there is no Service default/kubernetes to verify nodes with; check the API server",
    )
}
