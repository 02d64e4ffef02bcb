//! Narrows a command's output to some Services or addresses.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use anyhow::Result;

use super::{name::Name, view::ServicePort};
use crate::reader::Reader;

#[derive(Debug, clap::Args)]
pub struct Filter {
    /// Only this Service, or this port of it
    #[arg(value_name = Name::SHAPE)]
    name: Option<Name>,

    /// Only Services in this namespace
    #[arg(short, long)]
    namespace: Option<String>,

    /// Only Services of this name
    #[arg(short, long, value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,

    /// Only what involves one of these frontends, backends or clients
    #[arg(short, long, value_name = "IP|IP:PORT|:PORT", value_delimiter = ',')]
    address: Vec<Pattern>,
}

/// A filter whose name has been looked up.
pub struct Selection<'a> {
    filter: &'a Filter,
    named: Option<BTreeSet<ServicePort>>,
}

impl Filter {
    pub fn select(&self, reader: &Reader) -> Result<Selection<'_>> {
        let find = |name: &Name| {
            let namespace = name.namespace.clone().or(self.namespace.clone());
            Name { namespace, ..name.clone() }.find(reader)
        };
        let found = self.name.as_ref().map(find).transpose()?;
        let named = found.map(|found| found.into_iter().map(|it| it.port).collect());
        Ok(Selection { filter: self, named })
    }
}

impl Selection<'_> {
    pub fn names_a_service(&self) -> bool {
        self.named.is_some() || self.filter.service.is_some()
    }

    /// `None` stands for a Service that has been deleted.
    pub fn takes_service(&self, port: Option<&ServicePort>) -> bool {
        let Filter { namespace, service, .. } = self.filter;
        // A name has taken its namespace already, and may have had one of its own.
        let namespace = namespace.as_ref().filter(|_| self.named.is_none());
        let Some(port) = port else { return namespace.is_none() && !self.names_a_service() };
        self.named.as_ref().is_none_or(|named| named.contains(port))
            && namespace.is_none_or(|namespace| *namespace == port.namespace)
            && service.as_ref().is_none_or(|service| match service.split_once('/') {
                Some((namespace, name)) => namespace == port.namespace && name == port.name,
                None => *service == port.name,
            })
    }

    pub fn takes_any(&self, addresses: impl IntoIterator<Item = SocketAddr>) -> bool {
        let is_taken = |address: SocketAddr| {
            self.filter.address.iter().any(|Pattern { ip, port }| {
                ip.is_none_or(|ip| ip.to_canonical() == address.ip())
                    && port.is_none_or(|port| port == address.port())
            })
        };
        self.filter.address.is_empty() || addresses.into_iter().any(is_taken)
    }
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
