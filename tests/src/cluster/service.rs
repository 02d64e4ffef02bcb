//! A Service with its endpoints, and the objects that Kubernetes would hold for it.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{
    Dual, ECHO_PORT, Family, Protocol,
    addresses::{EXTERNAL_IP_RANGE, LOAD_BALANCER_RANGE, SERVICE_RANGE},
};

const MOST_ENDPOINTS_IN_A_SLICE: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceType {
    ClusterIp,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    /// Unused by a Service of type ClusterIP.
    pub node_port: u16,
    pub target_port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub ips: Dual<IpAddr>,
    pub node: Option<String>,
    pub pod: Option<String>,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub for_zone: Option<String>,
    pub for_node: Option<String>,
    /// In place of the target ports of the Service, as when pods resolve a port name differently.
    pub port: Option<u16>,
}

impl Endpoint {
    pub fn new(ips: Dual<IpAddr>) -> Self {
        let (node, pod, for_zone, for_node, port) = Default::default();
        Self {
            ips,
            node,
            pod,
            ready: true,
            serving: true,
            terminating: false,
            for_zone,
            for_node,
            port,
        }
    }

    pub fn on(self, node: &str) -> Self {
        Self { node: Some(node.into()), ..self }
    }

    pub fn unready(self) -> Self {
        Self { ready: false, serving: false, ..self }
    }

    /// Still serving, unless it is also [`Self::unready`].
    pub fn terminating(self) -> Self {
        Self { ready: false, terminating: true, ..self }
    }

    pub fn for_zone(self, zone: &str) -> Self {
        Self { for_zone: Some(zone.into()), ..self }
    }

    pub fn for_node(self, node: &str) -> Self {
        Self { for_node: Some(node.into()), ..self }
    }

    pub fn port(self, port: u16) -> Self {
        Self { port: Some(port), ..self }
    }

