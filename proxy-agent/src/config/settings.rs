//! The table of kube-proxy's settings, from which flags, file fields and defaults all come.

use std::{collections::HashMap, net::IpAddr};

use anyhow::{Result, anyhow};
use serde_json::Value as Json;

use super::value::{
    Cidrs, DetectLocalMode, Gates, Int, Listen, Mode, NodePortRange, NodePorts, Shape, Unread,
    Value,
};
use crate::util::{duration::GoDuration, logging::LogFormat, printable::Printable};
use Use::{Honoured, Ignored, Unlisted};

pub struct Setting {
    pub id: &'static str,
    /// The dotted path in a `KubeProxyConfiguration`, or empty.
    pub field: &'static str,
    /// The flag without its dashes, or empty.
    pub flag: &'static str,
    pub default: &'static str,
    pub usage: Use,
    pub shape: Shape,
    pub placeholder: &'static str,
    pub get: fn(&Settings) -> Json,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Honoured, with its line in `--help`.
    Honoured(&'static str),
    /// Honoured, but not in `--help`.
    Unlisted,
    Ignored,
}

/// What the operator wrote, in a flag's syntax, by [`Setting::id`].
pub type Given = HashMap<&'static str, Written>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Written {
    /// The flag or the field.
    pub name: String,
    pub text: String,
}

macro_rules! settings {
    ($($id:ident: $type:ty = $default:literal, $field:literal, $flag:literal, $usage:expr;)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $(pub $id: $type,)*
        }

        pub const TABLE: &[Setting] = &[$(Setting {
            id: stringify!($id),
            field: $field,
            flag: $flag,
            default: $default,
            usage: $usage,
            shape: <$type>::SHAPE,
            placeholder: <$type>::PLACEHOLDER,
            get: |settings| settings.$id.to_json(),
        },)*];

        impl Settings {
            pub fn parse(given: &Given) -> Result<Self> {
                Ok(Self { $($id: parse(given.get(stringify!($id)), $default)?,)* })
            }
        }
    };
}

fn parse<T: Value>(written: Option<&Written>, default: &str) -> Result<T> {
    let (name, text) = written.map_or(("default", default), |it| (&it.name, &it.text));
    T::parse(text).map_err(|allowed| anyhow!("{name} cannot be \"{}\": {allowed}", Printable(text)))
}

