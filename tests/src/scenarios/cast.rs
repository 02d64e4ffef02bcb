//! The clients and backends of every scenario, and the ways of dialling a Service.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use super::socket_path;
use crate::{
    Dual, ECHO_PORT, Echo, Endpoint, Family, Host, Lab, Node, Outcome, Pod, Protocol, Service,
    addresses::EXTERNAL_IP_RANGE,
};

// The backends, by the names with which they answer. Local means on `node-a`.
pub const LOCAL: &str = "local";
pub const LOCAL_2: &str = "local-2";
pub const REMOTE: &str = "remote";
pub const REMOTE_2: &str = "remote-2";
pub const NODE_A: &str = "node-a";
pub const NODE_B: &str = "node-b";
pub const BACKENDS: [&str; 6] = [LOCAL, LOCAL_2, REMOTE, REMOTE_2, NODE_A, NODE_B];

/// Every backend also answers here, with the port added to its name.
pub const OTHER_PORT: u16 = 8081;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    /// A pod on `node-a`.
    Pod,
    /// The backend `local`, which may reach itself.
    Backend,
    /// `node-a`.
    Node,
    Outside,
    /// A pod on `node-b`.
    RemotePod,
    /// `node-b`.
    RemoteNode,
}

impl Client {
    pub const ALL: [Self; 6] =
        [Self::Pod, Self::Backend, Self::Node, Self::Outside, Self::RemotePod, Self::RemoteNode];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frontend {
    ClusterIp,
    /// The ClusterIP with a port that the Service lacks.
    WrongPort,
    /// On `node-a`, whoever the client is.
    NodePort,
    /// The node port on an address that `node-a` gained while its proxy ran.
    AddedNodePort,
    /// The node port on the client's loopback address.
    Localhost,
    ExternalIp,
    LoadBalancer,
}

/// A protocol, and how the client uses its socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Udp,
    UnconnectedUdp,
    Sctp,
}

impl Transport {
    pub fn protocol(self) -> Protocol {
        match self {
            Self::Tcp => Protocol::Tcp,
            Self::Udp | Self::UnconnectedUdp => Protocol::Udp,
            Self::Sctp => Protocol::Sctp,
        }
    }
}

/// One way to try a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dial {
    pub client: Client,
    pub frontend: Frontend,
    pub transport: Transport,
    pub to: SocketAddr,
}

impl Dial {
    pub(super) fn route(&self) -> String {
        format!("{:?} to {:?}", self.client, self.frontend)
    }

    pub(super) fn variant(&self) -> String {
        format!("{:?} {}", self.transport, self.to)
    }
}

/// Whose address a backend saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Seen {
    Client,
    NodeA,
    NodeB,
    Other(IpAddr),
}

/// Two labs that were built alike get casts with the same addresses.
pub struct Cast<'a> {
    pub lab: &'a Lab,
    _other_ports: Vec<Echo>,
    client: Pod,
    remote_client: Pod,
    backends: [Pod; 4],
    port_ranges_used: AtomicU32,
}

impl<'a> Cast<'a> {
    pub(super) fn new(lab: &'a Lab) -> Self {
        let [a, b] = lab.two_nodes();
        let (client, remote_client) = (a.pod("client"), b.pod("remote-client"));
        let backends = [a.pod(LOCAL), a.pod(LOCAL_2), b.pod(REMOTE), b.pod(REMOTE_2)];
        let mut other_ports = Vec::new();
        for host in backends.iter().map(|pod| &**pod).chain([&**a, &**b]) {
            let name = format!("{}:{OTHER_PORT}", host.name());
            other_ports.extend(Echo::start_on(host, &name, lab.protocols(), OTHER_PORT));
        }
        // Deprecated, so that IPv6 does not take it as a source.
        let add = |ip| format!("address add {ip} dev eth0 preferred_lft 0");
        a.configure(&added_ips().both().map(add).join("\n"));
        Self {
            lab,
            _other_ports: other_ports,
            client,
            remote_client,
            backends,
            port_ranges_used: 0.into(),
        }
    }

    pub fn host(&self, client: Client) -> &Host {
        let [a, b] = self.lab.two_nodes();
        match client {
            Client::Pod => &self.client,
            Client::Backend => &self.backends[0],
            Client::Node => a,
            Client::Outside => self.lab.outside(),
            Client::RemotePod => &self.remote_client,
            Client::RemoteNode => b,
        }
    }

