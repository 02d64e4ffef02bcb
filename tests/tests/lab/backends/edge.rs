//! The algorithms, draining, ejection and resets, for traffic that takes direct return or XDP.

use std::{collections::BTreeSet, io::ErrorKind};

use tests::{
    Cables, Connection, Family, Lab, Pod,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE, Service, concurrently, flows,
    held::{Held, assert_unchanged},
    wait_until,
};

use super::{
    BlackHole, column,
    least_connections::{open, wait_for_count},
};
use crate::{
    commands::items,
    edge::{packets, wait_for_direct_return, with_dsr, with_xdp},
};

#[test]
fn under_direct_return_in_tc() {
    run_cases(with_dsr(Proxy::agent()), &["wrapped"]);
}

#[test]
fn under_direct_return_in_xdp() {
    run_cases(with_dsr(with_xdp(Proxy::agent())), &["wrapped", "xdp"]);
}

#[test]
fn under_a_masquerade_in_xdp() {
    run_cases(with_xdp(Proxy::agent()), &["xdp"]);
}

/// The client outside reaches three backends on the second node, by way of the first.
struct Edge {
    pods: [Pod; 3],
    has_direct_return: bool,
    lab: Lab,
}

/// Each case must raise the first node's counters of these kinds of packets.
fn run_cases(proxy: Proxy, kinds: &[&str]) {
    let lab = Lab::builder().cables(Cables::VethForXdp).proxy(proxy).start();
    let pods = ["one", "two", "three"].map(|name| lab.nodes()[1].pod(name));
    let edge = Edge { pods, has_direct_return: kinds.contains(&"wrapped"), lab };
    for case in [the_fewest_get_the_next, one_address_keeps_one_backend, drains, ejects, resets] {
        let count = || Vec::from_iter(kinds.iter().map(|it| packets(&edge.lab.nodes()[0], it)));
        let before = count();
        case(&edge);
        assert!(count().iter().zip(&before).all(|(now, before)| now > before), "{kinds:?}");
    }
}

impl Edge {
    fn service(&self, name: &str, pods: &[Pod]) -> Service {
        self.lab.service(name).exposed().endpoints(pods.iter().map(Pod::endpoint))
    }

    fn add(&self, service: Service) -> Service {
        self.lab.apply(&service);
        self.lab.settle();
        if self.has_direct_return {
            wait_for_direct_return(&self.lab, &self.lab.nodes()[0], &service);
        }
        service
    }
}

fn the_fewest_get_the_next(edge: &Edge) {
    let (client, node) = (edge.lab.outside(), &edge.lab.nodes()[0]);
    let web = edge.add(edge.service("fewest", &edge.pods).algorithm("least-connections"));
    for family in Family::BOTH {
        let to = web.load_balancer(family);
        let mut held = Vec::from_iter((0..9).map(|_| open(client, to)));
        assert_eq!(column(node, &web, family, "openConnections"), [3.; 3]);
        held.retain(|(backend, _)| backend != "two");
        wait_for_count(node, 6);
        held.extend((0..3).map(|_| open(client, to)));
        assert!(held[6..].iter().all(|(backend, _)| backend == "two"), "{to}");
        drop(held);
        edge.lab.nodes().iter().for_each(|node| wait_for_count(node, 0));
    }
}

fn one_address_keeps_one_backend(edge: &Edge) {
    let web = edge.add(edge.service("hashed", &edge.pods).algorithm("source-hash"));
    for family in Family::BOTH {
        // The second node has no XDP program at work for its own pods, and must agree.
        let ways = [web.load_balancer(family), web.node_port(edge.lab.nodes()[1].ip(family))];
        for protocol in [Tcp, Udp] {
            let answers = ways.repeat(8).into_iter().map(|to| edge.lab.outside().ask(protocol, to));
            let backends = BTreeSet::from_iter(answers.map(|it| it.backend));
            assert_eq!(backends.len(), 1, "{protocol} reached {backends:?}");
        }
    }
}