settings! {
    // id: type = default, field, flag, use;
    kubeconfig: String = "", "clientConnection.kubeconfig", "kubeconfig",
        Honoured("Path of the kubeconfig file. Without it, the pod's service account is used");
    hostname_override: String = "", "hostnameOverride", "hostname-override",
        Honoured("The name of this Node, if it is not the host name");
    bind_address: IpAddr = "0.0.0.0", "bindAddress", "bind-address",
        Honoured("The node's primary address, if not the Node object's. Binds nothing");
    healthz_bind_address: Listen = "", "healthzBindAddress", "healthz-bind-address",
        Honoured("Where /healthz, /livez and /readyz are served [default: 0.0.0.0:10256]");
    metrics_bind_address: Listen = "", "metricsBindAddress", "metrics-bind-address",
        Honoured("Where /metrics is served [default: 127.0.0.1:10249]");
    healthz_port: Int<0, 65535> = "10256", "", "healthz-port", Unlisted;
    metrics_port: Int<0, 65535> = "10249", "", "metrics-port", Unlisted;
    bind_address_hard_fail: bool = "false", "bindAddressHardFail", "bind-address-hard-fail",
        Honoured("Exit if one of those two addresses is taken, instead of retrying");
    mode: Mode = "iptables", "mode", "proxy-mode",
        Honoured("Whose defaults to follow: iptables, ipvs or nftables");
    cluster_cidr: Cidrs = "", "clusterCIDR", "cluster-cidr",
        Honoured("The pods' address range, or one for each family");
    detect_local_mode: DetectLocalMode = "ClusterCIDR", "detectLocalMode", "detect-local-mode",
        Honoured("How pods are recognised: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix");
    bridge_interface: String = "", "detectLocal.bridgeInterface", "pod-bridge-interface",
        Honoured("The pods' bridge, for BridgeInterface");
    interface_name_prefix: String = "", "detectLocal.interfaceNamePrefix", "pod-interface-name-prefix",
        Honoured("How the names of pods' devices begin, for InterfaceNamePrefix");
    node_port_addresses: NodePorts = "", "nodePortAddresses", "nodeport-addresses",
        Honoured("Ranges of the addresses that serve NodePorts, or primary, localhost or all");
    localhost_node_ports: bool = "true", "iptables.localhostNodePorts", "iptables-localhost-nodeports",
        Honoured("Serve NodePorts on 127.0.0.1 too");
    masquerade_all: bool = "false", "iptables.masqueradeAll", "masquerade-all",
        Honoured("Hide every client of a ClusterIP behind the node's address");
    nftables_masquerade_all: bool = "false", "nftables.masqueradeAll", "", Unlisted;
    masquerade_bit: Int<0, 31> = "14", "iptables.masqueradeBit", "iptables-masquerade-bit",
        Honoured("The bit of a packet's mark that asks for masquerading");
    nftables_masquerade_bit: Int<0, 31> = "14", "nftables.masqueradeBit", "", Unlisted;
    sync_period: GoDuration = "30s", "iptables.syncPeriod", "iptables-sync-period",
        Honoured("How often the kernel's state is checked and repaired");
    ipvs_sync_period: GoDuration = "30s", "ipvs.syncPeriod", "ipvs-sync-period", Unlisted;
    nftables_sync_period: GoDuration = "30s", "nftables.syncPeriod", "", Unlisted;
    ipvs_scheduler: String = "", "ipvs.scheduler", "ipvs-scheduler", Unlisted;
    conntrack_max_per_core: Int = "32768", "conntrack.maxPerCore", "conntrack-max-per-core",
        Honoured("The size of netfilter's conntrack table for each CPU. 0 leaves it alone");
    conntrack_min: Int = "131072", "conntrack.min", "conntrack-min", Unlisted;
    conntrack_tcp_established: GoDuration = "24h", "conntrack.tcpEstablishedTimeout", "conntrack-tcp-timeout-established", Unlisted;
    conntrack_tcp_close_wait: GoDuration = "1h", "conntrack.tcpCloseWaitTimeout", "conntrack-tcp-timeout-close-wait", Unlisted;
    conntrack_tcp_be_liberal: bool = "false", "conntrack.tcpBeLiberal", "conntrack-tcp-be-liberal", Unlisted;
    conntrack_udp: GoDuration = "0", "conntrack.udpTimeout", "conntrack-udp-timeout", Unlisted;
    conntrack_udp_stream: GoDuration = "0", "conntrack.udpStreamTimeout", "conntrack-udp-timeout-stream", Unlisted;
    oom_score_adj: Int<-1000, 1000> = "-999", "oomScoreAdj", "oom-score-adj",
        Honoured("The agent's OOM score adjustment, from -1000 to 1000");
    feature_gates: Gates = "", "featureGates", "feature-gates", Unlisted;
    verbosity: Int = "0", "logging.verbosity", "v",
        Honoured("How much to log: 2 adds details, 4 everything, 6 the libraries' details");
    log_format: LogFormat = "text", "logging.format", "logging-format", Honoured("text or json");

    // The API client: it makes few requests, in JSON, and keeps no cache to replay.
    qps: f64 = "5", "clientConnection.qps", "kube-api-qps", Ignored;
    burst: Int = "10", "clientConnection.burst", "kube-api-burst", Ignored;
    content_type: String = "application/vnd.kubernetes.protobuf", "clientConnection.contentType", "kube-api-content-type", Ignored;
    accept_content_types: String = "", "clientConnection.acceptContentTypes", "", Ignored;
    config_sync_period: GoDuration = "15m", "configSyncPeriod", "config-sync-period", Ignored;

    // Netfilter and IPVS: every change is applied at once, and IPVS is not used.
    min_sync_period: GoDuration = "1s", "iptables.minSyncPeriod", "iptables-min-sync-period", Ignored;
    ipvs_min_sync_period: GoDuration = "0", "ipvs.minSyncPeriod", "ipvs-min-sync-period", Ignored;
    nftables_min_sync_period: GoDuration = "1s", "nftables.minSyncPeriod", "", Ignored;
    ipvs_strict_arp: bool = "false", "ipvs.strictARP", "ipvs-strict-arp", Ignored;
    ipvs_exclude_cidrs: Vec<String> = "", "ipvs.excludeCIDRs", "ipvs-exclude-cidrs", Ignored;
    ipvs_tcp_timeout: GoDuration = "0", "ipvs.tcpTimeout", "ipvs-tcp-timeout", Ignored;
    ipvs_tcp_fin_timeout: GoDuration = "0", "ipvs.tcpFinTimeout", "ipvs-tcpfin-timeout", Ignored;
    ipvs_udp_timeout: GoDuration = "0", "ipvs.udpTimeout", "ipvs-udp-timeout", Ignored;

    // Go's libraries.
    profiling: bool = "false", "enableProfiling", "profiling", Ignored;
    hidden_metrics: String = "", "showHiddenMetricsForVersion", "show-hidden-metrics-for-version", Ignored;
    vmodule: Unread = "", "logging.vmodule", "vmodule", Ignored;
    flush_frequency: GoDuration = "5s", "logging.flushFrequency", "log-flush-frequency", Ignored;
    text_split_stream: bool = "false", "logging.options.text.splitStream", "log-text-split-stream", Ignored;
    json_split_stream: bool = "false", "logging.options.json.splitStream", "log-json-split-stream", Ignored;
    text_buffer_size: Unread = "0", "logging.options.text.infoBufferSize", "log-text-info-buffer-size", Ignored;
    json_buffer_size: Unread = "0", "logging.options.json.infoBufferSize", "log-json-info-buffer-size", Ignored;
    boot_id_file: String = "", "", "boot-id-file", Ignored;
    machine_id_file: String = "", "", "machine-id-file", Ignored;

    // Flags that kube-proxy once had, which old unit files and manifests still pass.
    add_dir_header: bool = "false", "", "add-dir-header", Ignored;
    also_log_to_stderr: bool = "false", "", "alsologtostderr", Ignored;
    log_to_stderr: bool = "false", "", "logtostderr", Ignored;
    one_output: bool = "false", "", "one-output", Ignored;
    skip_headers: bool = "false", "", "skip-headers", Ignored;
    skip_log_headers: bool = "false", "", "skip-log-headers", Ignored;
    log_backtrace_at: String = "", "", "log-backtrace-at", Ignored;
    log_dir: String = "", "", "log-dir", Ignored;
    log_file: String = "", "", "log-file", Ignored;
    log_file_max_size: String = "", "", "log-file-max-size", Ignored;
    stderr_threshold: String = "", "", "stderrthreshold", Ignored;
    port_range: String = "", "portRange", "proxy-port-range", Ignored;

    // Windows.
    run_as_service: bool = "false", "windowsRunAsService", "", Ignored;
    network_name: String = "", "winkernel.networkName", "", Ignored;
    source_vip: String = "", "winkernel.sourceVip", "", Ignored;
    enable_dsr: bool = "false", "winkernel.enableDSR", "", Ignored;
    root_hns_endpoint_name: String = "", "winkernel.rootHnsEndpointName", "", Ignored;
    forward_health_check_vip: bool = "false", "winkernel.forwardHealthCheckVip", "", Ignored;
}