    fn object(&self, family: Family) -> Value {
        let hint = |name: &Option<String>| name.as_ref().map(|name| json!([{ "name": name }]));
        let Self { ready, serving, terminating, .. } = self;
        json!({
            "addresses": [self.ips.get(family)],
            "conditions": { "ready": ready, "serving": serving, "terminating": terminating },
            "nodeName": self.node,
            "targetRef": self.pod.as_ref().map(|name| json!({ "kind": "Pod", "name": name })),
            "hints": { "forZones": hint(&self.for_zone), "forNodes": hint(&self.for_node) },
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let words = [
            Some(self.ips.v4.to_string()),
            self.port.map(|port| format!("port {port}")),
            self.node.as_ref().map(|node| format!("on {node}")),
            self.ready.then(|| "ready".into()),
            self.serving.then(|| "serving".into()),
            self.terminating.then(|| "terminating".into()),
            self.for_zone.as_ref().map(|zone| format!("for {zone}")),
            self.for_node.as_ref().map(|node| format!("for {node}")),
        ];
        f.write_str(&words.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}

/// Comes from [`crate::Lab::service`]. Change it and apply it again to update the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    /// Decides the addresses and the node ports.
    pub number: u16,
    pub kind: ServiceType,
    pub families: Vec<Family>,
    pub ports: Vec<ServicePort>,
    pub endpoints: Vec<Endpoint>,
    /// The endpoints are dealt into at least this many slices of each family.
    pub slices: usize,
    pub has_external_ips: bool,
    pub internal_local: bool,
    pub external_local: bool,
    pub affinity_seconds: Option<u32>,
    pub source_ranges: Vec<IpNet>,
    /// `ipMode: Proxy`.
    pub proxied_ingress: bool,
    /// Of the Service, and so of its slices.
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

impl Service {
    /// A dual-stack ClusterIP Service in `default` that leads port 80 to [`ECHO_PORT`].
    pub fn new(name: &str, number: u16, protocols: &[Protocol]) -> Self {
        let port = |&protocol: &Protocol| ServicePort {
            name: protocol.to_string().to_lowercase(),
            protocol,
            port: 80,
            node_port: 30000 + number,
            target_port: ECHO_PORT,
        };
        Self {
            namespace: "default".into(),
            name: name.into(),
            number,
            kind: ServiceType::ClusterIp,
            families: Family::BOTH.into(),
            ports: protocols.iter().map(port).collect(),
            endpoints: Vec::new(),
            slices: 1,
            has_external_ips: false,
            internal_local: false,
            external_local: false,
            affinity_seconds: None,
            source_ranges: Vec::new(),
            proxied_ingress: false,
            labels: BTreeMap::new(),
            annotations: BTreeMap::new(),
        }
    }

    pub fn endpoints(self, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        Self { endpoints: endpoints.into_iter().collect(), ..self }
    }

    pub fn with_node_port(self) -> Self {
        Self { kind: ServiceType::NodePort, ..self }
    }

    /// Gives the Service every kind of frontend: node port, external IP and load balancer.
    pub fn exposed(self) -> Self {
        Self { kind: ServiceType::LoadBalancer, has_external_ips: true, ..self }
    }

    pub fn internal_local(self) -> Self {
        Self { internal_local: true, ..self }
    }

    pub fn external_local(self) -> Self {
        Self { external_local: true, ..self }
    }

    pub fn affinity(self, seconds: u32) -> Self {
        Self { affinity_seconds: Some(seconds), ..self }
    }

    pub fn source_ranges(self, ranges: impl IntoIterator<Item = IpNet>) -> Self {
        Self { source_ranges: ranges.into_iter().collect(), ..self }
    }

    pub fn only(self, family: Family) -> Self {
        Self { families: vec![family], ..self }
    }

    pub fn target_port(mut self, target: u16) -> Self {
        self.ports.iter_mut().for_each(|port| port.target_port = target);
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.annotations.insert(key.into(), value.into());
        self
    }

    pub fn algorithm(self, name: &str) -> Self {
        self.annotation("kube-ebpf-proxy.io/algorithm", name)
    }

    pub fn direct_return(self) -> Self {
        self.annotation("kube-ebpf-proxy.io/forwarding", "dsr")
    }

    pub fn ejects(self, is_on: bool) -> Self {
        self.annotation("kube-ebpf-proxy.io/eject-failing-backends", &is_on.to_string())
    }

    /// The ClusterIP with the first port.
    pub fn cluster_ip(&self, family: Family) -> SocketAddr {
        self.frontend(SERVICE_RANGE, family)
    }

    pub fn external_ip(&self, family: Family) -> SocketAddr {
        self.frontend(EXTERNAL_IP_RANGE, family)
    }

    pub fn load_balancer(&self, family: Family) -> SocketAddr {
        self.frontend(LOAD_BALANCER_RANGE, family)
    }

    /// The first node port, on an address of a node.
    pub fn node_port(&self, ip: IpAddr) -> SocketAddr {
        SocketAddr::new(ip, self.ports[0].node_port)
    }

    /// The port that a load balancer with the Local policy has.
    pub fn health_check_port(&self) -> u16 {
        32767 - self.number
    }

    fn frontend(&self, range: Dual<IpNet>, family: Family) -> SocketAddr {
        range.nth(self.number.into()).at(family, self.ports[0].port)
    }

    fn ips(&self, range: Dual<IpNet>) -> Vec<IpAddr> {
        self.families.iter().map(|&family| self.frontend(range, family).ip()).collect()
    }

    /// The EndpointSlices, then the Service.
    pub fn objects(&self) -> Vec<Value> {
        let mut objects = self.slice_objects();
        objects.push(self.service_object());
        objects.iter_mut().for_each(remove_nulls);
        objects
    }

    fn service_object(&self) -> Value {
        let policy = |local| if local { "Local" } else { "Cluster" };
        let has_node_ports = self.kind != ServiceType::ClusterIp;
        let balanced = self.kind == ServiceType::LoadBalancer;
        let port = |port: &ServicePort| {
            json!({
                "name": port.name,
                "protocol": port.protocol.to_string(),
                "port": port.port,
                "targetPort": port.target_port,
                "nodePort": has_node_ports.then_some(port.node_port),
            })
        };
        let mode = if self.proxied_ingress { "Proxy" } else { "VIP" };
        let ingress = |ip| json!({ "ip": ip, "ipMode": mode });
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {
                "namespace": self.namespace,
                "name": self.name,
                "labels": self.labels,
                "annotations": self.annotations,
            },
            "spec": {
                "type": match self.kind {
                    ServiceType::ClusterIp => "ClusterIP",
                    ServiceType::NodePort => "NodePort",
                    ServiceType::LoadBalancer => "LoadBalancer",
                },
                "clusterIP": self.ips(SERVICE_RANGE)[0],
                "clusterIPs": self.ips(SERVICE_RANGE),
                "ipFamilies": self.families.iter().map(Family::to_string).collect::<Vec<_>>(),
                "ipFamilyPolicy":
                    if self.families.len() == 1 { "SingleStack" } else { "RequireDualStack" },
                "ports": self.ports.iter().map(port).collect::<Vec<_>>(),
                "externalIPs": self.has_external_ips.then(|| self.ips(EXTERNAL_IP_RANGE)),
                "internalTrafficPolicy": policy(self.internal_local),
                "externalTrafficPolicy":
                    (has_node_ports || self.has_external_ips).then(|| policy(self.external_local)),
                "healthCheckNodePort":
                    (balanced && self.external_local).then(|| self.health_check_port()),
                "loadBalancerSourceRanges": balanced.then_some(&self.source_ranges),
                "sessionAffinity": self.affinity_seconds.map_or("None", |_| "ClientIP"),
                "sessionAffinityConfig": self.affinity_seconds
                    .map(|seconds| json!({ "clientIP": { "timeoutSeconds": seconds } })),
            },
            "status": balanced.then(|| {
                let ingress: Vec<_> = self.ips(LOAD_BALANCER_RANGE).into_iter().map(ingress).collect();
                json!({ "loadBalancer": { "ingress": ingress } })
            }),
        })
    }

    fn slice_objects(&self) -> Vec<Value> {
        let count = self.slices.max(self.endpoints.len().div_ceil(MOST_ENDPOINTS_IN_A_SLICE));
        let mut groups = BTreeMap::<_, Vec<_>>::from([((None, 0), Vec::new())]);
        for (place, endpoint) in self.endpoints.iter().enumerate() {
            groups.entry((endpoint.port, place % count)).or_default().push(endpoint);
        }
        let mut slices = Vec::new();
        for &family in &self.families {
            for (number, ((port, _), endpoints)) in groups.iter().enumerate() {
                slices.push(self.slice_object(family, number, *port, endpoints));
            }
        }
        slices
    }

    fn slice_object(
        &self,
        family: Family,
        number: usize,
        target_port: Option<u16>,
        endpoints: &[&Endpoint],
    ) -> Value {
        let mut labels = self.labels.clone();
        labels.insert("kubernetes.io/service-name".into(), self.name.clone());
        let port = |port: &ServicePort| {
            let number = target_port.unwrap_or(port.target_port);
            json!({ "name": port.name, "protocol": port.protocol.to_string(), "port": number })
        };
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": self.namespace,
                "name": format!("{}-{family}-{number}", self.name).to_lowercase(),
                "labels": labels,
            },
            "addressType": family.to_string(),
            "ports": self.ports.iter().map(port).collect::<Vec<_>>(),
            "endpoints": endpoints.iter().map(|one| one.object(family)).collect::<Vec<_>>(),
        })
    }
}

/// Leaves out absent fields, as the API server does.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        Value::Object(fields) => fields.retain(|_, field| {
            remove_nulls(field);
            !field.is_null() && field.as_object().is_none_or(|inner| !inner.is_empty())
        }),
        _ => {}
    }
}
