//! What the operator decides about the dataplane.

use std::{net::IpAddr, path::PathBuf};

use ipnet::IpNet;
use proxy_common::{
    base::net::{Port, PortRange},
    flow::MOST_FLOWS,
    node::{MESH_PORTS, Timeouts},
};

/// The one option that the agent and every inspecting command share.
#[derive(Clone, Debug, PartialEq, Eq, clap::Args)]
pub struct PinDir {
    /// Folder on a BPF file system where maps and links outlive the agent
    #[arg(long, env = "KUBE_EBPF_PROXY_PIN_DIR", value_name = "DIR")]
    #[arg(default_value = "/sys/fs/bpf/kube-ebpf-proxy")]
    pub pin_dir: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, clap::Args)]
#[group(id = "dataplane")]
pub struct Options {
    #[command(flatten)]
    pub pins: PinDir,

    /// The cgroup whose sockets are served [default: the cgroup2 mount]
    #[arg(long, env = "KUBE_EBPF_PROXY_CGROUP_ROOT", value_name = "DIR")]
    pub cgroup_root: Option<PathBuf>,

    /// Which sockets are translated when they connect, instead of packet by packet
    #[arg(long, env = "KUBE_EBPF_PROXY_SOCKET_LB", value_enum, default_value = "auto")]
    pub socket_lb: SocketLb,

    /// Who records the translations of the packet path
    #[arg(long, env = "KUBE_EBPF_PROXY_NAT", value_enum, default_value = "auto")]
    pub nat: NatMode,

    /// Take a flow's later packets past the host's stack, which checks the flow again every second
    #[arg(long, env = "KUBE_EBPF_PROXY_OFFLOAD", value_enum, default_value = "auto")]
    pub offload: OffloadMode,

    /// Redirect Service traffic past the host's stack. Bypasses netfilter, and NetworkPolicy with it
    #[arg(long, env = "KUBE_EBPF_PROXY_FAST_PATH")]
    pub fast_path: bool,

    /// How clients outside reach a backend on another node
    #[arg(long, env = "KUBE_EBPF_PROXY_FORWARDING", value_enum, default_value = "snat")]
    pub forwarding: ForwardingMode,

    /// Forward outside traffic for other nodes' backends in these devices' drivers. Bypasses netfilter
    #[arg(
        long,
        env = "KUBE_EBPF_PROXY_XDP_DEVICES",
        value_name = "NAME,...",
        value_delimiter = ','
    )]
    xdp_devices: Vec<String>,

    /// Source ports of masqueraded flows. Best kept clear of the ephemeral and NodePort ranges
    /// [default: 10000-29999, and the rest of 1024-65535 when those run short; conntrack
    /// chooses as it does for kube-proxy]
    #[arg(long, env = "KUBE_EBPF_PROXY_SNAT_PORT_RANGE", value_name = "FIRST-LAST")]
    #[arg(value_parser = port_range)]
    pub snat_port_range: Option<PortRange>,

    /// A pod that listens on one of these ports has a mesh sidecar, which must see Service addresses
    #[arg(long, env = "KUBE_EBPF_PROXY_MESH_PORTS", value_name = "PORT,...")]
    #[arg(default_value = "15001,4140", value_parser = mesh_ports)]
    pub mesh_ports: [Port; MESH_PORTS],

    /// Most flows in the agent's own table. A masqueraded one counts one and a half times
    /// [default: 524288; where conntrack has most flows, the table begins with an eighth of that]
    #[arg(long, env = "KUBE_EBPF_PROXY_MAX_FLOWS", value_name = "N")]
    #[arg(value_parser = capacity())]
    pub max_flows: Option<u32>,

    /// Most frontends: addresses and ports that clients connect to. Memory follows use
    #[arg(long, env = "KUBE_EBPF_PROXY_MAX_FRONTENDS", value_name = "N")]
    #[arg(default_value_t = 2_097_152, value_parser = capacity())]
    pub max_frontends: u32,

    /// Most endpoints, counted once for each Service port. Memory follows use
    #[arg(long, env = "KUBE_EBPF_PROXY_MAX_ENDPOINTS", value_name = "N")]
    #[arg(default_value_t = 8_388_608, value_parser = capacity())]
    pub max_endpoints: u32,

    /// Count new connections for each Service, and export the counts as a metric
    #[arg(long, env = "KUBE_EBPF_PROXY_COUNT_CONNECTIONS")]
    pub count_connections: bool,

    /// Count for each backend whether it answers TCP's handshakes and UDP flows, and how soon
    #[arg(long, env = "KUBE_EBPF_PROXY_COUNT_HANDSHAKES", value_enum, default_value = "on")]
    pub count_handshakes: Switch,

    /// Log what the kernel programs decide. For debugging: it slows every new connection
    #[arg(long, env = "KUBE_EBPF_PROXY_BPF_LOG")]
    pub bpf_log: bool,
}

