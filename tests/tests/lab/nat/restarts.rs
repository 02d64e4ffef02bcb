//! Open flows outlast a restart with other settings.

use tests::{
    Connection, ECHO_PORT, Family, HEALTH_PORT, Lab, METRICS_PORT,
    Protocol::{Tcp, Udp},
    Proxy, Shape,
    held::{Held, assert_unchanged},
};

#[test]
fn ports_of_a_former_range_stay_apart_from_the_nodes_own() {
    let wide = Proxy::own_table().flag("--conntrack-udp-timeout=1h");
    let lab = Lab::builder().proxy(wide.clone()).start();
    let [a, b] = lab.two_nodes();
    let server = b.pod("server");
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();
    let kinds = Family::BOTH.map(|family| [(Tcp, family), (Udp, family)]);
    let kinds = kinds.as_flattened().repeat(5);
    let masqueraded =
        |&(protocol, family)| Held::connected(lab.outside(), protocol, web.node_port(a.ip(family)));
    let mut held: Vec<_> = kinds.iter().map(masqueraded).collect();

    a.start(&wide.flag("--snat-port-range=10000-10099"));
    // The node dials the backend itself, from the very ports that the flows have.
    let ports = held.iter().map(|held| held.answer().unwrap().source.port());
    let free =
        kinds.iter().zip(ports).filter(|&(_, port)| ![HEALTH_PORT, METRICS_PORT].contains(&port));
    let mut direct: Vec<Connection> = free
        .map(|(&(protocol, f), port)| a.connect_from(port, protocol, server.ips().at(f, ECHO_PORT)))
        .collect();
    for connection in &mut direct {
        assert_eq!(connection.ping().unwrap().backend, "server");
    }
    assert_unchanged(&mut held, "beside the node's own connections");
}

#[test]
fn connections_outlast_turning_the_fast_path_off() {
    connections_outlast(|proxy| [proxy.clone().flag("--fast-path"), proxy]);
}

#[test]
fn connections_outlast_turning_the_fast_path_on() {
    connections_outlast(|proxy| [proxy.clone(), proxy.flag("--fast-path")]);
}

/// The CNI's masquerade sees a flow either for all of its life or never.
fn connections_outlast(change: impl FnOnce(Proxy) -> [Proxy; 2]) {
    let proxy = Proxy::own_table().flag("--socket-lb=off").flag("--conntrack-udp-timeout=1h");
    let [before, after] = change(proxy);
    let lab = Lab::builder().shape(Shape::Bridge).proxy(before).start();
    let [a, b] = lab.two_nodes();
    let (client, local, remote) = (a.pod("client"), a.pod("local"), b.pod("remote"));
    let services =
        [("local", local.endpoint()), ("remote", remote.endpoint()), ("host", b.endpoint())]
            .map(|(name, endpoint)| lab.service(name).with_node_port().endpoints([endpoint]));
    lab.apply_all(&services);
    lab.settle();
    let connect = || {
        let mut held = Vec::new();
        for (service, family) in services.iter().flat_map(|it| Family::BOTH.map(|f| (it, f))) {
            for to in [service.cluster_ip(family), service.node_port(a.ip(family))] {
                for client in [&client, &**a, lab.outside()] {
                    held.extend([Tcp, Udp].map(|protocol| Held::connected(client, protocol, to)));
                }
            }
        }
        held
    };

    let mut held = connect();
    a.start(&after);
    held.extend(connect());
    // A reset that the first round draws shows in the second.
    for _ in 0..2 {
        assert_unchanged(&mut held, "after the restart");
    }
}
