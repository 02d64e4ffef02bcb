//! Who is measured, and in which clusters.

use std::fmt;

use serde::Serialize;
use tests::{KubeProxyMode, Proxy, Shape};

use crate::Options;

pub const USUAL_ENDPOINTS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    NoProxy,
    Iptables,
    Nftables,
    Agent,
    AgentFastPath,
}

impl Contender {
    pub const ALL: [Self; 5] =
        [Self::NoProxy, Self::Iptables, Self::Nftables, Self::Agent, Self::AgentFastPath];

    pub fn proxy(self) -> Option<Proxy> {
        match self {
            Self::NoProxy => None,
            Self::Iptables => Some(Proxy::kube_proxy(KubeProxyMode::Iptables)),
            Self::Nftables => Some(Proxy::kube_proxy(KubeProxyMode::Nftables)),
            Self::Agent => Some(Proxy::agent()),
            Self::AgentFastPath => Some(Proxy::agent().flag("--fast-path")),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::NoProxy => "no proxy",
            Self::Iptables => "iptables",
            Self::Nftables => "nftables",
            Self::Agent => "agent",
            Self::AgentFastPath => "agent --fast-path",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    /// Every proxy, at each number of Services
    Compare,
    /// Every proxy, on nodes with a bridge and netfilter masquerade
    Masquerade,
    /// The agent alone, with very many Services in manifests
    Manifests,
    /// The agent alone, with one large Service
    Endpoints,
}

/// One cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Scene {
    pub part: Part,
    pub services: u32,
    /// Of the Service that changes. All others have the usual number.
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
            scene(Part::Masquerade, sizes[0]),
            scene(Part::Manifests, options.manifest_services / 10),
            scene(Part::Manifests, options.manifest_services),
            Self { endpoints: options.endpoints, ..scene(Part::Endpoints, sizes[0]) },
        ]);
        scenes.retain(|scene| options.only.is_empty() || options.only.contains(&scene.part));
        scenes
    }

    pub fn contenders(self) -> &'static [Contender] {
        match self.part {
            Part::Compare | Part::Masquerade => &Contender::ALL,
            Part::Manifests | Part::Endpoints => &[Contender::NoProxy, Contender::Agent],
        }
    }

    pub fn shape(self) -> Shape {
        if self.part == Part::Masquerade { Shape::Bridge } else { Shape::Routed }
    }

    pub fn has_api_server(self) -> bool {
        self.part != Part::Manifests
    }
}

impl fmt::Display for Scene {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} Services", self.services)?;
        match self.part {
            Part::Compare => Ok(()),
            Part::Masquerade => write!(f, ", bridge with masquerade"),
            Part::Manifests => write!(f, " in manifests"),
            Part::Endpoints => write!(f, ", one with {} endpoints", self.endpoints),
        }
    }
}
