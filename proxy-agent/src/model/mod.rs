//! The few facts about Kubernetes objects that the proxy needs.

pub mod decode;
#[cfg(test)]
pub mod fixtures;
mod intern;

use std::{
    fmt,
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::uri::{Authority, PathAndQuery};
use ipnet::IpNet;
pub use proxy_common::service::Weight;
use proxy_common::{
    base::net::{Family, Port, Protocol, Seconds},
    service::{Algorithm, FrontendKind, TrafficPolicy},
};

/// An object's name. A Node has the empty namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectName {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.namespace.is_empty() {
            write!(f, "{}/", self.namespace.escape_debug())?;
        }
        self.name.escape_debug().fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Node,
    EndpointSlice,
    Service,
    /// The Node of any node, as opposed to our own. Only direct return needs peers.
    Peer,
}

impl Kind {
    /// The kinds that every agent follows. Each comes after those that planning it needs.
    pub const ALL: [Self; 3] = [Self::Node, Self::EndpointSlice, Self::Service];

    pub fn name(self) -> &'static str {
        match self {
            Self::Node | Self::Peer => "Node",
            Self::EndpointSlice => "EndpointSlice",
            Self::Service => "Service",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId {
    pub kind: Kind,
    pub name: ObjectName,
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

/// An object's content, without its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    Node(Arc<Node>),
    EndpointSlice(Arc<EndpointSlice>),
    Service(Arc<Service>),
    /// A node's addresses, as in [`Node::ips`].
    Peer(Arc<[IpAddr]>),
}

/// A Service that has a ClusterIP.
#[derive(Debug, PartialEq, Eq)]
pub struct Service {
    /// Sorted, with each address once, and at most one ClusterIP in a family.
    pub addresses: Box<[(FrontendKind, IpAddr)]>,
    pub ports: Box<[ServicePort]>,
    pub source_ranges: Box<[IpNet]>,
    pub internal_policy: TrafficPolicy,
    pub external_policy: TrafficPolicy,
    pub affinity: Option<Seconds>,
    pub algorithm: Option<Algorithm>,
    pub forwarding: Option<Forwarding>,
    /// The sources that may use the Service's NodePorts, if it limits them.
    pub node_port_ranges: Option<Box<[IpNet]>>,
    /// False if the Service has opted out of the socket path.
    pub socket_lb: bool,
    pub health_check_port: Option<Port>,
    /// Whether to eject failing backends, if the Service's annotation says.
    pub ejects: Option<bool>,
    /// Whether to reset the connections of a backend that has vanished, if its annotation says.
    pub resets: Option<bool>,
    /// How long a new backend takes to reach its full weight.
    pub slow_start: Option<Seconds>,
    pub check: Option<Arc<Check>>,
    /// The weights are sorted by address, and take precedence over a slice's.
    pub weights: Box<[(IpAddr, Weight)]>,
    /// `kubectl describe` finds Events by this.
    pub uid: Option<Box<str>>,
    /// What is wrong with its annotations, for its owner.
    pub flaws: Box<[String]>,
}

/// How a client outside reaches a backend on another node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forwarding {
    /// Masqueraded, so that the answers come back through the first node.
    Snat,
    /// Direct server return: encapsulated to the backend's node, which answers the client itself.
    Dsr,
}

/// An active check of each backend of a Service.
#[derive(Debug, PartialEq, Eq)]
pub struct Check {
    pub request: CheckRequest,
    /// The port to check instead of the backend's own.
    pub port: Option<Port>,
    pub interval: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub enum CheckRequest {
    Handshake,
    /// Without a `host`, the header has the backend's address.
    Http {
        path: PathAndQuery,
        host: Option<Authority>,
        uses_tls: bool,
    },
    /// A query for a name's address. Without a name, any answer passes.
    Dns(Option<String>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub port: Port,
    pub node_port: Option<Port>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct EndpointSlice {
    /// The name of its Service, which is in the same namespace.
    pub service: Arc<str>,
    pub family: Family,
    pub ports: Box<[SlicePort]>,
    /// Sorted, so that a mere reordering is no change.
    pub endpoints: Box<[Endpoint]>,
    /// The weight of each of the slice's endpoints.
    pub weight: Weight,
    /// When the Pod or Service changed that led to this version.
    pub trigger_time: Option<SystemTime>,
    /// The endpoints that are pods, sorted.
    pub pods: Box<[PodName]>,
    /// As in [`Service::flaws`].
    pub flaws: Box<[String]>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodName {
    pub ip: IpAddr,
    /// A terminating pod's address may have gone to a new one.
    pub terminating: bool,
    pub name: Box<str>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlicePort {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub port: Port,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub placement: Arc<Placement>,
}

/// Where an endpoint runs and whom it should serve. Most endpoints of a node share one.
#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Placement {
    pub node: Option<String>,
    pub for_nodes: Vec<String>,
    pub for_zones: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// The primary address, then the first of the other family.
    pub ips: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    pub zone: Option<String>,
    /// Whether load balancers should send traffic here: false once the Node is on its way out.
    pub eligible: bool,
}
