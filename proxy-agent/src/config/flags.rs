//! The proxy's command line: kube-proxy's flags, and ours.

use std::{net::SocketAddr, path::PathBuf};

use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches,
    builder::{PossibleValuesParser, TypedValueParser},
};
use ipnet::IpNet;
use proxy_common::service::Algorithm;

use super::{
    settings::{Given, Setting, TABLE, Use, Written},
    value::{self, Shape},
};
use crate::{
    model::decode::ALGORITHMS,
    options::{FlowLogMode, Options},
};

const KUBE_PROXY: &str = "kube-proxy's options";

#[derive(Clone, Debug, Args)]
pub struct Flags {
    /// Print the version. With =raw, print it as JSON, with the version of the maps' layout
    #[arg(long, value_name = "raw", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    pub version: Option<String>,

    /// Read Services and EndpointSlices from this file or folder, instead of an API server
    #[arg(long, env = "KUBE_EBPF_PROXY_MANIFESTS", value_name = "PATH")]
    pub(super) manifests: Option<PathBuf>,

    /// How a backend is chosen [default: random, or in ipvs mode the nearest to its scheduler]
    #[arg(long, env = "KUBE_EBPF_PROXY_ALGORITHM", value_parser = algorithm())]
    pub(super) algorithm: Option<Algorithm>,

    /// Route around backends that do not answer, unless a Service says otherwise
    #[arg(long, env = "KUBE_EBPF_PROXY_EJECT_FAILING_BACKENDS")]
    pub(super) eject_failing_backends: bool,

    /// Reset TCP connections whose backend has left and is silent, unless a Service says otherwise
    #[arg(long, env = "KUBE_EBPF_PROXY_RESET_DEAD_CONNECTIONS")]
    pub(super) reset_dead_connections: bool,

    /// Leave Service addresses in these ranges alone
    #[arg(long, env = "KUBE_EBPF_PROXY_EXCLUDE_CIDRS", value_name = "CIDR,...")]
    #[arg(value_parser = value::cidrs)]
    exclude_cidrs: Vec<Ranges>,

    /// Only clients in these ranges may use NodePorts. A Service can narrow that further
    #[arg(long, env = "KUBE_EBPF_PROXY_NODEPORT_SOURCE_RANGES", value_name = "CIDR,...")]
    #[arg(value_parser = value::cidrs)]
    pub(super) nodeport_source_ranges: Vec<Ranges>,

    /// Serve /readyz here too, for a probe that must work while kube-proxy has the health port
    #[arg(long, env = "KUBE_EBPF_PROXY_READYZ_BIND_ADDRESS", value_name = "IP:PORT")]
    pub(super) readyz_bind_address: Option<SocketAddr>,

    /// Start although nodePortAddresses now closes all of this node's NodePorts in a family
    #[arg(long, env = "KUBE_EBPF_PROXY_ALLOW_CLOSING_NODEPORTS")]
    pub(super) allow_closing_nodeports: bool,

    /// Answer the kubectl plugin here, over TLS, for those who have the read-only role
    #[arg(long, env = "KUBE_EBPF_PROXY_READER_BIND_ADDRESS", value_name = "IP:PORT")]
    #[arg(conflicts_with = "manifests")]
    pub(super) reader_bind_address: Option<SocketAddr>,

    /// The namespace of the ServiceAccount whose tokens that listener takes
    #[arg(long, env = "KUBE_EBPF_PROXY_READER_NAMESPACE", value_name = "NAMESPACE")]
    #[arg(default_value = "kube-system")]
    pub(super) reader_namespace: String,

    /// Write a JSON line to standard output for each new connection or drop
    #[arg(long, env = "KUBE_EBPF_PROXY_FLOW_LOG", value_enum, default_value = "off")]
    pub(super) flow_log: FlowLogMode,

    /// Most lines of the flow log in a second. Failures have as many again
    #[arg(long, env = "KUBE_EBPF_PROXY_FLOW_LOG_RATE", value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=40_000))]
    pub(super) flow_log_rate: u32,

    #[command(flatten)]
    pub(super) dataplane: Options,

