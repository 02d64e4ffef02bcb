//! kube-proxy's flags and configuration file, and our own options, checked once into a [`Config`].

pub mod arguments;
mod export;
mod file;
mod flags;
#[cfg(test)]
mod fuzz;
mod settings;
#[cfg(test)]
mod tests;
mod value;
pub mod variables;
mod watch;

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use proxy_common::service::Algorithm;
use tracing::{info, warn};

pub use self::flags::{Action, Flags};
use self::{
    file::File,
    settings::{Given, Settings, TABLE, Use},
    value::{DetectLocalMode, Mode, NodePortRange},
};
use crate::{
    model::decode::algorithm_name,
    options::{FlowLogMode, NodePolicy, NodePortAddresses, Options, PodDetector, Switch},
    util::{logging::LogFormat, printable::Printable},
};

const PREFER_SAME_GATE: &str = "PreferSameTrafficDistribution";
const EXTERNAL_IPS_GATE: &str = "AllowServiceExternalIPs";
const LOCALHOST_GATE: &str = "KubeProxyNFTablesLocalhostNodePorts";

#[derive(Debug)]
pub struct Config {
    pub node_name: String,
    pub kubeconfig: Option<PathBuf>,
    pub master: Option<String>,
    pub manifests: Option<PathBuf>,
    /// Overrides the Node's primary address.
    pub primary_ip: Option<IpAddr>,
    pub healthz_address: Option<SocketAddr>,
    pub readyz_address: Option<SocketAddr>,
    pub reader_address: Option<SocketAddr>,
    pub reader_namespace: String,
    pub flow_log: FlowLogMode,
    pub flow_log_rate: u32,
    /// Whether to refuse settings that close the node's NodePorts. That stops a rolling update, and
    /// so is of use only where a probe watches one.
    pub guards_node_ports: bool,
    pub metrics_address: Option<SocketAddr>,
    pub exit_if_bind_fails: bool,
    pub sync_period: Duration,
    /// The policy without what comes from the Node: its addresses, and under `uses_node_cidrs` its
    /// ranges.
    pub node_policy: NodePolicy,
    pub uses_node_cidrs: bool,
    pub algorithm: Algorithm,
    pub eject_failing_backends: bool,
    pub reset_dead_connections: bool,
    pub exclude_cidrs: Vec<IpNet>,
    pub node_port_source_ranges: Vec<IpNet>,
    pub prefer_same_traffic_distribution: bool,
    pub serves_external_ips: bool,
    /// `clusterCIDR`, whatever `detectLocalMode` is.
    pub pod_ranges: Vec<IpNet>,
    pub conntrack: Conntrack,
    pub oom_score_adj: i32,
    pub log_format: LogFormat,
    pub verbosity: u32,
    pub dataplane: Options,
    settings: Settings,
    flags: Flags,
    file_text: String,
    /// Warnings wait here until logging, which the configuration sets up, has started.
    warnings: Vec<String>,
}

/// Settings of netfilter's connection tracking. Zero leaves the kernel's value alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conntrack {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_established: Duration,
    pub tcp_close_wait: Duration,
    pub tcp_be_liberal: bool,
    pub udp: Duration,
    pub udp_stream: Duration,
}

