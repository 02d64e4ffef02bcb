//! A Service on the wire.

use std::{collections::HashSet, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use proxy_common::{
    base::net::Seconds,
    service::{FrontendKind, TrafficPolicy},
};
use serde::Deserialize;

use super::{Flaw, Metadata, Wire, address, annotations, choose, each, nullable, port, protocol};
use crate::model::{self, Kind, Object, intern::NAMES};

const DEFAULT_AFFINITY: u32 = 3 * 60 * 60;
const MAX_AFFINITY: u32 = 24 * 60 * 60;

const POLICIES: [(&str, TrafficPolicy); 2] =
    [("Cluster", TrafficPolicy::Cluster), ("Local", TrafficPolicy::Local)];

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a map")]
pub struct Service {
    metadata: Metadata,
    #[serde(deserialize_with = "nullable")]
    spec: Spec,
    #[serde(deserialize_with = "nullable")]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a map")]
struct Spec {
    r#type: Option<String>,
    #[serde(rename = "clusterIP", deserialize_with = "nullable")]
    cluster_ip: String,
    #[serde(rename = "clusterIPs", deserialize_with = "nullable")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs", deserialize_with = "nullable")]
    external_ips: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    ports: Vec<ServicePort>,
    #[serde(deserialize_with = "nullable")]
    load_balancer_source_ranges: Vec<String>,
    internal_traffic_policy: Option<String>,
    external_traffic_policy: Option<String>,
    health_check_node_port: Option<u16>,
    session_affinity: Option<String>,
    session_affinity_config: Option<AffinityConfig>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a map")]
struct ServicePort {
    name: Option<String>,
    protocol: Option<String>,
    port: Option<u16>,
    node_port: Option<u16>,
}

#[derive(Deserialize)]
#[serde(expecting = "a map")]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIpConfig>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a map")]
struct ClientIpConfig {
    timeout_seconds: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a map")]
struct Status {
    load_balancer: Option<LoadBalancer>,
}

#[derive(Deserialize)]
#[serde(expecting = "a map")]
struct LoadBalancer {
    ingress: Option<Vec<Ingress>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a map")]
struct Ingress {
    ip: Option<String>,
    ip_mode: Option<String>,
}

impl Wire for Service {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn convert(self, skipped: &mut Vec<Flaw>) -> Result<Option<Object>, Flaw> {
        let Self { metadata, spec, status } = self;
        let first_ip = spec.cluster_ips.first().unwrap_or(&spec.cluster_ip);
        if spec.r#type.as_deref() == Some("ExternalName") || ["", "None"].contains(&&**first_ip) {
            return Ok(None);
        }
        let policy = |field, text| choose(text, &POLICIES).map_err(|cause| Flaw::new(field, cause));
        let external_policy = policy("spec.externalTrafficPolicy", &spec.external_traffic_policy)?;
        let health_checked = spec.r#type.as_deref() == Some("LoadBalancer")
            && external_policy == TrafficPolicy::Local;
        let (addresses, ports) = (spec.addresses(status, skipped)?, spec.ports()?);
        let Metadata { annotations, uid, .. } = metadata;
        annotations.report_strays(Kind::Service, skipped);
        Ok(Some(Object::Service(Arc::new(model::Service {
            addresses,
            source_ranges: spec.source_ranges(skipped)?,
            internal_policy: policy("spec.internalTrafficPolicy", &spec.internal_traffic_policy)?,
            external_policy,
            affinity: spec.affinity()?,
            algorithm: annotations.algorithm(skipped),
            forwarding: annotations.forwarding(skipped),
            node_port_ranges: annotations.node_port_ranges(skipped),
            socket_lb: annotations.socket_lb(skipped),
            health_check_port: port(spec.health_check_node_port).filter(|_| health_checked),
            ejects: annotations.ejects(skipped),
            resets: annotations.resets(skipped),
            slow_start: annotations.slow_start(skipped),
            check: annotations.check(&ports, skipped).map(Arc::new),
            weights: annotations.weights(skipped),
            ports,
            uid,
            flaws: annotations::flaws(skipped),
        }))))
    }
}

impl Spec {
    fn addresses(
        &self,
        status: Status,
        skipped: &mut Vec<Flaw>,
    ) -> Result<Box<[(FrontendKind, IpAddr)]>, Flaw> {
        let frontend = |kind, text: &str| address::unicast(text).map(|ip| Some((kind, ip)));
        let cluster_ip = |text: &String| frontend(FrontendKind::ClusterIp, text);
        let mut addresses = each("spec.clusterIPs", &self.cluster_ips, skipped, cluster_ip);
        if addresses.is_empty() {
            let first = cluster_ip(self.cluster_ips.first().unwrap_or(&self.cluster_ip));
            addresses.extend(first.map_err(|cause| Flaw::new("spec.clusterIP", cause))?);
        }
        if addresses.len() > 2 || matches!(addresses[..], [a, b] if a.1.is_ipv4() == b.1.is_ipv4())
        {
            return Err(Flaw::new("spec.clusterIPs", "give at most one address of each family"));
        }

        let ingress = status.load_balancer.and_then(|status| status.ingress).unwrap_or_default();
        addresses.extend(each("status.loadBalancer.ingress", ingress, skipped, |ingress| {
            match (ingress.ip.as_deref(), ingress.ip_mode.as_deref()) {
                (Some(ip), None | Some("VIP")) if !ip.is_empty() => {
                    frontend(FrontendKind::LoadBalancer, ip)
                }
                _ => Ok(None),
            }
        }));
        addresses.extend(each("spec.externalIPs", &self.external_ips, skipped, |ip| {
            frontend(FrontendKind::ExternalIp, ip)
        }));
        // An address that is given twice keeps the kind that takes precedence.
        addresses.sort_unstable_by_key(|&(kind, ip)| (ip, kind));
        addresses.dedup_by_key(|(_, ip)| *ip);
        addresses.sort_unstable();
        Ok(addresses.into())
    }

    fn ports(&self) -> Result<Box<[model::ServicePort]>, Flaw> {
        let mut names = HashSet::new();
        let mut ports = Vec::with_capacity(self.ports.len());
        for (index, entry) in self.ports.iter().enumerate() {
            let flaw = |key, cause: &str| Flaw::new(format!("spec.ports[{index}].{key}"), cause);
            let name = entry.name.as_deref().unwrap_or_default();
            let protocol = protocol(&entry.protocol).map_err(|cause| flaw("protocol", &cause))?;
            if !names.insert((name, protocol)) {
                return Err(flaw("name", "give each port a name of its own"));
            }
            ports.push(model::ServicePort {
                name: NAMES.share(name),
                protocol,
                port: port(entry.port).ok_or_else(|| flaw("port", "must be from 1 to 65535"))?,
                node_port: port(entry.node_port),
            });
        }
        Ok(ports.into())
    }

    fn source_ranges(&self, skipped: &mut Vec<Flaw>) -> Result<Box<[IpNet]>, Flaw> {
        let (field, texts) = ("spec.loadBalancerSourceRanges", &self.load_balancer_source_ranges);
        let mut ranges = each(field, texts, skipped, |text| address::cidr(text).map(Some));
        // A family without ranges is open to all, which a typing error must not bring about.
        for (index, text) in texts.iter().enumerate() {
            if let Err(cause) = address::cidr(text)
                && !ranges.iter().any(|range| range.addr().is_ipv6() == text.contains(':'))
            {
                return Err(Flaw::new(format!("{field}[{index}]"), cause));
            }
        }
        ranges.sort_unstable();
        ranges.dedup();
        Ok(ranges.into())
    }

    fn affinity(&self) -> Result<Option<Seconds>, Flaw> {
        let enabled = choose(&self.session_affinity, &[("None", false), ("ClientIP", true)]);
        if !enabled.map_err(|cause| Flaw::new("spec.sessionAffinity", cause))? {
            return Ok(None);
        }
        let config = self.session_affinity_config.as_ref().and_then(|c| c.client_ip.as_ref());
        match config.and_then(|config| config.timeout_seconds).unwrap_or(DEFAULT_AFFINITY) {
            timeout @ 1..=MAX_AFFINITY => Ok(Some(Seconds::new(timeout))),
            timeout => Err(Flaw::new(
                "spec.sessionAffinityConfig.clientIP.timeoutSeconds",
                format!("{timeout} is not from 1 to {MAX_AFFINITY}"),
            )),
        }
    }
}
