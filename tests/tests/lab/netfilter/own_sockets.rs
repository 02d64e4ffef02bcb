//! The node's own flows, which meet netfilter before any TC program.

use std::{collections::BTreeSet, net::Ipv4Addr, thread};

use ipnet::IpNet;
use tests::{
    Connection, Family, Lab, Outcome, PATIENCE,
    Protocol::{Tcp, Udp},
    Proxy, Service,
    addresses::{LAN, POD_RANGE, SECOND_LAN},
};

use super::{
    dials::{Kind, assert_served, assert_silent, ping},
    rules::{Rules, chain, in_both, to},
    scene::{Scene, answering_as},
};
use crate::neighbours::{Target, cluster_ips, target};

with_proxies! {
    the_nodes_own_flows_meet_its_rules: kube_proxy, agent;
}

fn the_nodes_own_flows_meet_its_rules(proxy: Proxy) {
    Scene::open(Lab::builder().proxy(proxy)).run(cases![
        every_kind_of_socket_is_served,
        sockets_older_than_their_service_are_served,
        affinity_holds_across_kinds_of_sockets,
        source_ranges_hold,
        an_output_chain_that_allows_only_nodes_and_pods_admits_services,
        an_output_chain_that_drops_a_pod_closes_its_services,
        an_output_rule_selects_a_tunnel_by_the_backend,
    ]);
}

#[test]
fn the_nodes_own_sockets_are_served_beside_the_socket_path() {
    Scene::open(Lab::builder().proxy(super::agent().flag("--socket-lb=all"))).run(cases![
        every_kind_of_socket_is_served,
        sockets_older_than_their_service_are_served,
        affinity_holds_across_kinds_of_sockets,
        source_ranges_hold,
    ]);
}

fn on_localhost(service: &Service) -> Target {
    target(service, service.node_port(Ipv4Addr::LOCALHOST.into()))
}

fn every_kind_of_socket_is_served(scene: &Scene) {
    let frontends = [Service::cluster_ip, Service::external_ip, Service::load_balancer];
    let mut targets = frontends.map(|frontend| scene.shop.targets(frontend)).concat();
    targets.extend(scene.node_ports());
    targets.extend(scene.shop.services.iter().map(on_localhost));
    assert_served(&[scene.node()], &targets);
}

fn sockets_older_than_their_service_are_served(scene: &Scene) {
    let node = scene.node();
    let service = scene.lab.service("younger").endpoints([scene.shop.remote.endpoint()]);
    let older = Family::BOTH.map(|family| {
        let to = service.cluster_ip(family);
        let [silent, talkative] = [(); 2].map(|()| node.connect(Udp, to).unwrap());
        // This leaves an entry without a translation.
        talkative.socket().send(b"ping").unwrap();
        (to, node.socket(Tcp, family), silent, talkative)
    });
    scene.add(service);
    for (to, unconnected, mut silent, mut talkative) in older {
        let outcome = ping(unconnected, to, PATIENCE);
        assert!(matches!(&outcome, Outcome::Answered(it) if it.backend == "remote"), "{outcome:?}");
        assert_eq!(silent.ping().unwrap().backend, "remote");
        assert_eq!(wait_for_recovery(&mut talkative), "remote");
    }
}

/// Sends on a UDP flow until a backend answers, and names that.
#[track_caller]
pub fn wait_for_recovery(flow: &mut Connection) -> String {
    flow.socket().set_read_timeout(Some(tests::SILENCE / 10)).unwrap();
    let peer = flow.socket().peer_addr().unwrap().as_socket().unwrap();
    tests::eventually(&format!("a flow to {peer} to recover"), || flow.ping()).backend
}

/// Each port of a Service binds a client by itself, so TCP and UDP may differ.
fn affinity_holds_across_kinds_of_sockets(scene: &Scene) {
    let (service, _echoes) = scene.with_backends("sticky", 8);
    let service = scene.add(service.affinity(600));
    let [v4, v6] = cluster_ips(&service);
    let [node_port_v4, node_port_v6] = scene.node_ports_of(&service);
    // The node has one source address for the frontends of each group.
    let groups = [vec![v4, node_port_v4], vec![v6, node_port_v6], vec![on_localhost(&service)]];
    for (group, kinds) in groups.iter().flat_map(|it| Kind::ALL.chunks(2).map(move |k| (it, k))) {
        let mut seen = BTreeSet::new();
        for ((to, _), kind) in
            group.iter().flat_map(|it| kinds.repeat(5).into_iter().map(move |k| (it, k)))
        {
            match kind.probe(scene.node(), *to, PATIENCE) {
                Outcome::Answered(answer) => {
                    seen.insert((answer.backend, format!("{kind:?} {to}")))
                }
                other => panic!("{kind:?} to {to}: {other:?}"),
            };
        }
        let backends = BTreeSet::from_iter(seen.iter().map(|(backend, _)| backend));
        assert_eq!(backends.len(), 1, "{seen:?}");
    }
}

