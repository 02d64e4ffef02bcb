//! One lab for several cases, since a lab with kube-proxy takes seconds to start.

use std::thread;

use tests::{Builder, Echo, Family, Host, Lab, Node, Protocol, Service};

use crate::neighbours::{Shop, Target, target};

pub type Case = (&'static str, fn(&Scene));

pub struct Scene {
    pub shop: Shop,
    pub lab: Lab,
}

impl Scene {
    pub fn open(builder: Builder) -> Self {
        let lab = builder.start();
        Self { shop: Shop::open(&lab), lab }
    }

    /// Runs the cases in turn, and names all that fail. Each removes its own rules.
    pub fn run(&self, cases: &[Case]) {
        let fails = |(name, case): &&Case| {
            thread::scope(|scope| {
                let thread = thread::Builder::new().name((*name).into());
                thread.spawn_scoped(scope, || case(self)).unwrap().join().is_err()
            })
        };
        let failed: Vec<_> = cases.iter().filter(fails).map(|(name, _)| name).collect();
        assert!(failed.is_empty(), "these cases failed: {failed:#?}");
    }

    /// The node of the client pod, through which the client outside reaches Services.
    pub fn node(&self) -> &Node {
        &self.lab.nodes()[0]
    }

    pub fn pod(&self) -> &Host {
        &self.shop.client
    }

    pub fn outside(&self) -> &Host {
        self.lab.outside()
    }

    /// The client pod, the client outside and the node.
    pub fn clients(&self) -> [&Host; 3] {
        [self.pod(), self.outside(), self.node()]
    }

    /// Its backend is on the node, and its external policy is Local.
    pub fn local(&self) -> &Service {
        &self.shop.services[0]
    }

    /// Its backend is on the other node.
    pub fn remote(&self) -> &Service {
        &self.shop.services[1]
    }

    /// Of the local, the remote and the hostNetwork backend.
    pub fn cluster_ips(&self) -> Vec<Target> {
        self.shop.targets(Service::cluster_ip)
    }

    /// Like [`Self::cluster_ips`].
    pub fn node_ports(&self) -> Vec<Target> {
        self.shop.node_ports(&self.lab)
    }

    pub fn node_ports_of(&self, service: &Service) -> [Target; 2] {
        Family::BOTH.map(|family| target(service, service.node_port(self.node().ip(family))))
    }

    /// Applies a Service, and waits until it is served.
    pub fn add(&self, service: Service) -> Service {
        self.lab.apply(&service);
        self.lab.settle();
        service
    }

    /// A Service with backends on `count` ports of the remote pod, each named by its port.
    pub fn with_backends(&self, name: &str, count: u16) -> (Service, Vec<Echo>) {
        let (pod, ports) = (&self.shop.remote, 9000..9000 + count);
        let protocols = [Protocol::Tcp, Protocol::Udp];
        let serve = |port: u16| Echo::start_on(pod, &port.to_string(), &protocols, port);
        let endpoints = ports.clone().map(|port| pod.endpoint().port(port));
        (self.lab.service(name).exposed().endpoints(endpoints), ports.flat_map(serve).collect())
    }
}

/// For a second Service to a backend: [`target`] expects the backend to answer with this name.
pub fn answering_as(backend: &str, service: Service) -> Service {
    Service { name: backend.into(), ..service }
}
