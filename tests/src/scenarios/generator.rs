//! Random Services, and random changes to them, from a seed.

use fastrand::Rng;
use ipnet::IpNet;

use super::{
    Cast, Client, Dial, Frontend,
    cast::{BACKENDS, NODE_A, NODE_B, OTHER_PORT},
};
use crate::{ECHO_PORT, Endpoint, Family, Service, ServiceType, addresses::POD_RANGE};

const SERVICES: u16 = 5;
/// Seeds this far apart use the same addresses.
const SEEDS_WITH_OWN_ADDRESSES: u64 = 200;

/// The Services of one seed.
pub struct Generator<'a> {
    rng: Rng,
    cast: &'a Cast<'a>,
    /// Each with whether it exists. A deleted Service is still dialled.
    pub services: Vec<(Service, bool)>,
}

impl<'a> Generator<'a> {
    pub fn new(seed: u64, cast: &'a Cast<'a>) -> Self {
        let mut generator = Self { rng: Rng::with_seed(seed), cast, services: Vec::new() };
        let first = 10 + (seed % SEEDS_WITH_OWN_ADDRESSES) as u16 * SERVICES;
        for place in 0..SERVICES {
            let name = format!("seed-{seed}-{place}");
            let mut service = Service::new(&name, first + place, cast.lab.protocols());
            if generator.chance(15) {
                service = service.only(generator.pick(&Family::BOTH));
            }
            generator.roll_frontends(&mut service);
            generator.roll_policies(&mut service);
            generator.roll_endpoints(&mut service);
            generator.services.push((service, true));
        }
        generator
    }

    /// Makes one change to each Service.
    pub fn change(&mut self) {
        let mut services = std::mem::take(&mut self.services);
        for (service, exists) in &mut services {
            match self.rng.u8(..10) {
                _ if !*exists => *exists = true,
                0 => *exists = false,
                1 | 2 => self.roll_frontends(service),
                3 | 4 => self.roll_policies(service),
                5 | 6 => self.roll_endpoints(service),
                _ if service.endpoints.is_empty() => self.roll_endpoints(service),
                7 => drop(service.endpoints.remove(self.rng.usize(..service.endpoints.len()))),
                _ => {
                    let place = self.rng.usize(..service.endpoints.len());
                    self.roll_conditions(&mut service.endpoints[place]);
                }
            }
        }
        self.services = services;
    }

    /// Each client tries each frontend once, with some protocol and family.
    pub fn dials(&mut self) -> Vec<(Service, Dial)> {
        use Frontend::{ClusterIp, ExternalIp, LoadBalancer, Localhost, NodePort};
        let mut dials = Vec::new();
        for (service, _) in self.services.clone() {
            let frontends = [ClusterIp, NodePort, Localhost, ExternalIp, LoadBalancer];
            for route in Client::ALL.into_iter().flat_map(|client| frontends.map(|to| (client, to)))
            {
                match route {
                    // Under the Local policy kube-proxy may send this back to the client's node
                    // unmasqueraded, where the reply misses its translation.
                    (Client::RemotePod, NodePort) if service.external_local => continue,
                    (client, Localhost) if client != Client::Node => continue,
                    _ => {}
                }
                let transport = self.pick(&self.cast.transports());
                let dial = self.cast.dial(&service, route, transport, self.pick(&Family::BOTH));
                dials.push((service.clone(), dial));
            }
        }
        dials
    }

    fn roll_frontends(&mut self, service: &mut Service) {
        use ServiceType::{ClusterIp, LoadBalancer, NodePort};
        service.kind = self.pick(&[ClusterIp, NodePort, LoadBalancer, LoadBalancer, LoadBalancer]);
        service.has_external_ips = self.chance(60);
        service.proxied_ingress = self.chance(10);
        service.source_ranges.clear();
        if self.chance(35) {
            let clients = Client::ALL.map(|client| self.cast.host(client).ips().map(IpNet::from));
            let ranges = clients.into_iter().chain([POD_RANGE]).flat_map(|ranges| ranges.both());
            service.source_ranges.extend(ranges.filter(|_| self.chance(25)));
        }
        service.labels.clear();
        if self.chance(5) {
            service.labels.insert("service.kubernetes.io/service-proxy-name".into(), "x".into());
        }
        let (port, target_port) = (self.pick(&[80, 443]), self.pick(&[ECHO_PORT, OTHER_PORT]));
        for service_port in &mut service.ports {
            (service_port.port, service_port.target_port) = (port, target_port);
        }
    }

    fn roll_policies(&mut self, service: &mut Service) {
        service.internal_local = self.chance(30);
        service.external_local = self.chance(45);
        service.affinity_seconds = self.chance(10).then_some(3600);
    }

    fn roll_endpoints(&mut self, service: &mut Service) {
        let zones = self.cast.lab.two_nodes().map(|node| node.zone());
        let [with_zones, with_nodes] = [35, 20].map(|percent| self.chance(percent));
        let share = self.pick(&[15, 40, 70]);
        service.slices = self.rng.usize(1..=3);
        service.endpoints.clear();
        for backend in BACKENDS {
            if !self.chance(share) {
                continue;
            }
            let mut endpoint = self.cast.endpoint(backend);
            self.roll_conditions(&mut endpoint);
            endpoint.for_zone = (with_zones && self.chance(90)).then(|| self.pick(&zones));
            endpoint.for_node =
                (with_nodes && self.chance(90)).then(|| self.pick(&[NODE_A, NODE_B]).into());
            endpoint.port = self.chance(15).then_some(OTHER_PORT);
            endpoint.node.take_if(|_| self.chance(5));
            service.endpoints.push(endpoint);
        }
    }

    fn roll_conditions(&mut self, endpoint: &mut Endpoint) {
        (endpoint.ready, endpoint.serving, endpoint.terminating) = match self.rng.u8(..12) {
            0..=5 => (true, true, false),
            6..=8 => (false, true, true),
            9 => (false, false, false),
            10 => (false, false, true),
            // As under `publishNotReadyAddresses`.
            _ => (true, self.rng.bool(), self.rng.bool()),
        };
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }
}
