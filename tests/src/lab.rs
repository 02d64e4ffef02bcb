//! A whole cluster: the router, the nodes, the client outside and the cluster's objects.

use std::{
    mem,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU16, Ordering},
    },
};

use serde_json::Value;

use crate::{
    ApiServer, Cables, ECHO_PORT, Echo, Endpoint, Family, Host, Iptables, Node, Protocol, Proxy,
    Service, Shape, cluster::Cluster, concurrently, network::Network,
};

/// The API server's own Service has the first address.
const MARKER_NUMBER: u16 = 2;
const FIRST_SERVICE_NUMBER: u16 = 10;

/// By default: two nodes with routed pods, a CNI's masquerade and a stateful forward chain, each
/// running the agent on `--manifests`.
#[derive(Clone, Debug)]
pub struct Builder {
    network: Network,
    proxy: Option<Proxy>,
    api_server: bool,
}

impl Builder {
    /// What every node runs. kube-proxy brings an API server with it.
    pub fn proxy(self, proxy: Proxy) -> Self {
        Self { api_server: self.api_server || !proxy.is_agent(), proxy: Some(proxy), ..self }
    }

    /// Leaves it to the test to start a proxy on each node, or none.
    pub fn no_proxy(self) -> Self {
        Self { proxy: None, ..self }
    }

    /// Keeps the objects in a real API server instead of in manifests.
    pub fn api_server(self) -> Self {
        Self { api_server: true, ..self }
    }

    pub fn nodes(mut self, count: u8) -> Self {
        self.network.nodes = count;
        self
    }

    pub fn shape(mut self, shape: Shape) -> Self {
        self.network.shape = shape;
        self
    }

    /// Leaves out the CNI's netfilter rules, so that the nodes have none at all.
    pub fn bare(mut self) -> Self {
        self.network.has_rules = false;
        self
    }

    pub fn iptables(mut self, back_end: Iptables) -> Self {
        self.network.iptables = back_end;
        self
    }

    pub fn strict_rp_filter(mut self) -> Self {
        self.network.strict_rp_filter = true;
        self
    }

    /// Moves the client outside to a network of its own, on the nodes' `eth1`.
    pub fn two_uplinks(mut self) -> Self {
        self.network.two_uplinks = true;
        self
    }

    pub fn offloads_off(mut self) -> Self {
        self.network.offloads = false;
        self
    }

    pub fn cables(mut self, cables: Cables) -> Self {
        self.network.cables = cables;
        self
    }

    /// Backends and Services speak SCTP beside TCP and UDP. The kernel must have it.
    pub fn sctp(mut self) -> Self {
        self.network.protocols.push(Protocol::Sctp);
        self
    }

    /// Builds the lab, and waits for its links and its proxies.
    pub fn start(self) -> Lab {
        let Self { network, proxy, api_server } = self;
        let router = Arc::new(network.router());
        let server = api_server.then(|| ApiServer::spawn(router.clone()));
        let nodes = concurrently(usize::MAX, 1..=network.nodes, |number| {
            Node::new(&network, &router, number, api_server)
        });
        let outside = network.outside(&router);
        let echoes = [&*router, &outside].map(|host| Echo::start_all(host, &network.protocols));
        for (node, family) in nodes.iter().flat_map(|node| Family::BOTH.map(|f| (node, f))) {
            for host in [&*router, &outside] {
                node.wait_for_answer(Protocol::Udp, host.ips().at(family, ECHO_PORT));
            }
        }
        let lab = Lab {
            cluster: Cluster::new(server, nodes.iter().map(|node| node.host.clone()).collect()),
            nodes,
            _echoes: echoes,
            outside,
            router,
            network,
            next_service: FIRST_SERVICE_NUMBER.into(),
            marker_port: Mutex::default(),
        };
        lab.nodes.iter().for_each(|node| lab.apply_object(&node.object()));
        if let Some(proxy) = proxy {
            lab.start_proxies(&proxy);
        }
        lab
    }
}