    /// The endpoint that answers with the name `backend`.
    pub fn endpoint(&self, backend: &str) -> Endpoint {
        if let Some((host, _)) = backend.split_once(':') {
            return self.endpoint(host).port(OTHER_PORT);
        }
        let pod = self.backends.iter().find(|pod| pod.name() == backend).map(Pod::endpoint);
        let node = self.lab.nodes().iter().find(|node| node.name() == backend).map(Node::endpoint);
        pod.or(node).unwrap_or_else(|| panic!("no backend is called {backend}"))
    }

    /// Gives the clients other source ports. A UDP flow from before a change may rightly keep its
    /// old translation, and a new socket on the same port would continue that flow.
    pub fn use_fresh_ports(&self) {
        let first = 33000 + self.port_ranges_used.fetch_add(1, Ordering::Relaxed) % 8 * 4000;
        let range = format!("{first} {}", first + 3999);
        for client in Client::ALL {
            self.host(client).sysctls(&[("ipv4/ip_local_port_range", &range)]);
        }
    }

    pub(super) fn transports(&self) -> Vec<Transport> {
        let all = [Transport::Tcp, Transport::Udp, Transport::UnconnectedUdp, Transport::Sctp];
        all.into_iter().filter(|one| self.lab.protocols().contains(&one.protocol())).collect()
    }

    pub(super) fn dial(
        &self,
        service: &Service,
        (client, frontend): (Client, Frontend),
        transport: Transport,
        family: Family,
    ) -> Dial {
        let node = &self.lab.nodes()[0];
        let loopback = Dual { v4: Ipv4Addr::LOCALHOST.into(), v6: Ipv6Addr::LOCALHOST.into() };
        let node_port = |ips: Dual<IpAddr>| service.node_port(ips.get(family));
        let to = match frontend {
            Frontend::ClusterIp => service.cluster_ip(family),
            Frontend::WrongPort => SocketAddr::new(service.cluster_ip(family).ip(), 99),
            Frontend::NodePort if client == Client::Outside => node_port(node.outer_ips()),
            Frontend::NodePort => node_port(node.ips()),
            Frontend::AddedNodePort => node_port(added_ips()),
            Frontend::Localhost => node_port(loopback),
            Frontend::ExternalIp => service.external_ip(family),
            Frontend::LoadBalancer => service.load_balancer(family),
        };
        Dial { client, frontend, transport, to }
    }

    pub fn probe(&self, dial: &Dial, timeout: Duration) -> Outcome {
        let host = self.host(dial.client);
        match dial.transport {
            Transport::UnconnectedUdp => host.probe_unconnected(dial.to, timeout),
            transport => host.probe(transport.protocol(), dial.to, timeout),
        }
    }

    /// Whether the agent translates this connection at its socket.
    pub(super) fn takes_socket_path(&self, service: &Service, dial: &Dial) -> bool {
        let [a, b] = self.lab.two_nodes();
        let node =
            if matches!(dial.client, Client::RemotePod | Client::RemoteNode) { b } else { a };
        node.proxy().is_some_and(|proxy| {
            socket_path::is_taken((&proxy, self.lab.has_rules()), service, dial)
        })
    }

    /// The address that a masquerade on `node-a` gives to packets for a backend: routing's choice.
    pub(super) fn masquerade_source(&self, backend: &str, family: Family) -> IpAddr {
        let scout = UdpSocket::from(self.lab.nodes()[0].socket(Protocol::Udp, family));
        let to = self.endpoint(backend).ips.at(family, ECHO_PORT);
        let source = scout.connect(to).and_then(|()| scout.local_addr());
        source.unwrap_or_else(|error| panic!("routing to {to}: {error}")).ip()
    }

    /// For a client that is a node, any address of that node counts as the client's.
    pub(super) fn whose(&self, source: IpAddr, client: Client) -> Seen {
        let [a, b] = self.lab.two_nodes();
        let on_a = a.owns(source) || added_ips().both().contains(&source);
        match client {
            Client::Node if on_a || source.is_loopback() => Seen::Client,
            Client::RemoteNode if b.owns(source) => Seen::Client,
            _ if self.host(client).ips().both().contains(&source) => Seen::Client,
            _ if on_a => Seen::NodeA,
            _ if b.owns(source) => Seen::NodeB,
            _ => Seen::Other(source),
        }
    }
}

/// No Service has this number, and the client outside has a route to it.
pub(super) fn added_ips() -> Dual<IpAddr> {
    EXTERNAL_IP_RANGE.nth(1)
}
