//! From the plugin's command line to the agent's, and the node to run it on.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Command, FromArgMatches, parser::ValueSource};

use super::kubectl::Kubectl;
use crate::commands::inspect::{
    name::Name,
    output::{Output, joined},
};

pub struct Call {
    pub node: Option<String>,
    pub output: Output,
    /// After how many events a trace ends, on all nodes together.
    pub count: Option<u64>,
    /// The agent's arguments, without the output's format.
    words: Vec<String>,
}

impl Call {
    pub fn new(command: &Command, given: &ArgMatches, kubectl: &Kubectl) -> Result<Self> {
        let has = |id| given.try_contains_id(id).unwrap_or(false);
        let mut call = Self {
            node: given.get_one("node").cloned(),
            output: if has("format") {
                Output::from_arg_matches(given)?
            } else {
                Output::default()
            },
            count: given.try_get_one("count").ok().flatten().copied(),
            words: vec![command.get_name().into()],
        };
        // A trace whose kubectl has gone would otherwise run on for ever.
        if command.get_name() == "trace" && !has("timeout") {
            call.words.push("--timeout=1h".into());
        }
        for arg in command.get_arguments() {
            let id = arg.get_id().as_str();
            if given.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            for value in given.get_raw(id).into_iter().flatten() {
                let value = value.to_str().with_context(|| format!("{value:?} is not text"))?;
                let word = match arg.get_long() {
                    None => qualify(value, kubectl)?,
                    Some("output") => continue,
                    // The namespace is then that of the pod or of the name, and filters nothing.
                    Some("namespace") if has("from") || has("name") => continue,
                    Some("from") if command.get_name() == "explain" => {
                        format!("--from={}", call.locate(value, kubectl)?)
                    }
                    Some("from") => format!("--address={}", call.locate(value, kubectl)?),
                    Some(flag) if arg.get_action().takes_values() => format!("--{flag}={value}"),
                    Some(flag) => format!("--{flag}"),
                };
                call.words.push(word);
            }
        }
        Ok(call)
    }

    pub fn words(&self) -> Vec<&str> {
        self.words_for(self.output.is_json())
    }

    pub fn words_for(&self, json: bool) -> Vec<&str> {
        self.words.iter().map(String::as_str).chain(json.then_some("--output=json")).collect()
    }

    /// A client's addresses. A pod's node becomes the one to ask, unless another was named.
    fn locate(&mut self, client: &str, kubectl: &Kubectl) -> Result<String> {
        if client.parse::<IpAddr>().is_ok() {
            return Ok(client.into());
        }
        let name = client.split_once('/').filter(|(kind, _)| ["pod", "pods", "po"].contains(kind));
        let (_, name) =
            name.with_context(|| format!("--from {client:?}: write pod/NAME, or an address"))?;
        let pod = kubectl.pod(name)?;
        let ips = pod.status.and_then(|status| status.pod_ips).unwrap_or_default();
        ensure!(!ips.is_empty(), "the pod {name} has no address yet; wait until it runs");
        self.node = self.node.take().or(pod.spec.and_then(|spec| spec.node_name));
        Ok(joined(ips.iter().map(|it| &it.ip)))
    }
}

/// Gives `svc/web` and `web` the namespace that kubectl would.
fn qualify(destination: &str, kubectl: &Kubectl) -> Result<String> {
    let Ok(mut name) = destination.parse::<Name>() else { return Ok(destination.into()) };
    if name.namespace.as_deref().is_none_or(|it| ["svc", "service", "services"].contains(&it)) {
        name.namespace = Some(kubectl.namespace()?);
    }
    Ok(name.to_string())
}
