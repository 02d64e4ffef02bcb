//! Two nodes with netfilter at work, and a Service on the first whose backend is on the second.

use std::net::{SocketAddr, UdpSocket};

use crate::{
    Endpoint, Family, Host, Lab, Node, Pod, Protocol, Proxy, Service, ServicePort, Shape,
    addresses::POD_RANGE,
};

/// Where a load puts a backend of its own.
pub(super) const SERVER_PORT: u16 = 9000;

pub struct Stage {
    /// Leads UDP to the backend's [`crate::Echo`], and TCP to [`SERVER_PORT`].
    pub service: Service,
    pub backend: Pod,
    pub lab: Lab,
}

impl Stage {
    pub fn new(shape: Shape, proxy: &Proxy) -> Self {
        let builder = Lab::builder().shape(shape).no_proxy();
        let lab = if proxy.is_agent() { builder } else { builder.api_server() }.start();
        let backend = lab.nodes()[1].pod("backend");
        let mut service = lab.service("web").with_node_port().endpoints([backend.endpoint()]);
        for port in service.ports.iter_mut().filter(|port| port.protocol == Protocol::Tcp) {
            port.target_port = SERVER_PORT;
        }
        lab.apply(&service);
        lab.start_proxies(proxy);
        lab.settle();
        let stage = Self { service, backend, lab };
        stage.lab.outside().wait_for_answer(Protocol::Udp, stage.node_port());
        stage
    }

    pub fn node(&self) -> &Node {
        &self.lab.nodes()[0]
    }

    pub fn node_port(&self) -> SocketAddr {
        self.service.node_port(self.node().ip(Family::V4))
    }
}

/// A UDP Service with many ports, whose backend lies beyond the router and never answers.
pub fn sink(lab: &Lab) -> Service {
    let mut sink = lab.service("sink").endpoints([Endpoint::new(POD_RANGE.nth(7))]);
    let port = |port| ServicePort {
        name: format!("port-{port}"),
        protocol: Protocol::Udp,
        port,
        node_port: 0,
        target_port: port,
    };
    sink.ports = (100..150).map(port).collect();
    sink.only(Family::V4)
}

/// Opens at least this many flows to a [`sink`] on the packet path, the same ones each time.
pub fn flood(client: &Host, sink: &Service, flows: usize) {
    let ip = sink.cluster_ip(Family::V4).ip();
    client.in_netns(|| {
        // Below the ephemeral ports, which other sockets may have.
        for source in (1024..32768).take(flows.div_ceil(sink.ports.len())) {
            let Ok(socket) = UdpSocket::bind(client.ips().at(Family::V4, source)) else { continue };
            for port in &sink.ports {
                // The sender may hear of a drop.
                let _ = socket.send_to(b"flood", (ip, port.port));
            }
        }
    });
}
