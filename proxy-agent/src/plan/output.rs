//! What the plan hands to the dataplane. Equal inputs give equal plans, in the same order.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use ipnet::IpNet;
use proxy_common::{
    base::net::{Family, Port, Protocol, Seconds},
    service::{Algorithm, EndpointState, FrontendKind, TrafficPolicy},
};

use crate::model::{Placement, Weight};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePlan {
    pub ports: Box<[PortPlan]>,
    pub health_check: Option<HealthCheckPlan>,
    pub refusals: BTreeSet<Refusal>,
}

/// Something that a Service asks for and does not get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    DirectReturn,
    TooManyAddresses,
}

impl Refusal {
    /// The reason and the note of the refusal's Event.
    pub fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::DirectReturn => (
                "DirectReturnNotAllowed",
                "it is masqueraded, because direct return bypasses the nodes' firewalls and the \
                 annotation forwarding: dsr needs agents that run with --forwarding=annotated",
            ),
            Self::TooManyAddresses => (
                "TooManyAddresses",
                "some of its external addresses are not served, because they make over 100,000 \
                 pairs with its endpoints; spread them over several Services",
            ),
        }
    }
}

/// One port of a Service in one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortPlan {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub family: Family,
    pub algorithm: Algorithm,
    /// False if the Service has opted out of the socket path.
    pub socket_lb: bool,
    /// How long ClientIP affinity lasts, if the Service has it.
    pub affinity: Option<Seconds>,
    pub frontends: Box<[FrontendPlan]>,
    /// Every endpoint, usable or not, sorted by address and without duplicates.
    pub endpoints: Box<[EndpointPlan]>,
    /// Where each endpoint runs, if clients outside are to be served by direct return. Otherwise empty.
    pub backend_nodes: Box<[Arc<Placement>]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FrontendPlan {
    pub kind: FrontendKind,
    /// A NodePort has the unspecified address of its family.
    pub address: SocketAddr,
    pub policy: TrafficPolicy,
    /// The sources that may connect, all of the frontend's family. Empty admits every source.
    pub source_ranges: Box<[IpNet]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointPlan {
    pub address: SocketAddr,
    pub state: EndpointState,
    pub weight: Weight,
}

/// What a `healthCheckNodePort` answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheckPlan {
    pub port: Port,
    /// The number of distinct ready addresses on this node, for each family of the Service.
    pub local_endpoints: Vec<(Family, usize)>,
}
