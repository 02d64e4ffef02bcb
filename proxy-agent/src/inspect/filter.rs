//! Narrows a command's output to some Services or addresses.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use anyhow::Result;
use proxy_common::service::ServiceId;

use super::view::ServicePort;
use crate::dataplane::Reader;

#[derive(Debug, clap::Args)]
pub struct Filter {
    /// Only Services in this namespace
    #[arg(short, long)]
    namespace: Option<String>,

    /// Only Services of this name
    #[arg(short, long, value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,

    /// Only what involves this frontend, backend or client
    #[arg(short, long, value_name = "IP|IP:PORT|:PORT")]
    address: Option<Pattern>,
}

impl Filter {
    /// `None` stands for a Service that has been deleted.
    pub fn takes_service(&self, port: Option<&ServicePort>) -> bool {
        let Some(port) = port else { return self.namespace.is_none() && self.service.is_none() };
        self.namespace.as_ref().is_none_or(|namespace| *namespace == port.namespace)
            && self.service.as_ref().is_none_or(|service| match service.split_once('/') {
                Some((namespace, name)) => namespace == port.namespace && name == port.name,
                None => *service == port.name,
            })
    }

    pub fn takes_any(&self, addresses: impl IntoIterator<Item = SocketAddr>) -> bool {
        self.address.is_none_or(|Pattern { ip, port }| {
            addresses.into_iter().any(|address| {
                ip.is_none_or(|ip| ip.to_canonical() == address.ip())
                    && port.is_none_or(|port| port == address.port())
            })
        })
    }
}

/// The name of every Service port in the maps.
pub fn service_ports(reader: &Reader) -> Result<HashMap<ServiceId, ServicePort>> {
    Ok(reader.labels()?.into_iter().map(|(id, label)| (id, label.into())).collect())
}

#[derive(Clone, Copy, Debug)]
struct Pattern {
    ip: Option<IpAddr>,
    port: Option<u16>,
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(address) = text.parse::<SocketAddr>() {
            Ok(Self { ip: Some(address.ip()), port: Some(address.port()) })
        } else if let Ok(ip) = text.parse() {
            Ok(Self { ip: Some(ip), port: None })
        } else if let Some(Ok(port)) = text.strip_prefix(':').map(str::parse) {
            Ok(Self { ip: None, port: Some(port) })
        } else {
            Err("write it like 10.96.0.1, 10.96.0.1:443, [fd00::1]:443 or :443")
        }
    }
}
