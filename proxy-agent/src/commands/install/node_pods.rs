//! Runs a command on a node, in a pod that is gone afterwards.

use std::{collections::BTreeMap, fmt, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use k8s_openapi::{
    api::core::v1::{Container, EnvVar, Pod, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    api::{Api, retry_until},
    kube_proxy::KUBE_PROXY,
    objects::{AGENT, NAME_LABEL, texts},
    pods::{Mounted, Privilege, critical_pod, proxy_of, words_of},
    status,
    watch::Pods,
};
use crate::{host::cni, options::Options, util::duration::GoDuration};

const NODE_STEP: &str = "kube-ebpf-proxy-errand";
const RUN_LABEL: &str = "kube-ebpf-proxy.io/run";

/// The kubelet has not admitted a pod, as when its node is full.
#[derive(Debug)]
pub struct Rejected(String);

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Rejected {}

pub struct NodePods<'a> {
    api: &'a Api,
    pub pods: &'a Pods,
    /// The spec of the agents' pods. The pods of node steps copy its image, pull settings and options.
    agent: PodSpec,
    /// Tells this process's pods from another's.
    run: String,
    pub patience: Duration,
}

impl<'a> NodePods<'a> {
    pub fn new(api: &'a Api, pods: &'a Pods, agent: PodSpec, patience: Duration) -> Self {
        Self { api, pods, agent, run: fastrand::u32(..).to_string(), patience }
    }

    /// Runs `work` and leaves no pod behind, even on Ctrl-C. A pod that started late could undo
    /// later steps.
    pub async fn supervise(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let outcome = tokio::select! {
            outcome = work => Some(outcome),
            _ = interrupt.recv() => None,
            _ = terminate.recv() => None,
        };
        let removal = self.api.local::<Pod>().purge(&format!("{RUN_LABEL}={}", self.run)).await;
        outcome.context("interrupted; the same command goes on from here")?.and(removal)
    }

    /// Runs the agent's binary, with the agent's privileges.
    pub async fn agent(&self, node: &str, arguments: &[&str]) -> Result<()> {
        succeeded(&*self.start(node, self.agent_pod(arguments)?).await?)
    }

    /// Returns the report of `errand audit`. Unless it `may_evict`, a full node rejects its pod.
    pub async fn audit(&self, node: &str, may_evict: bool) -> Result<String> {
        // Without a type, since some distributions keep that folder elsewhere.
        let cni = Mounted::from_host("cni", cni::FOLDER, None).read_only();
        let mut spec = self.privilege()?.agent_pod(self.container(&["errand", "audit"])?, [cni]);
        spec.priority_class_name.take_if(|_| !may_evict);
        let pod = self.start_beside_others(node, spec).await?;
        succeeded(&pod)?;
        status::last_words(&pod).map(Into::into).with_context(|| status::account(&pod))
    }

    /// Runs one of the steps in [`crate::commands::node_step`].
    pub async fn step(&self, node: &str, step: &[&str]) -> Result<()> {
        self.agent(node, &[&["errand", &self.timeout_flag()], step].concat()).await
    }

    /// Connects to `service` from an ordinary pod on the node.
    pub async fn probe(&self, node: &str, service: SocketAddr) -> Result<()> {
        let container =
            self.container(&["errand", &self.timeout_flag(), "probe", &service.to_string()])?;
        succeeded(&*self.start(node, critical_pod(container)).await?)
    }

    pub async fn remove_rules(
        &self,
        node: &str,
        image: &str,
        kube_proxy: Option<&PodSpec>,
    ) -> Result<()> {
        let container = Container {
            image: Some(image.into()),
            image_pull_policy: Some("IfNotPresent".into()),
            command: Some(texts(&[KUBE_PROXY, "--cleanup"])),
            ..Container::default()
        };
        let volumes = [
            Mounted::from_host("lock", "/run/xtables.lock", Some("FileOrCreate")),
            Mounted::from_host("modules", "/lib/modules", None).read_only(),
        ];
        let image_pull_secrets = kube_proxy.and_then(|pod| pod.image_pull_secrets.clone());
        succeeded(
            &*self
                .start(
                    node,
                    PodSpec { image_pull_secrets, ..Privilege::Full.host_pod(container, volumes) },
                )
                .await?,
        )
    }

    fn timeout_flag(&self) -> String {
        format!("--timeout={}", GoDuration(self.patience))
    }

    fn agent_pod(&self, arguments: &[&str]) -> Result<PodSpec> {
        Ok(self.privilege()?.agent_pod(self.container(arguments)?, []))
    }

    fn privilege(&self) -> Result<Privilege> {
        self.agents_container().map(Privilege::of)
    }

    fn agents_container(&self) -> Result<&Container> {
        proxy_of(&self.agent).context("the agent's pod has no container")
    }

    fn container(&self, arguments: &[&str]) -> Result<Container> {
        let agent = self.agents_container()?;
        Ok(Container {
            image: agent.image.clone(),
            image_pull_policy: agent.image_pull_policy.clone(),
            command: Some(texts(&[&[AGENT], arguments].concat())),
            env: Some(
                agent.env.iter().flatten().cloned().chain(options_as_variables(agent)).collect(),
            ),
            env_from: agent.env_from.clone(),
            ..Container::default()
        })
    }

    /// For a step that changes the node. A pod that a killed run has left could undo it.
    async fn start(&self, node: &str, spec: PodSpec) -> Result<Arc<Pod>> {
        let is_stale =
            |pod: &Arc<Pod>| pod.labels().get(RUN_LABEL).is_some_and(|run| *run != self.run);
        for stale in self.pods.on(node).filter(is_stale) {
            self.api.local::<Pod>().delete_at_once(&stale.name_any()).await?;
        }
        self.start_beside_others(node, spec).await
    }

    /// Returns the pod once it has ended, and deletes it.
    async fn start_beside_others(&self, node: &str, spec: PodSpec) -> Result<Arc<Pod>> {
        // A node step may itself wait for the timeout twice.
        let (pods, patience) = (self.api.local::<Pod>(), 3 * self.patience);
        let metadata = ObjectMeta {
            generate_name: Some(format!("{NODE_STEP}-")),
            labels: Some(
                [(NAME_LABEL.into(), NODE_STEP.into()), (RUN_LABEL.into(), self.run.clone())]
                    .into(),
            ),
            ..ObjectMeta::default()
        };
        let spec = PodSpec {
            node_name: Some(node.into()),
            restart_policy: Some("Never".into()),
            automount_service_account_token: Some(false),
            // The deadline ends the pod even if this process is killed.
            active_deadline_seconds: Some(
                patience.as_secs().clamp(1, i32::MAX as u64).cast_signed(),
            ),
            image_pull_secrets: Some(
                [&spec, &self.agent]
                    .into_iter()
                    .flat_map(|it| &it.image_pull_secrets)
                    .flatten()
                    .map(|it| (&it.name, it.clone()))
                    .collect::<BTreeMap<_, _>>()
                    .into_values()
                    .collect(),
            ),
            ..spec
        };
        let name = pods.create(&Pod { metadata, spec: Some(spec), status: None }).await?.name_any();
        let reaches = async |phases: &[&str]| {
            let pod = self.pods.find(node, |pod| pod.name_any() == name);
            let pod = pod.with_context(|| format!("the pod {name} was deleted"))?;
            ensure!(phases.contains(&status::phase(&pod)), status::account(&pod));
            Ok(pod)
        };
        retry_until(self.patience, async || reaches(&["Running", "Succeeded", "Failed"]).await)
            .await?;
        let pod = retry_until(patience, async || reaches(&["Succeeded", "Failed"]).await).await?;
        pods.delete_at_once(&name).await?;
        Ok(pod)
    }
}

fn succeeded(pod: &Pod) -> Result<()> {
    match status::phase(pod) {
        "Succeeded" => Ok(()),
        _ if status::is_rejected(pod) => bail!(Rejected(status::account(pod))),
        _ => bail!(status::account(pod)),
    }
}

/// Passes the agent's options as variables, which every command reads. Not every one takes the flags.
fn options_as_variables(agent: &Container) -> Vec<EnvVar> {
    let (known, mut words) = (Options::augment_args(clap::Command::new("")), words_of(agent));
    let mut variables = Vec::new();
    while let Some(word) = words.next() {
        let (flag, value) =
            word.split_once('=').map_or((word, None), |(flag, it)| (flag, Some(it)));
        let flag = flag.replace('_', "-");
        let option = known.get_arguments().find(|it| it.get_long() == flag.strip_prefix("--"));
        let Some((option, name)) = option.and_then(|it| Some((it, it.get_env()?.to_str()?))) else {
            continue;
        };
        let value = value.or_else(|| {
            if option.get_action().takes_values() { words.next() } else { Some("true") }
        });
        variables.push(EnvVar {
            name: name.into(),
            value: value.map(Into::into),
            value_from: None,
        });
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_step_gets_the_agents_own_options() {
        let args = texts(&["--v=2", "--nat=bpf", "--fast-path", "--pin_dir", "/sys/fs/bpf/a"]);
        let variables =
            options_as_variables(&Container { args: Some(args), ..Container::default() });
        let pairs = Vec::from_iter(
            variables.into_iter().map(|it| format!("{}={}", it.name, it.value.unwrap())),
        );
        let expected = ["NAT=bpf", "FAST_PATH=true", "PIN_DIR=/sys/fs/bpf/a"];
        assert_eq!(pairs, expected.map(|it| format!("KUBE_EBPF_PROXY_{it}")));
    }
}
