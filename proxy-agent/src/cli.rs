//! The command line. Without a subcommand, the agent runs the proxy.

use std::{
    env,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    commands::{cleanup, inspect, install, node_step, plugin},
    config::{Action, Config, Flags, arguments, variables},
    run,
    source::manifests,
    util::logging,
};

const NAME: &str = "proxy-agent";
const VERSION: &str = env!("CARGO_PKG_VERSION");

const EXAMPLES: &str = "\
Examples:
  proxy-agent migrate --image IMAGE --selector kubernetes.io/hostname=node-1
      Move one node of a cluster from kube-proxy to the agent
  proxy-agent --config /var/lib/kube-proxy/config.conf --hostname-override node-1
      Replace kube-proxy, keeping its configuration
  proxy-agent --kubeconfig ~/.kube/config --cluster-cidr 10.244.0.0/16
      Serve a cluster's Services on this node
  proxy-agent --manifests services.yaml
      Balance load on a plain Linux host, without Kubernetes
  proxy-agent explain kube-system/kube-dns:53 --from 10.244.1.7
      Tell what this node does with a client's traffic, and why
  proxy-agent --cleanup
      Remove everything that the agent left in the kernel";

/// A replacement for kube-proxy that load-balances Services with eBPF
#[derive(Debug, Parser)]
#[command(name = NAME, before_help = EXAMPLES)]
#[command(
    help_template = "{about}\n\n{before-help}{usage-heading} {usage}\n\n{all-args}{after-help}"
)]
#[command(
    after_help = "Every other flag of kube-proxy is accepted too: see docs/configuration.md."
)]
#[command(args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,

    #[command(flatten)]
    proxy: Flags,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the agent on the nodes of a cluster, or update it there
    Install(install::Install),
    /// Move nodes from kube-proxy to the agent, a few at a time, or back
    Migrate(install::Migrate),
    /// Remove the agent from a cluster or from some nodes, and clean them
    Uninstall(install::Uninstall),
    #[command(flatten)]
    Inspect(inspect::Command),
    /// Check a file or folder of manifests, without root and without serving them
    Validate(manifests::Validate),
    /// Take one step of a migration by hand, on this node
    #[command(name = "errand")]
    NodeStep(node_step::NodeStep),
    #[command(hide = true)]
    CleanNodes(install::CleanNodes),
    #[command(hide = true)]
    ReadOnly(inspect::ReadOnly),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Install(install) => install.run(),
            Self::Migrate(migrate) => migrate.run(),
            Self::NodeStep(step) => step.run(),
            Self::CleanNodes(clean) => clean.run(),
            Self::Uninstall(uninstall) => uninstall.run(),
            Self::Inspect(command) => command.run(),
            Self::ReadOnly(command) => command.run(),
            Self::Validate(validate) => validate.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), NAME, &mut script);
                // For bash, clap_complete spells a name with a hyphen in two ways that never match.
                let script =
                    String::from_utf8(script)?.replace("proxy__subcmd__agent", "proxy__agent");
                Ok(io::stdout().write_all(script.as_bytes())?)
            }
        }
    }
}

/// Does what the process's arguments ask for.
pub fn main() -> ExitCode {
    #[cfg(target_env = "gnu")]
    if cfg!(target_feature = "crt-static") {
        crate::util::resolver::keep_to_built_in_sources();
    }
    let outcome = match plugin::is_called() {
        true => plugin::command().try_get_matches().map(|matches| plugin::run(&matches)),
        false => arguments::parse(Cli::command(), env::args_os()).map(Cli::run),
    };
    let outcome = match outcome {
        Ok(outcome) => outcome,
        Err(message) => {
            let _ = message.print();
            // kube-proxy exits with 1 for every error, where clap would with 2.
            return ExitCode::from(u8::from(message.use_stderr()));
        }
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref().is_some_and(|io: &io::Error| io.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    if tracing::dispatcher::has_been_set() {
        tracing::error!("{error:#}");
    } else {
        let _ = writeln!(io::stderr(), "error: {error:#}");
    }
    ExitCode::FAILURE
}

impl Cli {
    fn run(self) -> Result<()> {
        let line = match (self.command, self.proxy.version.as_deref()) {
            (Some(command), _) => return command.run(),
            (None, Some("true")) => format!("kube-ebpf-proxy {VERSION}"),
            (None, Some("raw")) => {
                let layout = proxy_common::LAYOUT_VERSION;
                serde_json::json!({ "version": VERSION, "layoutVersion": layout }).to_string()
            }
            // To kube-proxy, any other value is a version to report, not a request to print one.
            (None, _) => return proxy(&self.proxy),
        };
        Ok(writeln!(io::stdout(), "{line}")?)
    }
}

fn proxy(flags: &Flags) -> Result<()> {
    let config = Config::load(flags)?;
    logging::start(config.log_format, config.verbosity);
    config.report();
    let command = Cli::command();
    let known = command.get_arguments().filter_map(|arg| Some(arg.get_env()?.to_str()?.to_owned()));
    for warning in variables::unknown(env::vars_os().map(|(name, _)| name), &Vec::from_iter(known))
    {
        tracing::warn!("{warning}");
    }
    match flags.action() {
        Action::WriteConfig(path) => config.write_to(&path),
        Action::Cleanup => cleanup::run(&config.dataplane, config.conntrack.tcp_be_liberal),
        Action::InitOnly => {
            run::init_only(&config);
            Ok(())
        }
        Action::Run => run::proxy(config),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use super::{arguments::flags, *};

    #[test]
    fn help_leads_with_examples_and_hides_ignored_flags() {
        Cli::command().debug_assert();
        let help = Cli::command().render_help().to_string();
        assert!(help.find("Examples:").unwrap() < help.find("Usage:").unwrap());
        assert!(help.contains("--cluster-cidr") && !help.contains("--kube-api-qps"));
    }

    #[test]
    fn our_own_options_have_environment_variables() {
        let command = Cli::command();
        let ours = command.get_arguments().filter(|arg| arg.get_help_heading().is_none());
        for arg in ours.filter(|arg| arg.get_id() != "version") {
            let name = arg.get_long().unwrap().replace('-', "_").to_uppercase();
            assert_eq!(arg.get_env(), Some(format!("KUBE_EBPF_PROXY_{name}").as_ref()));
        }
    }

    #[test]
    fn the_manual_has_every_flag() {
        let manual = include_str!("../../docs/configuration.md");
        for flag in Cli::command().get_arguments().filter_map(clap::Arg::get_long) {
            assert!(manual.contains(&format!("`--{flag}`")), "--{flag}");
        }
    }

    #[test]
    fn the_timeout_of_uninstall_has_a_unit() {
        let timeout = |text| {
            arguments::parse::<Cli>(
                Cli::command(),
                [NAME, "uninstall", "--timeout", text].map(OsString::from),
            )
        };
        assert!(timeout("1m30s").is_ok());
        assert!(timeout("90").unwrap_err().to_string().contains("such as 30s"));
    }

    #[test]
    fn flags_choose_the_action() {
        for (arguments, action) in [
            (&["", "--cleanup", ""][..], Action::Cleanup),
            (&["--cleanup=false", "--write-config-to", ""], Action::Run),
            (&["--init_only=T"], Action::InitOnly),
            (&["--cleanup", "--write_config_to=a_b"], Action::WriteConfig("a_b".into())),
        ] {
            assert_eq!(flags(arguments).unwrap().action(), action, "{arguments:?}");
        }
        assert!(flags(&["--cleanup", "false"]).is_err());
        assert!(flags(&["--no-such-flag"]).is_err());
    }
}
