//! The names of Services and pods, which the maps hold for tools.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use proxy_common::{
    features::pod_names::PodKey,
    service::{Label, ServiceId, ServiceLabel},
};
use serde::{Deserialize, Serialize};

use super::Reader;
use crate::{
    bpf::map::{self, Map},
    util::digest::digest,
};

/// It is for one listing or batch, since the agent replaces a map that has grown.
pub struct Names {
    services: Map<ServiceId, ServiceLabel>,
    pods: Map<PodKey, Label>,
}

impl Reader {
    pub(crate) fn names(&self) -> Result<Names> {
        Ok(Names { services: self.pins.map(&map::SERVICES)?, pods: self.pins.map(&map::PODS)? })
    }
}

impl Names {
    pub fn service(&self, service: ServiceId) -> Result<Option<ServicePort>> {
        Ok(self.services.get(&service)?.map(Into::into))
    }

    /// `None` for a backend that is no pod, or has left the Service.
    pub fn pod(&self, service: Option<&ServicePort>, backend: SocketAddr) -> Option<String> {
        let ServicePort { namespace, name, .. } = service?;
        self.pods.get(&pod_key(namespace, name, backend.ip())).ok()?.map(text)
    }
}

pub fn pod_key(namespace: &str, service: &str, ip: IpAddr) -> PodKey {
    PodKey { addr: ip.into(), service_digest: digest(&[namespace.as_bytes(), service.as_bytes()]) }
}

fn text(label: Label) -> String {
    String::from_utf8_lossy(label.as_bytes()).into_owned()
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicePort {
    pub namespace: String,
    pub name: String,
    pub port_name: String,
}

impl From<ServiceLabel> for ServicePort {
    fn from(label: ServiceLabel) -> Self {
        let [namespace, name, port_name] = [label.namespace, label.name, label.port_name].map(text);
        Self { namespace, name, port_name }
    }
}

impl fmt::Display for ServicePort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let colon = if self.port_name.is_empty() { "" } else { ":" };
        write!(f, "{}/{}{colon}{}", self.namespace, self.name, self.port_name)
    }
}
