//! Direct return: its failover, its fallback and whom it trusts.

use std::{collections::BTreeSet, net::UdpSocket};

use tests::{
    Cables, Connection, Echo, Endpoint, Family, Lab, Node, Outcome, Pod,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE, Service, flows,
    held::{Held, assert_unchanged},
    wait_until,
};

use super::{packets, wait_for_direct_return, wait_for_reason, with_dsr, with_xdp};
use crate::commands::assert_row;

fn route_through(lab: &Lab, service: &Service, node: &Node) {
    let route = |family| {
        format!("route replace {} via {}", service.load_balancer(family).ip(), node.ip(family))
    };
    lab.outside().configure(&Family::BOTH.map(route).join("\n"));
}

#[test]
fn under_maglev_a_connection_survives_its_move_to_another_first_node() {
    let lab = Lab::builder().nodes(3).cables(Cables::VethForXdp).start();
    lab.nodes()[1].start(&with_xdp(Proxy::agent()));
    let pods =
        Vec::from_iter(lab.nodes().iter().map(|node| node.pod(&format!("on-{}", node.name()))));
    let web = lab.service("web").exposed().algorithm("maglev").direct_return();
    let web = web.endpoints(pods.iter().map(Pod::endpoint));
    lab.apply(&web);
    lab.settle();
    lab.nodes().iter().for_each(|node| wait_for_direct_return(&lab, node, &web));

    let mut held = Vec::new();
    for (family, protocol) in Family::BOTH.into_iter().flat_map(|it| [(it, Tcp), (it, Udp)]) {
        let mut backends = BTreeSet::new();
        while backends.len() < pods.len() {
            held.push(Held::connected(lab.outside(), protocol, web.load_balancer(family)));
            let answer = held.last().and_then(Held::answer).unwrap();
            assert_eq!(answer.source.ip(), lab.outside().ip(family));
            backends.insert(answer.backend.clone());
        }
    }
    for node in lab.nodes().iter().cycle().skip(1).take(3) {
        let before = packets(node, "wrapped");
        route_through(&lab, &web, node);
        (0..2).for_each(|_| assert_unchanged(&mut held, &format!("through {}", node.name())));
        assert!(packets(node, "wrapped") > before);
    }
    assert!(packets(&lab.nodes()[1], "xdp") > 0);
}

#[test]
fn a_backend_that_cannot_be_reached_so_is_masqueraded_and_flows_outlast_every_change() {
    let lab = Lab::builder().start();
    let [a, b] = lab.two_nodes();
    let server = b.pod("server");
    let web = lab.service("web").exposed().endpoints([server.endpoint()]);
    let foreign = lab.service("foreign").exposed().endpoints([Endpoint::new(lab.router().ips())]);
    lab.apply_all([&web, &foreign]);
    lab.settle();
    assert!(!a.sh("ss -uln").contains(":10267"), "a port is open for a feature that is off");
    let mut held = Vec::new();
    let mut hold = |service: &Service, reason, is_direct| {
        wait_for_reason(&lab, a, service, reason);
        assert_unchanged(&mut held, reason);
        for family in Family::BOTH {
            let new = Held::each_transport(lab.outside(), service.load_balancer(family));
            let source = if is_direct { lab.outside().ip(family) } else { a.ip(family) };
            new.iter()
                .for_each(|it| assert_eq!(it.answer().unwrap().source.ip(), source, "{reason}"));
            held.extend(new);
        }
    };
    hold(&web, "masqueraded, so that replies", false);

    let dsr = with_dsr(Proxy::agent());
    a.start(&dsr);
    hold(&web, "its node takes no encapsulated packets", false);
    hold(&foreign, "knows no Node for it", false);
    b.start(&dsr);
    hold(&web, "direct return: its node answers", true);

    b.stop();
    hold(&web, "waits for an agent on its node", false);
    lab.start_proxies(&dsr);
    hold(&web, "direct return: its node answers", true);
    lab.start_proxies(&Proxy::agent());
    hold(&web, "masqueraded, so that replies", false);
}

#[test]
fn udp_leaves_a_node_that_no_longer_decapsulates_and_one_way_flows_expire() {
    let proxy = with_dsr(Proxy::agent()).flag("--conntrack-tcp-timeout-established=3s");
    let lab = Lab::builder().proxy(proxy).start();
    let [a, b] = lab.two_nodes();
    let server = b.pod("server");
    let web = lab.service("web").exposed().endpoints([server.endpoint()]);
    lab.apply(&web);
    wait_for_direct_return(&lab, a, &web);
    let to = web.load_balancer(Family::V4);
    let _idle = lab.outside().connect(Tcp, to).unwrap();
    assert_eq!(flows::of(a, Tcp)[0].state, "Established");
    let mut flow =
        Connection::open(lab.outside().socket(Udp, Family::V4), to, SILENCE / 5).unwrap();
    wait_until("a first answer", || flow.ping().is_ok());

    b.stop();
    b.inspect("--cleanup");
    wait_until("the flow to be masqueraded", || {
        flow.ping().is_ok_and(|it| it.source.ip() == a.ip(Family::V4))
    });
    assert_row(&a.log(), "does not answer on UDP port 10267");
    wait_until("the idle flow to expire", || flows::of(a, Tcp).is_empty());
}

#[test]
fn the_backends_node_judges_the_client_and_decapsulates_for_nodes_alone() {
    let lab = Lab::builder().proxy(with_dsr(Proxy::agent())).start();
    let [a, b] = lab.two_nodes();
    let (intruder, server) = (a.pod("intruder"), b.pod("server"));
    let _barred = Echo::start_on(&server, "barred", &[Tcp], 9000);
    let web = lab.service("web").exposed().endpoints([server.endpoint()]);
    let barred = lab.service("barred").exposed().endpoints([server.endpoint().port(9000)]);
    lab.apply_all([&web, &barred]);
    lab.settle();
    wait_for_direct_return(&lab, a, &barred);
    let (family, client) = (Family::V4, lab.outside());
    client.ask(Tcp, barred.load_balancer(family));
    b.sh(&format!("iptables -I FORWARD -s {} -p tcp --dport 9000 -j DROP", client.ip(family)));
    assert_eq!(client.probe(Tcp, barred.load_balancer(family), SILENCE), Outcome::Dropped);

    // The CNI gives the pod its node's address. The pod may get the agent's port, but no key.
    let before = packets(b, "unwrapped");
    for host in [&*intruder, client] {
        let socket = UdpSocket::from(host.bound_socket(Udp, family, 10267));
        socket.set_read_timeout(Some(SILENCE)).unwrap();
        for (purpose, length) in [(1, 60), (2, 20)] {
            let mut datagram = vec![0; length];
            datagram[9] = purpose;
            socket.send_to(&datagram, b.ips().at(family, 10267)).unwrap();
        }
        assert!(socket.recv(&mut [0; 64]).is_err(), "{} was answered", host.name());
    }
    assert_eq!(packets(b, "unwrapped"), before);
}