impl Config {
    /// Reads and checks everything, and changes nothing.
    pub fn load(flags: &Flags) -> Result<Self> {
        let File { text, given, mut warnings } = combine(flags)?;
        let mut settings = Settings::parse(&given)?;
        warnings.extend(ignored(&given, &settings)?);
        settings.complete(&given, flags.config().is_some());

        let sync_period = settings.sync_periods().0.0;
        ensure!(
            !sync_period.is_zero(),
            "--{}-sync-period cannot be 0: use a longer time, such as 30s",
            if settings.mode == Mode::Ipvs { "ipvs" } else { "iptables" }
        );
        ensure!(
            !flags.eject_failing_backends || flags.dataplane.count_handshakes == Switch::On,
            "--eject-failing-backends needs the counts: leave out --count-handshakes=off"
        );
        let gate = |name| settings.feature_gates.get(name).copied();
        Ok(Self {
            node_name: node_name(&settings.hostname_override)?,
            kubeconfig: (!settings.kubeconfig.is_empty()).then(|| (&settings.kubeconfig).into()),
            master: flags.master().cloned(),
            manifests: flags.manifests.clone(),
            primary_ip: Some(settings.bind_address).filter(|ip| !ip.is_unspecified()),
            healthz_address: settings.healthz_bind_address.socket(),
            readyz_address: flags.readyz_bind_address,
            reader_address: flags.reader_bind_address,
            reader_namespace: flags.reader_namespace.clone(),
            flow_log: flags.flow_log,
            flow_log_rate: flags.flow_log_rate,
            guards_node_ports: flags.readyz_bind_address.is_some()
                && !flags.allow_closing_nodeports,
            metrics_address: settings.metrics_bind_address.socket(),
            exit_if_bind_fails: settings.bind_address_hard_fail,
            sync_period,
            node_policy: NodePolicy {
                is_plain_host: flags.manifests.is_some(),
                ..node_policy(&settings)?
            },
            uses_node_cidrs: settings.detect_local_mode == DetectLocalMode::NodeCIDR,
            algorithm: flags.algorithm.or(scheduler_algorithm(&settings)).unwrap_or_default(),
            eject_failing_backends: flags.eject_failing_backends,
            reset_dead_connections: flags.reset_dead_connections,
            exclude_cidrs: flags.exclude_cidrs(),
            node_port_source_ranges: flags.nodeport_source_ranges.concat(),
            prefer_same_traffic_distribution: gate(PREFER_SAME_GATE).or(gate("AllBeta"))
                != Some(false),
            serves_external_ips: gate(EXTERNAL_IPS_GATE) != Some(false),
            pod_ranges: settings.cluster_cidr.0.clone(),
            conntrack: conntrack(&settings),
            oom_score_adj: settings.oom_score_adj.0,
            log_format: settings.log_format,
            verbosity: settings.verbosity.0.unsigned_abs(),
            dataplane: flags.dataplane.clone(),
            settings,
            flags: flags.clone(),
            file_text: text,
            warnings,
        })
    }

    /// Logs what the operator should know about how the configuration was understood.
    pub fn report(&self) {
        for warning in &self.warnings {
            warn!("{warning}");
        }
        if self.settings.mode == Mode::Ipvs && self.flags.algorithm.is_none() {
            let scheduler = Printable(&self.settings.ipvs_scheduler);
            let algorithm = algorithm_name(self.algorithm);
            info!("using the {algorithm} algorithm, the nearest to IPVS scheduler \"{scheduler}\"");
        }
    }

    /// Writes the effective `KubeProxyConfiguration`.
    pub fn write_to(&self, path: &Path) -> Result<()> {
        let yaml = serde_saphyr::to_string(&export::file(&self.settings))?;
        fs::write(path, yaml).with_context(|| format!("cannot write {}", path.display()))
    }

    /// The file as it was read.
    pub fn file_text(&self) -> &str {
        &self.file_text
    }

    /// The effective `KubeProxyConfiguration`, without what suits only one node.
    pub fn for_any_node(&self) -> serde_json::Value {
        let mut settings = self.settings.clone();
        settings.hostname_override.clear();
        if self.primary_ip.is_some() {
            settings.bind_address = Ipv4Addr::UNSPECIFIED.into();
        }
        export::file(&settings)
    }

    /// The body of `/configz`.
    pub fn configz(&self) -> serde_json::Value {
        export::configz(&self.settings)
    }
}

/// kube-proxy's precedence: a file replaces nearly every flag that has a field.
fn combine(flags: &Flags) -> Result<File> {
    let mut file = flags.config().map(|path| File::read(path)).transpose()?.unwrap_or_default();
    let mut discarded = Vec::new();
    for setting in TABLE {
        let Some(written) = flags.settings.0.get(setting.id) else { continue };
        if flags.config().is_none() || setting.beats_file() {
            file.given.insert(setting.id, written.clone());
        } else {
            discarded.push(written.name.as_str());
        }
    }
    if !discarded.is_empty() {
        file.warnings
            .push(format!("ignoring flags that --config replaces: {}", discarded.join(", ")));
    }
    Ok(file)
}

