//! Builds a scene: a node for each contender, one for remote backends, and the Services.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::Range,
};

use ipnet::Ipv4Net;
use serde_json::json;
use tests::{Dual, Endpoint, Family, Lab, MANIFESTS, Node, Pod, Protocol, Service, concurrently};

use crate::scene::{Contender, Part, Scene, USUAL_ENDPOINTS};

/// Where backends serve the measured traffic.
pub const PORT: u16 = 9000;
/// A port of the backends that no Service names.
pub const OTHER_PORT: u16 = 8000;
/// The endpoints of the Service that changes. The remote pod answers on all of them.
const CHANGING_ENDPOINTS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 19, 224, 0), 19);
/// Addresses that only fill tables. Nothing is ever sent to them.
const FILLER_ENDPOINTS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const FILLER_CLUSTER_IPS: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 1);
const SERVICES_IN_A_FILE: usize = 500;

pub struct Stage {
    pub scene: Scene,
    pub sites: Vec<Site>,
    pub remote: Backend,
    /// Its name sorts last, so a proxy that answers for it has been through its list.
    changing: Service,
    // Last, because it must outlive its pods.
    pub lab: Lab,
}

/// What is on a contender's node.
pub struct Site {
    pub contender: Contender,
    pub client: Pod,
    pub backend: Backend,
    node: usize,
}

/// One pod with an address for each endpoint, so that one thread can serve them all.
pub struct Backend {
    pub pod: Pod,
    pub addresses: Vec<Dual<IpAddr>>,
    /// Several, because what iptables costs depends on a Service's place in its chain.
    pub services: Vec<Service>,
}

impl Stage {
    pub fn new(scene: Scene, contenders: Vec<Contender>) -> Self {
        let nodes = contenders.len() as u8 + 1;
        let builder = Lab::builder().no_proxy().nodes(nodes).shape(scene.shape());
        let builder = if scene.part == Part::Bare { builder.bare() } else { builder };
        let lab = if scene.has_api_server() { builder.api_server() } else { builder }.start();

        let sample = (scene.services / 100).clamp(1, 100);
        let site = |(place, &contender): (usize, &Contender)| {
            let node = &lab.nodes()[place];
            let services = if contender == Contender::NoProxy { 0 } else { sample };
            let backend = Backend::new(&lab, node, services);
            Site { contender, client: node.pod("client"), backend, node: place }
        };
        let sites: Vec<_> = contenders.iter().enumerate().map(site).collect();
        let remote_node = &lab.nodes()[contenders.len()];
        let remote = Backend::new(&lab, remote_node, sample);
        let changing = changing_service(&lab, remote_node, &remote.pod, scene.endpoints);
        let stage = Self { scene, sites, remote, changing, lab };
        stage.fill();
        stage
    }

    pub fn node(&self, site: &Site) -> &Node {
        &self.lab.nodes()[site.node]
    }

    /// The Service that changes, with its endpoints on a given port.
    pub fn changing(&self, port: u16) -> Service {
        let endpoints = self.changing.endpoints.iter().map(|endpoint| endpoint.clone().port(port));
        self.changing.clone().endpoints(endpoints)
    }

    /// Counted as the agent's limit does: once for each port and family.
    pub fn endpoints(&self) -> usize {
        let count = |one: &Service| one.endpoints.len() * one.ports.len() * one.families.len();
        let served: usize = self.measured().chain([&self.changing]).map(count).sum();
        served + self.fillers().len() * self.scene.filler_endpoints() as usize
    }

    fn measured(&self) -> impl Iterator<Item = &Service> {
        let backends = self.sites.iter().map(|site| &site.backend).chain([&self.remote]);
        backends.flat_map(|backend| &backend.services)
    }

    fn fillers(&self) -> Range<u32> {
        self.measured().count() as u32 + 1..self.scene.services
    }

    /// Writes every Service but the one that changes.
    fn fill(&self) {
        self.lab.apply_all(self.measured());
        let fillers: Vec<_> = self.fillers().collect();
        if self.scene.has_api_server() {
            let number = |place| self.changing.number + u16::try_from(place).expect("a valid size");
            concurrently(8, fillers, |place| self.lab.apply(&self.filler(place, number(place))));
        } else {
            fillers.chunks(SERVICES_IN_A_FILE).for_each(|places| self.write_fillers(places));
        }
    }

    fn filler(&self, place: u32, number: u16) -> Service {
        let count = self.scene.filler_endpoints();
        let endpoint = |n| endpoint(offset(FILLER_ENDPOINTS, n)).on(&format!("other-{}", n % 1000));
        Service::new(&format!("filler-{place}"), number, &[Protocol::Tcp])
            .only(Family::V4)
            .endpoints((place * count..(place + 1) * count).map(endpoint))
    }

    fn write_fillers(&self, places: &[u32]) {
        let mut items = Vec::new();
        for &place in places {
            let mut objects = self.filler(place, 0).objects();
            // The lab's own range is too small.
            let ip = offset(FILLER_CLUSTER_IPS, place);
            let spec = &mut objects.last_mut().expect("the Service comes last")["spec"];
            (spec["clusterIP"], spec["clusterIPs"]) = (json!(ip), json!([ip]));
            items.extend(objects);
        }
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string();
        for site in self.sites.iter().filter(|site| site.contender != Contender::NoProxy) {
            self.node(site).write(&format!("{MANIFESTS}/filler-{}.json", places[0]), &list);
        }
    }
}

impl Backend {
    fn new(lab: &Lab, node: &Node, services: u32) -> Self {
        let pod = node.pod("backend");
        let addresses: Vec<_> =
            (0..USUAL_ENDPOINTS).map(|n| node.pod_range().nth(100 + n)).collect();
        for ip in addresses.iter().flat_map(|ips| ips.both()) {
            let flags = if ip.is_ipv6() { "nodad" } else { "" };
            pod.configure(&format!("address add {ip} dev eth0 {flags}"));
            if !lab.shape().is_bridged() {
                node.configure(&format!("route add {ip} dev {}", pod.device()));
            }
        }
        let service = |number| {
            let endpoints = addresses.iter().map(|&ips| Endpoint::new(ips).on(node.name()));
            let service = lab.service(&format!("{}-{number}", node.name()));
            service.with_node_port().target_port(PORT).endpoints(endpoints)
        };
        Self { services: (0..services).map(service).collect(), pod, addresses }
    }
}

fn changing_service(lab: &Lab, home: &Node, pod: &Pod, endpoints: u32) -> Service {
    pod.configure(&format!("route add local {CHANGING_ENDPOINTS} dev lo"));
    for node in lab.nodes() {
        let next = if node.name() == home.name() { pod.ips() } else { home.ips() };
        node.configure(&format!("route add {CHANGING_ENDPOINTS} via {}", next.v4));
    }
    let endpoint = |n| endpoint(offset(CHANGING_ENDPOINTS.network(), n + 1)).on(home.name());
    let mut service = lab.service("zz-changing").only(Family::V4);
    service.ports.retain(|port| port.protocol == Protocol::Tcp);
    service.endpoints((0..endpoints).map(endpoint))
}

fn endpoint(ip: Ipv4Addr) -> Endpoint {
    Endpoint::new(Dual { v4: ip.into(), v6: Ipv6Addr::UNSPECIFIED.into() })
}

fn offset(first: Ipv4Addr, by: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(first.to_bits() + by)
}