impl Setting {
    /// Whether zero in a file is a value. For every other setting it means the default.
    pub fn keeps_zero(&self) -> bool {
        self.field.starts_with("conntrack.")
            || self.field.ends_with(".masqueradeBit")
            || self.field == "oomScoreAdj"
    }

    /// Whether the flag still counts beside `--config`.
    pub fn beats_file(&self) -> bool {
        self.field.starts_with("logging.") || self.field == "hostnameOverride"
    }
}

impl Settings {
    /// Fills in what depends on other settings, and clears the periods of the modes not in use.
    pub fn complete(&mut self, given: &Given, from_file: bool) {
        let ipv6 = from_file && self.bind_address.is_ipv6();
        let (any, loopback): (IpAddr, IpAddr) = match ipv6 {
            true => ([0; 16].into(), [0, 0, 0, 0, 0, 0, 0, 1].into()),
            false => ([0; 4].into(), [127, 0, 0, 1].into()),
        };
        for (listen, ip, Int(port)) in [
            (&mut self.healthz_bind_address, any, self.healthz_port),
            (&mut self.metrics_bind_address, loopback, self.metrics_port),
        ] {
            listen.ip = listen.ip.or(Some(ip));
            listen.port = (port != 0).then(|| listen.port.unwrap_or(port as u16));
        }

        if !from_file {
            // The nftables section has no flags of its own.
            self.nftables_masquerade_all = self.masquerade_all;
            self.nftables_masquerade_bit = self.masquerade_bit;
            self.nftables_sync_period = self.sync_period;
            self.nftables_min_sync_period = self.min_sync_period;
            if !given.contains_key("ipvs_min_sync_period") {
                self.ipvs_min_sync_period = GoDuration(std::time::Duration::from_secs(1));
            }
        }
        if self.mode == Mode::Nftables {
            self.masquerade_all = false;
            if self.node_port_addresses.0.is_empty() {
                self.node_port_addresses.0.push(NodePortRange::Primary);
            }
        } else {
            self.nftables_masquerade_all = false;
        }
        for (mode, period, min_period) in [
            (Mode::Iptables, &mut self.sync_period, &mut self.min_sync_period),
            (Mode::Ipvs, &mut self.ipvs_sync_period, &mut self.ipvs_min_sync_period),
            (Mode::Nftables, &mut self.nftables_sync_period, &mut self.nftables_min_sync_period),
        ] {
            if mode != self.mode {
                (*period, *min_period) = Default::default();
            }
        }
    }

    /// The sync period and the minimum sync period of the mode in use.
    pub fn sync_periods(&self) -> (GoDuration, GoDuration) {
        match self.mode {
            Mode::Iptables => (self.sync_period, self.min_sync_period),
            Mode::Ipvs => (self.ipvs_sync_period, self.ipvs_min_sync_period),
            Mode::Nftables => (self.nftables_sync_period, self.nftables_min_sync_period),
        }
    }

    pub fn masquerade_bit(&self) -> u8 {
        let bit = if self.mode == Mode::Nftables {
            self.nftables_masquerade_bit
        } else {
            self.masquerade_bit
        };
        bit.0 as u8
    }

    pub fn masquerades_all(&self) -> bool {
        self.masquerade_all || self.nftables_masquerade_all
    }
}