/// Names the settings that ask for something which has no meaning here.
fn ignored(given: &Given, settings: &Settings) -> Result<Option<String>> {
    let defaults = Settings::parse(&Given::new())?;
    let changed = (TABLE.iter())
        .filter(|it| it.usage == Use::Ignored && (it.get)(settings) != (it.get)(&defaults))
        .filter_map(|setting| Some(given.get(setting.id)?.name.clone()));
    let gates = (settings.feature_gates.keys())
        .filter(|gate| {
            ![PREFER_SAME_GATE, EXTERNAL_IPS_GATE, LOCALHOST_GATE, "AllBeta"]
                .contains(&gate.as_str())
        })
        .map(|gate| format!("feature gate {}", Printable(gate)));
    let names = changed.chain(gates).collect::<Vec<_>>().join(", ");
    Ok((!names.is_empty()).then(|| format!("ignoring settings that have no meaning here: {names}")))
}

fn node_name(hostname_override: &str) -> Result<String> {
    let name = match hostname_override {
        "" => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        name => name.to_owned(),
    };
    let trimmed = name.trim().to_lowercase();
    ensure!(
        !trimmed.is_empty() && !trimmed.contains(|c: char| c.is_whitespace() || c.is_control()),
        "the node's name cannot be {name:?}: set --hostname-override to the name of its Node"
    );
    Ok(trimmed)
}

fn node_policy(settings: &Settings) -> Result<NodePolicy> {
    let ranges = settings.node_port_addresses.ranges();
    let primary = settings.node_port_addresses.0.contains(&NodePortRange::Primary);
    let localhost_node_ports = match settings.mode {
        Mode::Iptables => settings.localhost_node_ports,
        Mode::Nftables => {
            let is_on = settings.feature_gates.get(LOCALHOST_GATE) == Some(&true);
            is_on && ranges.iter().any(|range| range.addr().is_loopback())
        }
        Mode::Ipvs => false,
    };
    Ok(NodePolicy {
        pod_detector: pod_detector(settings)?,
        node_port_addresses: NodePortAddresses { ranges, primary },
        localhost_node_ports,
        masquerade_all: settings.masquerades_all(),
        masquerade_bit: settings.masquerade_bit(),
        ..NodePolicy::default()
    })
}

fn pod_detector(settings: &Settings) -> Result<PodDetector> {
    let device = |name: &String, setting| {
        ensure!(
            (1..libc::IFNAMSIZ).contains(&name.len()),
            "{setting} cannot be \"{}\" in this detectLocalMode: use 1 to 15 characters",
            Printable(name)
        );
        Ok(name.clone())
    };
    Ok(match settings.detect_local_mode {
        DetectLocalMode::ClusterCIDR => {
            let ranges = &settings.cluster_cidr.0;
            let ipv4 = ranges.iter().filter(|range| range.addr().is_ipv4()).count();
            ensure!(
                ipv4 <= 1 && ranges.len() - ipv4 <= 1,
                "clusterCIDR (--cluster-cidr) cannot be {ranges:?}: use one range for each family"
            );
            PodDetector::Cidrs(ranges.clone())
        }
        DetectLocalMode::NodeCIDR => PodDetector::default(),
        DetectLocalMode::BridgeInterface => PodDetector::Bridge(device(
            &settings.bridge_interface,
            "detectLocal.bridgeInterface (--pod-bridge-interface)",
        )?),
        DetectLocalMode::InterfaceNamePrefix => PodDetector::NamePrefix(device(
            &settings.interface_name_prefix,
            "detectLocal.interfaceNamePrefix (--pod-interface-name-prefix)",
        )?),
    })
}

fn scheduler_algorithm(settings: &Settings) -> Option<Algorithm> {
    (settings.mode == Mode::Ipvs).then_some(match settings.ipvs_scheduler.as_str() {
        "" | "rr" | "wrr" => Algorithm::RoundRobin,
        "lc" | "wlc" | "sed" | "nq" | "twos" => Algorithm::LeastConnections,
        "sh" => Algorithm::SourceHash,
        "mh" | "dh" | "lblc" | "lblcr" => Algorithm::Maglev,
        _ => Algorithm::Random,
    })
}

fn conntrack(settings: &Settings) -> Conntrack {
    Conntrack {
        max_per_core: settings.conntrack_max_per_core.0.unsigned_abs(),
        min: settings.conntrack_min.0.unsigned_abs(),
        tcp_established: settings.conntrack_tcp_established.0,
        tcp_close_wait: settings.conntrack_tcp_close_wait.0,
        tcp_be_liberal: settings.conntrack_tcp_be_liberal,
        udp: settings.conntrack_udp.0,
        udp_stream: settings.conntrack_udp_stream.0,
    }
}
