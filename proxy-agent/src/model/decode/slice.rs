//! An EndpointSlice on the wire.

use std::sync::Arc;

use proxy_common::base::net::Family;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Flaw, Metadata, Wire, address, annotations, choose, each, nullable, parse, port, protocol,
};
use crate::model::{
    self, Kind, Object, Placement, PodName,
    intern::{NAMES, PLACEMENTS},
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a map")]
pub struct EndpointSlice {
    metadata: Metadata,
    address_type: Option<String>,
    #[serde(deserialize_with = "nullable")]
    ports: Vec<SlicePort>,
    /// Parsed one by one, so that a bad one loses no other.
    #[serde(deserialize_with = "nullable")]
    endpoints: Vec<Box<RawValue>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a map")]
struct SlicePort {
    name: Option<String>,
    protocol: Option<String>,
    /// The API server does not check the port's range.
    port: Option<i32>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a map")]
struct Endpoint {
    #[serde(deserialize_with = "nullable")]
    addresses: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    conditions: Conditions,
    node_name: Option<String>,
    #[serde(deserialize_with = "nullable")]
    hints: Hints,
    target_ref: Option<Target>,
}

#[derive(Deserialize)]
#[serde(expecting = "a map")]
struct Target {
    kind: Option<Box<str>>,
    name: Option<Box<str>>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "a map")]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a map")]
struct Hints {
    for_nodes: Option<Vec<Hint>>,
    for_zones: Option<Vec<Hint>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a map")]
struct Hint {
    name: String,
}

impl Wire for EndpointSlice {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn convert(self, skipped: &mut Vec<Flaw>) -> Result<Option<Object>, Flaw> {
        let Metadata { labels, annotations, .. } = self.metadata;
        let types = [("IPv4", Some(Family::V4)), ("IPv6", Some(Family::V6)), ("FQDN", None)];
        let family = match self.address_type {
            Some(_) => choose(&self.address_type, &types),
            None => Err("missing: set it to IPv4 or IPv6".into()),
        };
        let family = family.map_err(|cause| Flaw::new("addressType", cause))?;
        let (Some(family), Some(service)) = (family, labels.service) else { return Ok(None) };

        let mut ports = each("ports", self.ports, skipped, SlicePort::convert);
        let mut pods = Vec::new();
        let mut endpoints = each("endpoints", self.endpoints, skipped, |json| {
            let mut wire = parse::<Endpoint>(&*json).map_err(|flaw| flaw.to_string())?;
            let pod = wire.target_ref.take().filter(|it| it.kind.as_deref() == Some("Pod"));
            let endpoint @ model::Endpoint { ip, terminating, .. } = wire.convert(family)?;
            pods.extend(pod.and_then(|pod| Some(PodName { ip, terminating, name: pod.name? })));
            Ok(Some(endpoint))
        });
        pods.sort_unstable();
        ports.sort_unstable();
        endpoints.sort_unstable();
        annotations.report_strays(Kind::EndpointSlice, skipped);
        Ok(Some(Object::EndpointSlice(Arc::new(model::EndpointSlice {
            service: service.into(),
            family,
            ports: ports.into(),
            endpoints: endpoints.into(),
            weight: annotations.weight(skipped),
            trigger_time: annotations.trigger_time(),
            pods: pods.into(),
            flaws: annotations::flaws(skipped),
        }))))
    }
}

impl SlicePort {
    fn convert(self) -> Result<Option<model::SlicePort>, String> {
        let number = self.port.map(|n| n.try_into().map_err(|_| format!("{n} is not a port")));
        let (Some(name), Some(port)) = (self.name, port(number.transpose()?)) else {
            return Ok(None);
        };
        let protocol = protocol(&self.protocol)?;
        Ok(Some(model::SlicePort { name: NAMES.share(name), protocol, port }))
    }
}

impl Endpoint {
    fn convert(self, family: Family) -> Result<model::Endpoint, String> {
        let ip = address::unicast(self.addresses.first().ok_or("it has no addresses")?)?;
        if ip.is_loopback() {
            return Err(format!("{ip} is a loopback address: use one that clients can reach"));
        }
        if Family::of(ip) != family {
            return Err(format!("{ip} does not match the slice's addressType, {family}"));
        }
        let names =
            |hints: Option<Vec<Hint>>| hints.into_iter().flatten().map(|hint| hint.name).collect();
        Ok(model::Endpoint {
            ip,
            ready: self.conditions.ready.unwrap_or(true),
            serving: self.conditions.serving.unwrap_or(true),
            terminating: self.conditions.terminating.unwrap_or(false),
            placement: PLACEMENTS.share(Placement {
                node: self.node_name,
                for_nodes: names(self.hints.for_nodes),
                for_zones: names(self.hints.for_zones),
            }),
        })
    }
}