/// Labs share nothing and have no link out, so any number can run at once.
pub struct Lab {
    cluster: Cluster,
    nodes: Vec<Node>,
    _echoes: [Vec<Echo>; 2],
    outside: Host,
    router: Arc<Host>,
    network: Network,
    next_service: AtomicU16,
    marker_port: Mutex<u16>,
}

impl Lab {
    pub fn builder() -> Builder {
        let network = Network {
            shape: Shape::Routed,
            nodes: 2,
            has_rules: true,
            iptables: Iptables::Legacy,
            strict_rp_filter: false,
            two_uplinks: false,
            offloads: true,
            cables: Cables::Veth,
            protocols: vec![Protocol::Tcp, Protocol::Udp],
        };
        Builder { network, proxy: Some(Proxy::agent()), api_server: false }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn two_nodes(&self) -> [&Node; 2] {
        [&self.nodes[0], &self.nodes[1]]
    }

    /// A client that is not part of the cluster. It reaches Service addresses through `node-a`.
    pub fn outside(&self) -> &Host {
        &self.outside
    }

    /// The nodes' default route, the bridge between them, and the API server's host.
    pub fn router(&self) -> &Host {
        &self.router
    }

    pub fn api_server(&self) -> &ApiServer {
        self.cluster.api_server.as_ref().expect("this lab was built without an API server")
    }

    pub fn shape(&self) -> Shape {
        self.network.shape
    }

    /// Whether the nodes masquerade what leaves the pods' range.
    pub fn has_rules(&self) -> bool {
        self.network.has_rules
    }

    /// What the backends serve.
    pub fn protocols(&self) -> &[Protocol] {
        &self.network.protocols
    }

    /// Starts or restarts the proxy of every node, and waits for their first sync.
    pub fn start_proxies(&self, proxy: &Proxy) {
        self.nodes.iter().for_each(|node| node.spawn(proxy));
        self.nodes.iter().for_each(Node::wait_until_ready);
    }

    /// A Service with addresses and node ports of its own, not yet applied.
    pub fn service(&self, name: &str) -> Service {
        Service::new(name, self.next_service.fetch_add(1, Ordering::Relaxed), self.protocols())
    }

    /// Writes those objects of a Service that have changed. It does not wait for the proxies.
    pub fn apply(&self, service: &Service) {
        self.cluster.replace(service, &service.objects());
    }

    pub fn apply_all<'a>(&self, services: impl IntoIterator<Item = &'a Service>) {
        concurrently(8, services, |service| self.apply(service));
    }

    pub fn delete(&self, service: &Service) {
        self.cluster.replace(service, &[]);
    }

    /// Creates or replaces any object, with its status.
    pub fn apply_object(&self, object: &Value) {
        self.cluster.apply(object);
    }

    pub fn delete_object(&self, object: &Value) {
        self.cluster.delete(object);
    }

    /// Waits until every running proxy serves the Services and slices written so far, and new pods.
    ///
    /// A change to both objects of the Service `default/lab-marker` shows when that is so, since
    /// each watch delivers in order. The marker stays in the cluster.
    pub fn settle(&self) {
        let mut port = self.marker_port.lock().unwrap();
        // The second round cannot share a sync, whose order is free, with the test's changes.
        for _ in 0..2 {
            *port = *port % 2000 + 1;
            let mut marker = Service::new("lab-marker", MARKER_NUMBER, &[Protocol::Udp])
                .endpoints([Endpoint::new(self.router.ips())]);
            marker.ports[0].name = format!("round-{port}");
            marker.ports[0].port = 50000 + *port;
            self.apply(&marker);
            for node in self.nodes.iter().filter(|node| node.proxy_is_running()) {
                let pods = mem::take(&mut *node.new_pods.lock().unwrap());
                for host in pods.iter().filter_map(Weak::upgrade).chain([node.host.clone()]) {
                    for family in Family::BOTH {
                        host.wait_for_answer(Protocol::Udp, marker.cluster_ip(family));
                    }
                }
            }
        }
    }
}
