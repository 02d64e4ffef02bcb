//! The cluster, through the user's own kubectl, with all its ways to log in.

use std::{
    collections::BTreeMap,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::ArgMatches;
use k8s_openapi::api::core::v1::Pod;
use serde::de::DeserializeOwned;

use crate::{
    commands::install::{KUBE_SYSTEM, NAME, NAME_LABEL},
    util::printable::Printable,
};

pub const MISSING: &str = "cannot run kubectl; put it in the PATH";

pub struct Kubectl {
    flags: Vec<String>,
    namespace: Option<String>,
}

/// The pod in which a node's agent runs.
pub struct Agent {
    pub node: String,
    pub namespace: String,
    pub pod: String,
}

impl Kubectl {
    pub fn new(given: &ArgMatches) -> Self {
        let flag = |name| given.get_one::<String>(name).map(|value| format!("--{name}={value}"));
        let flags = ["kubeconfig", "context"].into_iter().filter_map(flag).collect();
        Self { flags, namespace: given.get_one("namespace").cloned() }
    }

    pub fn namespace(&self) -> Result<String> {
        let of_context =
            || self.text(&["config", "view", "--minify", "--output=jsonpath={..namespace}"]);
        let namespace = self.namespace.clone().map_or_else(of_context, Ok)?;
        Ok(if namespace.is_empty() { "default".into() } else { namespace })
    }

    pub fn pod(&self, name: &str) -> Result<Pod> {
        let namespace = format!("--namespace={}", self.namespace()?);
        self.json(&["get", &format!("pod/{name}"), &namespace, "--output=json"])
    }

    pub fn nodes(&self, labels: &str) -> Result<Vec<String>> {
        let names = self.text(&[
            "get",
            "nodes",
            &format!("--selector={labels}"),
            "--output=jsonpath={.items[*].metadata.name}",
        ])?;
        Ok(names.split_whitespace().map(Into::into).collect())
    }

    /// The agent's namespace is its ServiceAccount's in the binding, which no tenant can forge.
    pub fn agents_namespace(&self) -> String {
        let named = self.text(&[
            "get",
            "clusterrolebinding",
            NAME,
            "--output=jsonpath={.subjects[0].namespace}",
        ]);
        named.ok().filter(|it| !it.is_empty()).unwrap_or(KUBE_SYSTEM.into())
    }

    /// The agents, sorted by node. If kube-proxy's DaemonSet runs our image, its pods count too.
    pub fn agents(&self, namespace: &str, node: Option<&str>) -> Result<Vec<Agent>> {
        const COLUMNS: &str = r#"--output=jsonpath={range .items[*]}{.spec.nodeName} {.metadata.name} {.metadata.ownerReferences[0].kind} {.spec.containers[0].image}{"\n"}{end}"#;
        let on_node = node.map(|node| format!(",spec.nodeName={node}")).unwrap_or_default();
        let running = format!("--field-selector=status.phase=Running{on_node}");
        let mut pods = BTreeMap::new();
        for (namespace, label, may_be_kube_proxy) in [
            (KUBE_SYSTEM, "k8s-app=kube-proxy".into(), true),
            (namespace, format!("{NAME_LABEL}={NAME}"), false),
        ] {
            for line in self
                .text(&["get", "pods", "-n", namespace, "-l", &label, &running, COLUMNS])?
                .lines()
            {
                if let [node, pod, "DaemonSet", image] = Vec::from_iter(line.split(' '))[..]
                    && !(may_be_kube_proxy && is_kube_proxy(image))
                {
                    let agent =
                        Agent { node: node.into(), namespace: namespace.into(), pod: pod.into() };
                    pods.insert(agent.node.clone(), agent);
                }
            }
        }
        Ok(pods.into_values().collect())
    }

    fn json<T: DeserializeOwned>(&self, words: &[&str]) -> Result<T> {
        serde_json::from_str(&self.text(words)?).context("kubectl's answer is unreadable")
    }

    pub fn text(&self, words: &[&str]) -> Result<String> {
        let output = self.command(words).stdin(Stdio::inherit()).output().context(MISSING)?;
        let [text, remarks] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        ensure!(output.status.success(), "{}", Printable(&remarks.trim().replace('\n', "; ")));
        Ok(text.into_owned())
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.args(&self.flags).args(words);
        command
    }
}

fn is_kube_proxy(image: &str) -> bool {
    image.rsplit('/').next().is_some_and(|name| name.starts_with("kube-proxy"))
}
