//! A client may use one port for several connections, which can end at the same backend.

use std::net::SocketAddr;

use tests::{
    Connection, ECHO_PORT, Family, Lab, PATIENCE, Pod,
    Protocol::{self, Tcp, Udp},
    Proxy, Service,
};

#[test]
fn a_masqueraded_flow_spares_a_direct_connection_from_its_port() {
    [Proxy::agent(), Proxy::own_table()].into_iter().for_each(spares_a_direct_connection);
}

fn spares_a_direct_connection(proxy: Proxy) {
    let lab = Lab::builder().proxy(proxy).start();
    let [a, b] = lab.two_nodes();
    let (pod, server) = (a.pod("client"), b.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();
    for family in Family::BOTH {
        let connect = |to| from_port(&pod, 40000, Tcp, to);
        let mut direct = connect(server.ips().at(family, ECHO_PORT));
        let mut masqueraded = connect(web.node_port(a.ip(family)));
        assert_eq!(masqueraded.ping().unwrap().source.ip(), a.ip(family));
        direct.ping().unwrap();
        drop(masqueraded);
        direct.ping().unwrap();
    }
}

/// Conntrack knows nothing of a flow on the fast path, and so gives its tuple to another.
#[test]
fn conntrack_and_the_fast_path_share_a_clients_port() {
    let tracked = Proxy::agent().flag("--socket-lb=off");
    let lab = Lab::builder().proxy(tracked.clone().flag("--fast-path")).start();
    let [a, b] = lab.two_nodes();
    let (pod, servers) = (a.pod("client"), [a.pod("near"), b.pod("far")]);
    let services = |prefix| {
        let service = |it: &Pod| lab.service(&format!("{prefix}-{}", it.name()));
        servers.each_ref().map(|server| service(server).endpoints([server.endpoint()]))
    };
    let (first, second) = (services("first"), services("second"));
    lab.apply_all(first.iter().chain(&second));
    lab.settle();
    let connect = |services: &[Service], port| {
        let mut connections = Vec::new();
        for (service, family) in services.iter().flat_map(|it| Family::BOTH.map(|f| (it, f))) {
            for protocol in [Tcp, Udp] {
                let mut connection = from_port(&pod, port, protocol, service.cluster_ip(family));
                connection.ping().unwrap();
                connections.push(connection);
            }
        }
        connections
    };
    let mut live = connect(&first, 40000);
    drop(connect(&first, 40001));

    a.kill();
    a.start(&tracked);
    live.extend([40000, 40001].into_iter().flat_map(|port| connect(&second, port)));
    for _ in 0..20 {
        live.iter_mut().for_each(|connection| drop(connection.ping().unwrap()));
    }
}

fn from_port(client: &Pod, port: u16, protocol: Protocol, to: SocketAddr) -> Connection {
    let family = Family::of(to.ip());
    let socket = client.socket(protocol, family);
    socket.set_reuse_address(true).unwrap();
    socket.bind(&client.ips().at(family, port).into()).unwrap();
    Connection::open(socket, to, PATIENCE).unwrap()
}
