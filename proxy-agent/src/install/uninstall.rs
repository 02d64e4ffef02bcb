//! Deletes the objects, and cleans each node with a pod of its own once its agent has stopped.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, bail};
use clap::builder::NonEmptyStringValueParser;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    api::Api,
    block_on,
    objects::{CLEANUP, IMAGE, Kind, NAME, NAME_LABEL, NAMESPACE, cleanup_pod},
    tell,
};
use crate::{duration::GoDuration, printable::Printable};

const POLL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Uninstall {
    /// The administrator's credentials [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The image that cleans the nodes [default: the installed one, or else this version's]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    image: Option<String>,

    /// Give up on the remaining nodes when none has made progress for this long
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: GoDuration,
}

impl Uninstall {
    pub fn run(self) -> Result<()> {
        block_on(async {
            let api = Api::connect(self.kubeconfig.as_deref()).await?;
            let daemon_set = api.get(&Kind::DaemonSet.path(NAME)).await?;
            let agent = &daemon_set["spec"]["template"]["spec"];
            let installed = agent["containers"][0]["image"].as_str();
            let image = self.image.as_deref().or(installed).unwrap_or(IMAGE);
            let nodes = api.list("/api/v1/nodes?labelSelector=kubernetes.io/os%3Dlinux").await?;

            for kind in Kind::ALL.into_iter().rev() {
                if api.delete(&kind.path(NAME)).await? {
                    tell(&format!("deleted {kind:?} {NAME}"));
                }
            }
            let mut cleanup = Cleanup::new(&nodes);
            let GoDuration(patience) = self.timeout;
            let outcome = cleanup.run(&api, |node| cleanup_pod(node, image, agent), patience).await;
            // One that started later would take the dataplane from a new installation.
            let removal = api.delete(&format!("{}&gracePeriodSeconds=0", pods(CLEANUP))).await;
            outcome.and(removal)?;
            cleanup.verdict(image)
        })
    }
}

fn pod_collection() -> String {
    format!("/api/v1/namespaces/{NAMESPACE}/pods")
}

fn pods(name: &str) -> String {
    format!("{}?labelSelector={NAME_LABEL}%3D{name}", pod_collection())
}

fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

enum Stage {
    AgentStopping,
    Cleaning { pod: String, status: String },
    Clean,
    Failed(String),
}

/// The stage of each node.
struct Cleanup(BTreeMap<String, Stage>);

impl Cleanup {
    fn new(nodes: &[Value]) -> Self {
        let start = |node: &Value| {
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            let stage = match conditions.any(|it| it["type"] == "Ready" && it["status"] == "True") {
                true => Stage::AgentStopping,
                false => Stage::Failed("the node is not ready".into()),
            };
            (text(node, "/metadata/name").into(), stage)
        };
        Self(nodes.iter().map(start).collect())
    }

    async fn run(
        &mut self,
        api: &Api,
        pod_for: impl Fn(&str) -> Value,
        patience: Duration,
    ) -> Result<()> {
        let mut last_progress = Instant::now();
        while self.0.values().any(|stage| !matches!(stage, Stage::Clean | Stage::Failed(_)))
            && last_progress.elapsed() <= patience
        {
            sleep(POLL).await;
            let (agents, cleaners) =
                (api.list(&pods(NAME)).await?, api.list(&pods(CLEANUP)).await?);
            let busy: HashSet<_> = agents.iter().map(|pod| text(pod, "/spec/nodeName")).collect();
            let cleaners: HashMap<_, _> =
                cleaners.iter().map(|pod| (text(pod, "/metadata/name"), pod)).collect();
            for (node, stage) in &mut self.0 {
                *stage = match stage {
                    Stage::AgentStopping if !busy.contains(node.as_str()) => {
                        match api.create(&pod_collection(), &pod_for(node)).await {
                            Ok(pod) => Stage::Cleaning {
                                pod: text(&pod, "/metadata/name").into(),
                                status: account(&pod),
                            },
                            Err(error) => Stage::Failed(format!("{error:#}")),
                        }
                    }
                    Stage::Cleaning { pod, status } => match cleaners.get(pod.as_str()) {
                        None => Stage::Failed(format!("the pod {pod} was deleted")),
                        Some(pod) if pod["status"]["phase"] == "Failed" => {
                            Stage::Failed(account(pod))
                        }
                        Some(pod) if pod["status"]["phase"] == "Succeeded" => {
                            tell(&format!("cleaned node {node}"));
                            Stage::Clean
                        }
                        Some(pod) => {
                            *status = account(pod);
                            continue;
                        }
                    },
                    _ => continue,
                };
                last_progress = Instant::now();
            }
        }
        Ok(())
    }

    fn verdict(&self, image: &str) -> Result<()> {
        let line = |(node, stage): (&String, &Stage)| {
            let cause = match stage {
                Stage::Clean => return None,
                Stage::AgentStopping => "its agent has not stopped",
                Stage::Cleaning { status: cause, .. } | Stage::Failed(cause) => cause,
            };
            Some(format!("  {}: {}\n", Printable(node), Printable(cause)))
        };
        let left: String = self.0.iter().filter_map(line).collect();
        if !left.is_empty() {
            bail!(
                "these nodes were not cleaned, and may go on serving Services as they were:\n{left}\
                 Run `proxy-agent uninstall --image {}` again, or on each node run \
                 `proxy-agent --cleanup` or reboot",
                Printable(image)
            );
        }
        Ok(())
    }
}

/// Why a pod has not succeeded, in the kubelet's words.
fn account(pod: &Value) -> String {
    let messages = [
        "/status/containerStatuses/0/state/terminated/message",
        "/status/containerStatuses/0/state/waiting/message",
        "/status/containerStatuses/0/state/waiting/reason",
        "/status/message",
    ];
    let message = messages.map(|at| text(pod, at).trim()).into_iter().find(|it| !it.is_empty());
    format!("its cleanup pod is {} ({})", text(pod, "/status/phase"), message.unwrap_or("no news"))
}
