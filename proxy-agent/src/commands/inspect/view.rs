//! The maps' entries as the commands show them.

use std::{collections::HashMap, fmt, net::SocketAddr};

use anyhow::Result;
use ipnet::IpNet;
use proxy_common::{
    base::net::Peer,
    features::handshake::Ejection,
    service::{
        self, EndpointKey, EndpointState, FrontendKey, FrontendKind, ServiceId, SetId,
        TrafficPolicy,
    },
};
use serde::Serialize;

pub use crate::reader::ServicePort;
use crate::{
    model::decode::algorithm_name,
    reader::{Reader, Shares},
};

/// The name of every Service port in the maps.
pub fn service_ports(reader: &Reader) -> Result<HashMap<ServiceId, ServicePort>> {
    Ok(reader.labels()?.into_iter().map(|(id, label)| (id, label.into())).collect())
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Frontend {
    pub address: SocketAddr,
    pub protocol: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub policy: &'static str,
    pub algorithm: &'static str,
    pub affinity_seconds: Option<u32>,
    pub source_ranges: Vec<IpNet>,
}

impl Frontend {
    pub fn new(
        key: &FrontendKey,
        frontend: &service::Frontend,
        source_ranges: &HashMap<SetId, Vec<IpNet>>,
    ) -> Self {
        Self {
            address: Peer::new(key.addr, key.port).into(),
            protocol: key.protocol.to_string(),
            kind: match frontend.kind {
                FrontendKind::ClusterIp => "ClusterIP",
                FrontendKind::NodePort => "NodePort",
                FrontendKind::LoadBalancer => "LoadBalancer",
                FrontendKind::ExternalIp => "ExternalIP",
            },
            policy: match frontend.policy {
                TrafficPolicy::Cluster => "Cluster",
                TrafficPolicy::Local => "Local",
            },
            algorithm: algorithm_name(frontend.algorithm),
            affinity_seconds: Some(frontend.affinity.seconds).filter(|&seconds| seconds != 0),
            source_ranges: source_ranges.get(&frontend.source_ranges).cloned().unwrap_or_default(),
        }
    }

    /// The options in which the frontend differs from the defaults.
    pub fn options(&self) -> impl Iterator<Item = String> {
        let affinity = self.affinity_seconds.map(|seconds| format!("affinity={seconds}s"));
        let algorithm = (self.algorithm != "random").then(|| self.algorithm.to_owned());
        let ranges = self.source_ranges.iter().map(|range| format!("from={range}"));
        algorithm.into_iter().chain(affinity).chain(ranges)
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.protocol)
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Backend {
    pub address: SocketAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub local: bool,
    /// Whether the backend takes new connections.
    pub eligible: bool,
    /// The cause, if this node has ejected the backend.
    pub ejected: Option<&'static str>,
    /// Below what was asked for during a slow start.
    pub weight: f64,
    pub open_connections: Option<u32>,
}

impl Backend {
    pub fn new(
        key: &EndpointKey,
        state: EndpointState,
        eligible: bool,
        (ejection, shares): (Option<&Ejection>, &Shares),
    ) -> Self {
        let EndpointState { ready, serving, terminating, local, .. } = state;
        Self {
            address: key.backend.into(),
            ready,
            serving,
            terminating,
            local,
            eligible,
            ejected: ejection.map(|ejection| ejection.cause.name()),
            weight: f64::from(shares.weight(key).tenths) / 10.0,
            open_connections: shares.open(key),
        }
    }

    pub fn condition(&self) -> &'static str {
        match (self.ready, self.terminating) {
            (true, _) if self.ejected.is_some() => "Ejected",
            (true, _) => "Ready",
            (false, true) => "Terminating",
            (false, false) => "NotReady",
        }
    }

    pub fn place(&self) -> &'static str {
        if self.local { "local" } else { "remote" }
    }
}