    /// A KubeProxyConfiguration. It replaces the flags below, but for the host name and logging
    #[arg(long, value_name = "FILE", help_heading = KUBE_PROXY, value_parser = text_path())]
    config: Option<PathBuf>,

    /// Write the effective KubeProxyConfiguration to a file, and exit
    #[arg(long, value_name = "FILE", help_heading = KUBE_PROXY, value_parser = text_path())]
    write_config_to: Option<PathBuf>,

    /// Detach and unpin everything that the agent left in the kernel, and exit
    #[arg(long, value_name = "BOOL", help_heading = KUBE_PROXY, value_parser = value::switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    cleanup: Option<bool>,

    /// Apply the conntrack settings, and exit
    #[arg(long, value_name = "BOOL", help_heading = KUBE_PROXY, value_parser = value::switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    init_only: Option<bool>,

    /// The API server's address, instead of the kubeconfig's
    #[arg(long, value_name = "URL", help_heading = KUBE_PROXY)]
    master: Option<String>,

    #[command(flatten)]
    pub(super) settings: SettingFlags,
}

/// The ranges of one occurrence of a flag.
type Ranges = Vec<IpNet>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    WriteConfig(PathBuf),
    Cleanup,
    InitOnly,
    Run,
}

// Templates pass a flag with an empty value to mean that it is not set.
impl Flags {
    pub fn action(&self) -> Action {
        match &self.write_config_to {
            Some(path) if !path.as_os_str().is_empty() => Action::WriteConfig(path.clone()),
            _ if self.cleanup == Some(true) => Action::Cleanup,
            _ if self.init_only == Some(true) => Action::InitOnly,
            _ => Action::Run,
        }
    }

    pub fn config(&self) -> Option<&PathBuf> {
        self.config.as_ref().filter(|path| !path.as_os_str().is_empty())
    }

    pub fn master(&self) -> Option<&String> {
        self.master.as_ref().filter(|url| !url.is_empty())
    }

    pub(super) fn exclude_cidrs(&self) -> Vec<IpNet> {
        self.exclude_cidrs.concat()
    }
}

/// Unlike clap's own parser of paths, this takes the empty one.
fn text_path() -> impl TypedValueParser<Value = PathBuf> {
    clap::builder::OsStringValueParser::new().map(PathBuf::from)
}

fn algorithm() -> impl TypedValueParser<Value = Algorithm> {
    PossibleValuesParser::new(ALGORITHMS.map(|(name, _)| name)).map(|chosen| {
        ALGORITHMS.iter().find(|(name, _)| *name == chosen).map(|it| it.1).unwrap_or_default()
    })
}

/// The flags that come from the table of settings.
#[derive(Clone, Debug)]
pub(super) struct SettingFlags(pub Given);

fn with_flags() -> impl Iterator<Item = &'static Setting> {
    TABLE.iter().filter(|setting| !setting.flag.is_empty())
}

fn arg(setting: &Setting) -> Arg {
    let arg = Arg::new(setting.id)
        .long(setting.flag)
        .short((setting.flag == "v").then_some('v'))
        .value_name(setting.placeholder)
        .action(ArgAction::Append)
        .allow_negative_numbers(true)
        .help_heading(KUBE_PROXY);
    let arg = match (setting.usage, setting.default) {
        (Use::Honoured(help), "" | "false") => arg.help(help),
        (Use::Honoured(help), default) => arg.help(format!("{help} [default: {default}]")),
        (Use::Unlisted | Use::Ignored, _) => arg.hide(true),
    };
    match setting.shape {
        Shape::Switch => arg.num_args(0..=1).require_equals(true).default_missing_value("true"),
        _ => arg,
    }
}

impl Args for SettingFlags {
    fn augment_args(command: Command) -> Command {
        command.args(with_flags().map(arg))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let written = |setting: &Setting| {
            let mut texts = matches.get_many::<String>(setting.id)?.cloned();
            // Repeated lists add up. Of any other repeated flag, the last counts.
            let text = match setting.shape {
                Shape::List | Shape::Switches => texts.collect::<Vec<_>>().join(","),
                _ => texts.next_back()?,
            };
            let name = format!("--{}", setting.flag);
            (!text.is_empty()).then_some((setting.id, Written { name, text }))
        };
        Ok(Self(with_flags().filter_map(written).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
