//! Who is measured, and in which clusters.

use std::fmt;

use serde::Serialize;
use tests::{KubeProxyMode, Proxy, Shape};

use crate::Options;

pub const USUAL_ENDPOINTS: u32 = 5;
/// The default limits promise a million endpoints to 100,000 Services.
const ENDPOINTS_AT_THE_LIMITS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    NoProxy,
    Iptables,
    Nftables,
    Agent,
    AgentNoOffload,
    AgentFastPath,
    AgentNoCounting,
    AgentLeastConnections,
    AgentFlowLog,
    /// The kernel's own least connections, which few machines have outside `cargo xtask vm`
    Ipvs,
    AgentDsr,
    AgentXdp,
    AgentXdpDsr,
    AgentXdpDsrMaglev,
    // The bare programs only change the link address, and send the frame back.
    BareXdp,
    BareTc,
    // The build that `--baseline` names.
    Baseline,
    BaselineFastPath,
}

impl Contender {
    const USUAL: [Self; 6] = [
        Self::NoProxy,
        Self::Iptables,
        Self::Nftables,
        Self::Agent,
        Self::AgentNoOffload,
        Self::AgentFastPath,
    ];

    const AT_THE_EDGE: [Self; 10] = [
        Self::Iptables,
        Self::Nftables,
        Self::Agent,
        Self::AgentFastPath,
        Self::AgentDsr,
        Self::AgentXdp,
        Self::AgentXdpDsr,
        Self::AgentXdpDsrMaglev,
        Self::BareXdp,
        Self::BareTc,
    ];

    pub fn proxy(self, options: &Options) -> Option<Proxy> {
        let other_build = |of: Self| Some(of.proxy(options)?.binary(options.baseline.as_ref()?));
        match self {
            Self::NoProxy | Self::BareXdp | Self::BareTc | Self::Ipvs => None,
            Self::AgentDsr => Some(Proxy::agent().flag("--forwarding=dsr")),
            Self::AgentXdp => Some(Proxy::agent().flag("--xdp-devices=eth0")),
            Self::AgentXdpDsr => Some(Self::AgentXdp.proxy(options)?.flag("--forwarding=dsr")),
            Self::AgentXdpDsrMaglev => {
                Some(Self::AgentXdpDsr.proxy(options)?.flag("--algorithm=maglev"))
            }
            Self::Iptables => Some(Proxy::kube_proxy(KubeProxyMode::Iptables)),
            Self::Nftables => Some(Proxy::kube_proxy(KubeProxyMode::Nftables)),
            Self::Agent => Some(Proxy::agent()),
            Self::AgentNoOffload => Some(Proxy::agent().flag("--offload=off")),
            Self::AgentFastPath => Some(Proxy::agent().flag("--fast-path")),
            Self::AgentNoCounting => Some(Proxy::agent().flag("--count-handshakes=off")),
            Self::AgentLeastConnections => {
                Some(Proxy::agent().flag("--algorithm=least-connections"))
            }
            Self::AgentFlowLog => Some(Proxy::agent().flag("--flow-log=all")),
            Self::Baseline => other_build(Self::Agent),
            Self::BaselineFastPath => other_build(Self::AgentFastPath),
        }
    }

    pub fn encapsulates(self) -> bool {
        matches!(self, Self::AgentDsr | Self::AgentXdpDsr | Self::AgentXdpDsrMaglev)
    }

