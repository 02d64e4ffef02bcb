//! The cluster whose first node is upgraded, and the connections that it carries meanwhile.

use std::net::{SocketAddr, TcpListener};

use tests::{
    Endpoint, Family, Host, Lab, Node, Pod,
    Protocol::{Tcp, Udp},
    Service,
    held::Held,
    load::Load,
};

const HALF_CLOSED_PORT: u16 = 9000;
const A_DAY: u32 = 86400;
const BACKENDS: [&str; 5] = ["local-1", "local-2", "remote-1", "remote-2", "node-b"];

pub struct Cluster<'a> {
    lab: &'a Lab,
    client: Pod,
    endpoints: Vec<Endpoint>,
    /// The first masquerades clients outside, and the second does not.
    echoing: [Service; 2],
    /// The same, in front of `listeners`.
    listening: [Service; 2],
    listeners: Vec<TcpListener>,
    /// With affinity, which keeps even the node's own TCP off the socket path.
    sticky: Service,
    _backends: [Pod; 4],
}

impl<'a> Cluster<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let [a, b] = lab.two_nodes();
        // As its proxy would. By default conntrack forgets a half-closed connection after a minute,
        // and the CNI then masquerades the backend's next segment.
        b.sh("echo 3600 > /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait");
        let pods = [a.pod("local-1"), a.pod("local-2"), b.pod("remote-1"), b.pod("remote-2")];
        let endpoints: Vec<_> = pods.iter().map(Pod::endpoint).chain([b.endpoint()]).collect();
        let hosts = pods.iter().map(|pod| &**pod).chain([&**b]);
        let listeners = hosts.flat_map(|host| Family::BOTH.map(|f| listen(host, f))).collect();
        let pair = |name: &str| {
            let service =
                |name: &str| lab.service(name).with_node_port().endpoints(endpoints.clone());
            [service(name), service(&format!("{name}-local")).external_local()]
        };
        let echoing = pair("echoing");
        let listening = pair("listening").map(|service| service.target_port(HALF_CLOSED_PORT));
        let sticky = lab.service("sticky").endpoints(endpoints.clone()).affinity(A_DAY);
        lab.apply_all(echoing.iter().chain(&listening).chain([&sticky]));
        let client = a.pod("client");
        Self { lab, client, endpoints, echoing, listening, listeners, sticky, _backends: pods }
    }

    pub fn node(&self) -> &'a Node {
        &self.lab.nodes()[0]
    }

    fn clients(&self) -> [&Host; 3] {
        [&self.client, self.node(), self.lab.outside()]
    }

    /// New and long-lived traffic on every path.
    pub fn load(&self) -> Load<'_> {
        Load::default().service(&self.echoing[0], self.node(), &self.clients(), &BACKENDS)
    }

    /// A connection of each kind, from each client to each frontend.
    pub fn connect(&self) -> Vec<Held<'_>> {
        let mut held = Vec::new();
        for client in self.clients() {
            let sticky = Family::BOTH.map(|family| self.sticky.cluster_ip(family));
            for to in self.frontends(&self.echoing).chain(sticky) {
                held.extend(Held::each_transport(client, to));
            }
            for to in self.frontends(&self.listening) {
                held.push(Held::half_closed(client, to, &self.listeners));
            }
        }
        held
    }

    /// A new Service for [`Self::bind`], so that no other check renews its bindings.
    pub fn add_affinity(&self, name: &str) -> Service {
        let service = self.lab.service(name).endpoints(self.endpoints.clone()).affinity(A_DAY);
        self.lab.apply(&service);
        service
    }

    /// Binds each client to a backend.
    pub fn bind(&self, service: &Service) -> Vec<Held<'_>> {
        let mut held = Vec::new();
        for client in self.clients() {
            for to in Family::BOTH.map(|family| service.cluster_ip(family)) {
                held.extend([Tcp, Udp].map(|protocol| Held::affinity(client, protocol, to)));
            }
        }
        held
    }

    fn frontends(&self, [spread, local]: &[Service; 2]) -> impl Iterator<Item = SocketAddr> {
        Family::BOTH.into_iter().flat_map(move |family| {
            let ip = self.node().ip(family);
            [spread.cluster_ip(family), spread.node_port(ip), local.node_port(ip)]
        })
    }
}

fn listen(host: &Host, family: Family) -> TcpListener {
    let socket = host.bound_socket(Tcp, family, HALF_CLOSED_PORT);
    socket.listen(16).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket.into()
}