fn drains(edge: &Edge) {
    let (client, [old, new, _]) = (edge.lab.outside(), &edge.pods);
    let mut web = edge.add(edge.service("drained", &edge.pods[..1]));
    let ways = Family::BOTH.map(|family| web.load_balancer(family));
    let mut held = Vec::from_iter(ways.iter().flat_map(|&to| Held::each_transport(client, to)));
    web.endpoints.push(new.endpoint());
    let weights = old.ips().both().map(|ip| format!("{ip}=0")).join(",");
    edge.lab.apply(&web.annotation("kube-ebpf-proxy.io/weights", &weights));
    edge.lab.settle();
    for (to, protocol) in ways.into_iter().flat_map(|to| [(to, Tcp), (to, Udp)]) {
        assert!((0..8).all(|_| client.ask(protocol, to).backend == new.name()), "{to}");
    }
    assert_unchanged(&mut held, "while the backend drains");
}

fn ejects(edge: &Edge) {
    let (client, node, dead) = (edge.lab.outside(), &edge.lab.nodes()[0], &edge.pods[0]);
    let web = edge.add(edge.service("ejecting", &edge.pods).algorithm("round-robin").ejects(true));
    let ways = [(Tcp, Family::V4), (Udp, Family::V6)];
    let hole = BlackHole::dropping(dead, "meta l4proto { tcp, udp }");
    concurrently(2, ways, |(protocol, family)| {
        let (to, port) = (web.load_balancer(family), protocol.to_string().to_lowercase());
        let query = format!("backends ejecting:{port} -a {}", dead.ip(family));
        wait_until(&format!("the first node to eject the backend of {protocol}"), || {
            concurrently(6, 0..6, |_| client.probe(protocol, to, SILENCE / 3));
            items(node, &query)[0]["state"] == "Ejected"
        });
        // UDP cannot be probed, so clients soon try it again.
        if protocol == Tcp {
            edge.lab.settle();
            assert!((0..9).all(|_| client.ask(protocol, to).backend != dead.name()));
        }
    });
    drop(hole);
    for (protocol, family) in ways {
        wait_until("the backend's return", || {
            client.ask(protocol, web.load_balancer(family)).backend == dead.name()
        });
    }
}

fn resets(edge: &Edge) {
    let [dead, alive, heir] = &edge.pods;
    let services = [("gone", 0), ("removed", 1)].map(|(name, pod)| {
        let service = edge.service(name, &edge.pods[pod..=pod]);
        edge.add(service.annotation("kube-ebpf-proxy.io/reset-dead-connections", "true"))
    });
    let (client, node) = (edge.lab.outside(), &edge.lab.nodes()[0]);
    let [doomed, served] = services.each_ref().map(|service| {
        let ways =
            Family::BOTH.map(|it| [service.load_balancer(it), service.node_port(node.ip(it))]);
        Vec::from_iter(ways.concat().into_iter().map(|to| open(client, to).1))
    });
    let _hole = BlackHole::silencing(dead);
    for mut service in services {
        service.endpoints = vec![heir.endpoint()];
        edge.lab.apply(&service);
    }
    edge.lab.settle();
    // These are sent again and again too, though their backend answers.
    let loss = BlackHole::dropping(client, "tcp flags & rst == 0");
    served.iter().for_each(|it| _ = it.socket().send(b"ping").unwrap());
    assert_reset(doomed);
    drop(loss);
    for mut connection in served {
        assert_eq!(connection.ping().unwrap().backend, alive.name());
    }
    assert_eq!(flows::drops(node, "backend_gone") == 0, edge.has_direct_return);
}

fn assert_reset(connections: Vec<Connection>) {
    concurrently(connections.len(), connections, |mut connection| {
        assert_eq!(connection.ping().unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn the_first_node_resets_the_connections_of_a_dead_node() {
    let proxy = with_dsr(Proxy::agent()).flag("--reset-dead-connections");
    let lab = Lab::builder().proxy(proxy).start();
    let [a, b] = lab.two_nodes();
    let (dead, heir) = (b.pod("dead"), a.pod("heir"));
    let web = lab.service("web").exposed().endpoints([dead.endpoint()]);
    lab.apply(&web);
    wait_for_direct_return(&lab, a, &web);
    let doomed = Family::BOTH.map(|family| open(lab.outside(), web.load_balancer(family)).1);
    b.sh("ip link set eth0 down");
    lab.apply(&web.endpoints([heir.endpoint()]));
    assert_reset(doomed.into());
}