    /// The other build with the same flags.
    pub fn baseline(self) -> Option<Self> {
        match self {
            Self::Agent => Some(Self::Baseline),
            Self::AgentFastPath => Some(Self::BaselineFastPath),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::NoProxy => "no proxy",
            Self::Iptables => "iptables",
            Self::Nftables => "nftables",
            Self::Agent => "agent",
            Self::AgentNoOffload => "agent --offload=off",
            Self::AgentFastPath => "agent --fast-path",
            Self::AgentNoCounting => "agent --count-handshakes=off",
            Self::AgentLeastConnections => "agent --algorithm=least-connections",
            Self::AgentFlowLog => "agent --flow-log=all",
            Self::Ipvs => "IPVS lc",
            Self::AgentDsr => "DSR",
            Self::AgentXdp => "XDP",
            Self::AgentXdpDsr => "XDP and DSR",
            Self::AgentXdpDsrMaglev => "XDP, DSR and Maglev",
            Self::BareXdp => "bare XDP",
            Self::BareTc => "bare TC",
            Self::Baseline => "baseline",
            Self::BaselineFastPath => "baseline --fast-path",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    /// Every proxy, at each number of Services, on routed veths with a CNI's netfilter rules
    Compare,
    /// Every proxy, on a bridge with those rules
    #[value(alias = "masquerade")]
    Bridge,
    /// As bridge, with VXLAN between the nodes
    Vxlan,
    /// Every proxy, on routed veths with no netfilter rule
    Bare,
    /// The agent, with and without its counting of handshakes
    Handshakes,
    /// The agent, with least connections and with the flow log
    Options,
    /// Response times with one slow backend among four
    Balance,
    /// Packets a second from outside to a remote backend, also with XDP and direct return
    Edge,
    /// The agent alone, with very many Services in manifests
    Manifests,
    /// The agent alone, with one large Service
    Endpoints,
    /// The agent alone, with as many Services in manifests and ten endpoints in each
    Limits,
}

/// One cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Scene {
    pub part: Part,
    pub services: u32,
    /// Of the Service that changes.
    pub endpoints: u32,
}

impl Scene {
    pub fn all(options: &Options) -> Vec<Self> {
        let scene = |part, services| Self { part, services, endpoints: USUAL_ENDPOINTS };
        let mut sizes = options.services.clone();
        sizes.sort_unstable();
        sizes.dedup();
        let mut scenes: Vec<_> = sizes.iter().map(|&size| scene(Part::Compare, size)).collect();
        scenes.extend([
            scene(Part::Bridge, sizes[0]),
            scene(Part::Vxlan, sizes[0]),
            scene(Part::Bare, sizes[0]),
            scene(Part::Handshakes, sizes[0]),
            scene(Part::Options, sizes[0]),
            scene(Part::Balance, 1),
            scene(Part::Edge, 1),
            scene(Part::Manifests, options.manifest_services / 10),
            scene(Part::Manifests, options.manifest_services),
            Self { endpoints: options.endpoints, ..scene(Part::Endpoints, sizes[0]) },
            scene(Part::Limits, options.manifest_services),
        ]);
        scenes.retain(|scene| options.only.is_empty() || options.only.contains(&scene.part));
        scenes
    }

    pub fn contenders(self, options: &Options) -> Vec<Contender> {
        use Contender::{Agent, AgentLeastConnections, Ipvs};
        let usual: &[_] = match self.part {
            Part::Compare | Part::Bridge | Part::Vxlan | Part::Bare => &Contender::USUAL,
            Part::Handshakes => &[Contender::NoProxy, Agent, Contender::AgentNoCounting],
            Part::Options => &[Agent, AgentLeastConnections, Contender::AgentFlowLog],
            Part::Balance if options.contenders.contains(&Ipvs) => {
                &[Agent, AgentLeastConnections, Ipvs]
            }
            Part::Balance => &[Agent, AgentLeastConnections],
            Part::Edge => &Contender::AT_THE_EDGE,
            _ => &[Contender::NoProxy, Agent],
        };
        let is_wanted = |it: &_| options.contenders.is_empty() || options.contenders.contains(it);
        let wanted = usual.iter().copied().filter(is_wanted);
        let baselines = wanted.clone().filter_map(Contender::baseline);
        wanted.chain(baselines.filter(|_| options.baseline.is_some())).collect()
    }

    /// Of each Service that only fills the tables.
    pub fn filler_endpoints(self) -> u32 {
        if self.part == Part::Limits { ENDPOINTS_AT_THE_LIMITS } else { USUAL_ENDPOINTS }
    }

    pub fn shape(self) -> Shape {
        match self.part {
            Part::Bridge => Shape::Bridge,
            Part::Vxlan => Shape::Overlay,
            _ => Shape::Routed,
        }
    }

    pub fn has_api_server(self) -> bool {
        !matches!(self.part, Part::Manifests | Part::Limits)
    }
}

impl fmt::Display for Scene {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} Service{}", self.services, if self.services == 1 { "" } else { "s" })?;
        match self.part {
            Part::Compare => Ok(()),
            Part::Bridge => write!(f, ", bridge"),
            Part::Vxlan => write!(f, ", bridge and VXLAN"),
            Part::Bare => write!(f, ", no netfilter rule"),
            Part::Handshakes => write!(f, ", with and without counting"),
            Part::Options => write!(f, ", with options"),
            Part::Balance => write!(f, ", one of four backends ten times slower"),
            Part::Edge => write!(f, ", from outside on one core"),
            Part::Manifests => write!(f, " in manifests"),
            Part::Endpoints => write!(f, ", one with {} endpoints", self.endpoints),
            Part::Limits => write!(f, " of {} endpoints in manifests", self.filler_endpoints()),
        }
    }
}
