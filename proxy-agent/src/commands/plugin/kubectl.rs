//! The cluster, through the user's own kubectl, with all its ways to log in.

use std::{
    collections::BTreeMap,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::ArgMatches;
use k8s_openapi::api::core::v1::Pod;
use serde::de::DeserializeOwned;

use crate::{
    commands::install::{AGENT, NAME, NAME_LABEL, NAMESPACE},
    util::printable::Printable,
};

const MISSING: &str = "cannot run kubectl; put it in the PATH";

pub struct Kubectl {
    flags: Vec<String>,
    namespace: Option<String>,
}

/// The pod in which a node's agent runs.
pub struct Agent {
    pub node: String,
    pod: String,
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

    pub fn nodes(&self) -> Result<Vec<String>> {
        let names = self.text(&["get", "nodes", "--output=jsonpath={.items[*].metadata.name}"])?;
        Ok(names.split_whitespace().map(Into::into).collect())
    }

    /// The agents, sorted by node. If kube-proxy's DaemonSet runs our image, its pods count too.
    pub fn agents(&self, node: Option<&str>) -> Result<Vec<Agent>> {
        const COLUMNS: &str = r#"--output=jsonpath={range .items[*]}{.spec.nodeName} {.metadata.name} {.metadata.ownerReferences[0].kind} {.spec.containers[0].image}{"\n"}{end}"#;
        let on_node = node.map(|node| format!(",spec.nodeName={node}")).unwrap_or_default();
        let running = format!("--field-selector=status.phase=Running{on_node}");
        let mut pods = BTreeMap::new();
        for (label, may_be_kube_proxy) in
            [("k8s-app=kube-proxy".into(), true), (format!("{NAME_LABEL}={NAME}"), false)]
        {
            for line in self
                .text(&["get", "pods", "-n", NAMESPACE, "-l", &label, &running, COLUMNS])?
                .lines()
            {
                if let [node, pod, "DaemonSet", image] = Vec::from_iter(line.split(' '))[..]
                    && !(may_be_kube_proxy && is_kube_proxy(image))
                {
                    pods.insert(node.to_owned(), pod.to_owned());
                }
            }
        }
        Ok(pods.into_iter().map(|(node, pod)| Agent { node, pod }).collect())
    }

    /// Returns an agent's JSON answer, and its standard error.
    pub fn ask<T: DeserializeOwned>(&self, agent: &Agent, words: &[&str]) -> Result<(T, String)> {
        let (json, remarks) = self.output(&agent.exec(&["--request-timeout=30s"], words))?;
        Ok((
            serde_json::from_str(&json)
                .context("its answer is unreadable; use the plugin of its release")?,
            remarks,
        ))
    }

    /// Replaces this process with `kubectl exec`, whose output and exit status become ours.
    pub fn hand_over(&self, agent: &Agent, words: &[&str]) -> Result<()> {
        Err(self.command(&agent.exec(&[], words)).exec()).context(MISSING)
    }

    fn json<T: DeserializeOwned>(&self, words: &[&str]) -> Result<T> {
        serde_json::from_str(&self.text(words)?).context("kubectl's answer is unreadable")
    }

    fn text(&self, words: &[&str]) -> Result<String> {
        Ok(self.output(words)?.0)
    }

    fn output(&self, words: &[&str]) -> Result<(String, String)> {
        let output = self.command(words).stdin(Stdio::inherit()).output().context(MISSING)?;
        let [text, remarks] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        ensure!(output.status.success(), "{}", Printable(&remarks.trim().replace('\n', "; ")));
        Ok((text, remarks))
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.args(&self.flags).args(words);
        command
    }
}

impl Agent {
    fn exec<'a>(&'a self, flags: &[&'a str], words: &[&'a str]) -> Vec<&'a str> {
        [&["exec", "--quiet", "-n", NAMESPACE, &self.pod], flags, &["--", AGENT], words].concat()
    }
}

fn is_kube_proxy(image: &str) -> bool {
    image.rsplit('/').next().is_some_and(|name| name.starts_with("kube-proxy"))
}
