//! `kubectl ebpf-proxy`: the commands that read a node's maps, asked of a cluster by names.

mod access;
mod call;
mod kubectl;
mod relay;
mod survey;

use std::{
    env,
    io::{self, BufWriter, Write},
    path::Path,
};

use anyhow::{Context, Result, bail};
use clap::{Arg, ArgMatches, Command, Subcommand, value_parser};

use self::{access::Access, call::Call, kubectl::Kubectl};
use super::inspect;

/// kubectl runs the program of this name for `kubectl ebpf-proxy`.
const PROGRAM: &str = "kubectl-ebpf_proxy";

const EXAMPLES: &str = "\
Examples:
  kubectl ebpf-proxy backends --failing
      Find the backends that fail, on all nodes
  kubectl ebpf-proxy explain svc/web --from pod/client --probe
      Tell what a pod's node does with its connections to a Service, and try each backend
  kubectl ebpf-proxy trace svc/web --from pod/client
      Follow those connections
  kubectl ebpf-proxy trace svc/web
      Follow the Service's connections on all nodes";

pub fn is_called() -> bool {
    env::args_os().next().is_some_and(|path| Path::new(&path).ends_with(PROGRAM))
}

/// The agent's own commands, and what it takes to find the agent.
pub fn command() -> Command {
    let option = |name: &'static str, value: &'static str, help: &'static str| {
        Arg::new(name).long(name).value_name(value).help(help)
    };
    let from = option("from", "pod/NAME", "The client. Its node is asked");
    let namespace =
        option("namespace", "NAMESPACE", "The namespace of svc/NAME and pod/NAME").short('n');
    inspect::Command::augment_subcommands(Command::new(PROGRAM))
        .bin_name("kubectl ebpf-proxy")
        .about("Ask the kube-ebpf-proxy agents of a cluster what their nodes do")
        .version(env!("CARGO_PKG_VERSION"))
        .after_help(EXAMPLES)
        .arg_required_else_help(true)
        .subcommand_required(true)
        .args([
            option("node", "NAME", "Ask this node").global(true),
            option("selector", "LABELS", "Ask the nodes with these labels").short('l').global(true),
            option("kubeconfig", "FILE", "As for kubectl").global(true),
            option("context", "NAME", "As for kubectl").global(true),
            namespace.global(true),
        ])
        .mut_subcommands(|command| match command.get_name() {
            "explain" => command.mut_arg("from", |arg| {
                let help = "The client. A pod's node is asked [default: the node]";
                arg.value_parser(value_parser!(String)).value_name("pod/NAME|IP").help(help)
            }),
            "flows" | "trace" => command.arg(from.clone()),
            _ => command,
        })
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let (name, given) = matches.subcommand().context("name a command")?;
    let kubectl = Kubectl::new(given);
    let call =
        Call::new(command().find_subcommand(name).context("no such command")?, given, &kubectl)?;
    let namespace = kubectl.agents_namespace();
    let mut agents = kubectl.agents(&namespace, call.node.as_deref())?;
    let labels = given.get_one::<String>("selector");
    if let Some(labels) = labels {
        let chosen = kubectl.nodes(labels)?;
        agents.retain(|agent| chosen.contains(&agent.node));
    }
    match (&call.node, &agents[..]) {
        (None, []) if labels.is_some() => bail!("no agent runs on a node with these labels"),
        (None, []) => bail!("no agent runs in {namespace}; install it with `proxy-agent migrate`"),
        (Some(node), []) => {
            bail!("no agent runs on a node {node:?}; `kubectl ebpf-proxy status` lists the nodes")
        }
        (_, [_, _, ..]) if matches!(name, "flows" | "check" | "has-backend") => {
            bail!("{name} is of one node: give --node NAME, or for flows --from pod/NAME")
        }
        _ => {}
    }
    let (access, out) = (&Access::choose(&kubectl, &namespace)?, &mut BufWriter::new(io::stdout()));
    let outcome = match (name, &call.node) {
        ("status", None) => {
            let nodes = kubectl.nodes(labels.map_or("", String::as_str))?;
            survey::status(access, &nodes, &agents, &call, out)
        }
        ("backends", _) => survey::backends(access, &agents, &call, out),
        ("trace", None) => relay::traces(access, &agents, &call),
        _ => relay::one(access, &agents[0], &call),
    };
    outcome.and(Ok(out.flush()?))
}

#[cfg(test)]
#[test]
fn the_plugins_flags_fit_those_of_the_commands() {
    command().debug_assert();
}
