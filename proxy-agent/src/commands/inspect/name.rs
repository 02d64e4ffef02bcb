//! A Service, or one of its ports, as people name it.

use std::{collections::BTreeSet, fmt, str::FromStr};

use anyhow::{Result, ensure};
use proxy_common::service::{FrontendKey, FrontendKind};

use super::{
    output::joined,
    view::{ServicePort, service_ports},
};
use crate::reader::Reader;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub namespace: Option<String>,
    pub name: String,
    /// The port's number or name.
    pub port: Option<String>,
}

pub struct Found {
    pub port: ServicePort,
    pub key: FrontendKey,
    pub kind: FrontendKind,
}

impl Name {
    pub const SHAPE: &str = "NAMESPACE/NAME[:PORT]";

    /// The frontends that have an address of their own, in order. There is at least one.
    pub fn find(&self, reader: &Reader) -> Result<Vec<Found>> {
        let mut ports = service_ports(reader)?;
        ports.retain(|_, port| {
            port.name == self.name && self.namespace.as_ref().is_none_or(|it| *it == port.namespace)
        });
        let frontends = reader.frontends()?.into_iter();
        let mut found = Vec::from_iter(frontends.filter_map(|(key, frontend)| {
            let port = ports.get(&frontend.service)?.clone();
            (frontend.kind != FrontendKind::NodePort).then_some(Found {
                port,
                key,
                kind: frontend.kind,
            })
        }));
        let service = Self { port: None, ..self.clone() };
        ensure!(
            !found.is_empty(),
            "this node serves no Service {service}: it may be headless, or in another namespace; \
             the command `services` lists all"
        );
        let namespaces = BTreeSet::from_iter(
            found.iter().map(|it| it.port.namespace.escape_debug().to_string()),
        );
        ensure!(
            namespaces.len() == 1,
            "the namespaces {} each have a Service {service}: write NAMESPACE/{service}",
            joined(namespaces)
        );
        let numbers = BTreeSet::from_iter(found.iter().map(|it| it.key.port.number));
        found.retain(|Found { port, key, .. }| {
            self.port
                .as_ref()
                .is_none_or(|it| *it == port.port_name || it.parse() == Ok(key.port.number))
        });
        ensure!(!found.is_empty(), "there is no port {self}: the Service has {}", joined(numbers));
        found.sort_by_key(|it| (it.kind, it.key.port.number, it.key));
        Ok(found)
    }
}

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (service, port) =
            text.split_once(':').map_or((text, None), |(it, port)| (it, Some(port)));
        let (namespace, name) =
            service.split_once('/').map_or((None, service), |(of, it)| (Some(of), it));
        let is_label = |text: &str| {
            !text.is_empty()
                && text.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        if ![namespace, Some(name), port].into_iter().flatten().all(is_label) {
            return Err("write it like default/web, default/web:80 or default/web:http");
        }
        Ok(Self {
            namespace: namespace.map(Into::into),
            name: name.into(),
            port: port.map(Into::into),
        })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.namespace.iter().try_for_each(|namespace| write!(f, "{namespace}/"))?;
        f.write_str(&self.name)?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_prints_as_it_was_written_and_an_address_is_none() {
        for text in ["web", "web:80", "default/web", "kube-system/kube-dns:dns-tcp"] {
            assert_eq!(text.parse::<Name>().unwrap().to_string(), text);
        }
        for text in ["", "/web", "a/b/c", "web:", "Web", "10.96.0.1:80", "[fd00::1]:80", "fd00::1"]
        {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }
}