impl Options {
    /// An empty value names none.
    pub fn xdp_devices(&self) -> impl Iterator<Item = &str> {
        self.xdp_devices.iter().map(|name| name.trim()).filter(|name| !name.is_empty())
    }

    pub fn has_xdp(&self) -> bool {
        self.xdp_devices().next().is_some()
    }

    pub fn preferred_ports(&self) -> PortRange {
        self.snat_port_range
            .unwrap_or(PortRange { first: Port::new(10000), last: Port::new(29999) })
    }

    /// All that netfilter's masquerade would use, unless the operator has set a limit.
    pub fn spare_ports(&self) -> PortRange {
        self.snat_port_range.unwrap_or(PortRange { first: Port::new(1024), last: Port::new(65535) })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum SocketLb {
    /// Sockets whose translation no rule on the node could notice
    Auto,
    /// The sockets of pods and of the node, whatever the node's rules are
    All,
    /// Only the sockets in the node's network namespace
    Host,
    /// None
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OffloadMode {
    /// Where no rule needs to see every packet
    Auto,
    /// Whatever the node's rules are
    On,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ForwardingMode {
    /// Masqueraded, so that the answers come back through the first node
    Snat,
    /// Masqueraded, unless the Service's annotation asks for direct server return
    Annotated,
    /// Direct server return, unless the Service's annotation says snat
    Dsr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum NatMode {
    /// Conntrack on a node that has netfilter chains, and otherwise the agent's own table
    Auto,
    /// Netfilter's table, so that its rules see what they see with kube-proxy
    Conntrack,
    /// The agent's own table. Netfilter sees Service traffic already translated
    Bpf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum FlowLogMode {
    Off,
    /// Drops, and TCP handshakes that are refused or time out
    Failures,
    /// Those, and every other new connection
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Switch {
    On,
    Off,
}

/// The part of kube-proxy's configuration, and of the Node, that the dataplane follows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePolicy {
    /// The primary address first, then at most one of the other family.
    pub node_ips: Vec<IpAddr>,
    pub pod_detector: PodDetector,
    pub is_plain_host: bool,
    pub node_port_addresses: NodePortAddresses,
    pub localhost_node_ports: bool,
    pub masquerade_all: bool,
    pub masquerade_bit: u8,
    /// Zero stands for the default.
    pub flow_timeouts: Timeouts,
}

/// How a client is known to be a pod: kube-proxy's `detectLocalMode`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodDetector {
    /// By source address, with at most one range for each family.
    Cidrs(Vec<IpNet>),
    Bridge(String),
    NamePrefix(String),
}

impl Default for PodDetector {
    fn default() -> Self {
        Self::Cidrs(Vec::new())
    }
}

/// Which of the node's addresses serve NodePorts. Without `primary`, all do in a family that has no
/// range.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePortAddresses {
    pub ranges: Vec<IpNet>,
    /// Whether the addresses in the Node object serve NodePorts.
    pub primary: bool,
}

impl NodePolicy {
    /// Whether NodePorts, and so health-check ports, answer on one of the node's addresses.
    pub fn serves_node_ports(&self, ip: IpAddr) -> bool {
        if ip.is_loopback() && !(ip.is_ipv4() && self.localhost_node_ports) {
            return false;
        }
        let NodePortAddresses { ranges, primary } = &self.node_port_addresses;
        ranges.iter().any(|range| range.contains(&ip))
            || match primary {
                true => self.node_ips.contains(&ip),
                false => ranges.iter().all(|range| range.addr().is_ipv4() != ip.is_ipv4()),
            }
    }
}

fn capacity() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(MOST_FLOWS))
}

fn port(text: &str) -> Result<Port, String> {
    match text.trim().parse() {
        Ok(number @ 1..) => Ok(Port::new(number)),
        _ => Err(format!("{text:?} is not a port; use a number from 1 to 65535")),
    }
}

fn port_range(text: &str) -> Result<PortRange, String> {
    let (first, last) = text.split_once('-').ok_or("write the range as FIRST-LAST")?;
    let (first, last) = (port(first)?, port(last)?);
    if first > last {
        return Err("the first port is above the last; swap them".into());
    }
    Ok(PortRange { first, last })
}

/// Unused places hold port zero.
fn mesh_ports(text: &str) -> Result<[Port; MESH_PORTS], String> {
    let mut ports = [Port::default(); MESH_PORTS];
    for (place, text) in text.split(',').filter(|text| !text.is_empty()).enumerate() {
        *ports.get_mut(place).ok_or(format!("name at most {MESH_PORTS} ports"))? = port(text)?;
    }
    Ok(ports)
}