fn source_ranges_hold(scene: &Scene) {
    let balancers = |name, client: &tests::Host| {
        let service = scene.lab.service(name).exposed().endpoints([scene.shop.remote.endpoint()]);
        let service = service.source_ranges(client.ips().both().map(IpNet::from));
        let service = answering_as("remote", scene.add(service));
        Family::BOTH.map(|family| target(&service, service.load_balancer(family)))
    };
    let (own, other) =
        (balancers("for-node", scene.node()), balancers("for-outside", scene.outside()));
    assert_served(&[scene.node()], &own);
    assert_served(&[scene.outside()], &other);
    assert_silent(&[scene.node()], &other);
}

/// The ClusterIPs of the remote pod, without affinity and with it.
fn to_remote_pod(scene: &Scene, name: &str) -> Vec<Target> {
    let sticky = scene.lab.service(name).affinity(600).endpoints([scene.shop.remote.endpoint()]);
    [scene.remote(), &answering_as("remote", scene.add(sticky))].map(cluster_ips).concat()
}

fn an_output_chain_that_allows_only_nodes_and_pods_admits_services(scene: &Scene) {
    let targets = [to_remote_pod(scene, "allowed"), scene.cluster_ips()].concat();
    let allow =
        in_both(|ip, f| format!("{ip} daddr {{ {}, {} }} accept", LAN.get(f), POD_RANGE.get(f)));
    let output =
        chain("filter hook output priority 0", &(allow + "ip daddr 127.0.0.1 accept\ndrop"));
    let _rules = Rules::load(scene.node(), &[output]);
    assert_served(&[scene.node()], &targets);
}

fn an_output_chain_that_drops_a_pod_closes_its_services(scene: &Scene) {
    let targets = to_remote_pod(scene, "dropped");
    let output = chain("filter hook output priority 0", &to(&scene.shop.remote, "drop"));
    let _rules = Rules::load(scene.node(), &[output]);
    assert_silent(&[scene.node()], &targets);
    assert_served(&[scene.node()], &cluster_ips(scene.local()));
}

/// As Talos's KubeSpan does, with VXLAN in place of WireGuard.
fn an_output_rule_selects_a_tunnel_by_the_backend(scene: &Scene) {
    let ([a, b], targets) = (scene.lab.two_nodes(), to_remote_pod(scene, "tunnelled"));
    for (node, peer, place) in [(a, b, 1), (b, a, 2)] {
        let ips = SECOND_LAN.interface(place);
        node.configure(&format!(
            "link add span up type vxlan id 9 remote {} dstport 4790
             address add {} dev span
             address add {} dev span nodad",
            peer.ips().v4,
            ips.v4,
            ips.v6
        ));
    }
    for (version, family) in [4, 6].into_iter().zip(Family::BOTH) {
        let (pods, far_end) = (b.pod_range().get(family), SECOND_LAN.nth(2).get(family));
        a.sh(&format!(
            "ip -{version} route add {pods} via {far_end} table 180
             ip -{version} rule add fwmark 0x40/0x40 lookup 180"
        ));
    }
    let mark = to(&scene.shop.remote, "meta mark set meta mark | 0x40");
    let _rules = Rules::load(a, &[chain("route hook output priority 0", &mark)]);
    let count = to(&scene.shop.remote, "iifname eth0 counter name seen");
    let in_the_clear = Rules::load(b, &[chain("filter hook prerouting priority raw", &count)]);
    assert_served(&[a], &targets);
    assert_eq!(in_the_clear.seen(), 0, "packets that came in the clear");
}

#[test]
fn no_first_packet_is_lost_while_the_table_is_replaced() {
    let scene = Scene::open(Lab::builder());
    let (node, (sticky, _echoes)) = (scene.node(), scene.with_backends("sticky", 3));
    let to = scene.add(sticky.affinity(600)).cluster_ip(Family::V4);
    let clients = [scene.pod(), node].map(|client| (client, client.ask(Udp, to).backend));
    thread::scope(|scope| {
        let restarts = scope.spawn(|| (0..8).for_each(|_| node.start(&super::agent())));
        while !restarts.is_finished() {
            for (client, backend) in &clients {
                assert_eq!(client.ask(Udp, to).backend, *backend);
            }
        }
    });
}
