//! Neither a Service's owner nor a user of the node can widen what the operator allows.

use std::{net::Ipv4Addr, net::TcpListener, os::unix::fs::fchown};

use tests::{Endpoint, Family, Lab, Protocol::Tcp, Proxy, SILENCE, eventually, wait_until};

use crate::{
    commands::{assert_row, items, json},
    neighbours::target,
    netfilter::{
        dials::{assert_served, assert_silent},
        rules::{Rules, chain, to},
        scene::{Scene, answering_as},
    },
};

#[test]
fn annotations_and_external_ips_need_the_operators_word() {
    Scene::open(Lab::builder().api_server()).run(cases![
        direct_return_needs_the_flag,
        the_node_dials_no_endpoint_outside_the_pods,
        // Last, because the flag stays.
        a_feature_gate_turns_external_ips_off,
    ]);
}

fn direct_return_needs_the_flag(scene: &Scene) {
    let server = scene.lab.api_server();
    let watches = || server.proxy_requests().iter().filter(|it| it.watch.is_some()).count();
    let (before, service) = (watches(), scene.lab.service("direct").exposed().direct_return());
    let service =
        answering_as("remote", scene.add(service.endpoints([scene.shop.remote.endpoint()])));
    for (to, _) in scene.node_ports_of(&service) {
        assert!(scene.node().owns(scene.outside().ask(Tcp, to).source.ip()));
    }
    let close = chain(
        "filter hook prerouting priority -140",
        "meta l4proto { tcp, udp } th dport 30000-32767 drop",
    );
    let _rules = Rules::load(scene.node(), &[close]);
    assert_silent(&[scene.outside()], &scene.node_ports_of(&service));
    assert_eq!(watches(), before);

    let events = eventually("an Event", || {
        let all =
            server.request("GET", "/apis/events.k8s.io/v1/namespaces/default/events", None)?;
        let all: serde_json::Value = serde_json::from_str(&all)?;
        let own = all["items"].as_array().unwrap().iter().filter(|it| {
            it["regarding"]["name"] == "direct" && it["reportingController"] == "kube-proxy"
        });
        let own = Vec::from_iter(own.cloned());
        anyhow::ensure!(!own.is_empty(), "there is none");
        Ok(own)
    });
    assert_eq!((events.len(), &events[0]["reason"]), (1, &"DirectReturnNotAllowed".into()));
    assert_row(events[0]["note"].as_str().unwrap(), "--forwarding=annotated");
    scene.lab.nodes().iter().for_each(|node| assert!(!node.log().contains("cannot record")));
}

fn the_node_dials_no_endpoint_outside_the_pods(scene: &Scene) {
    let (node, (mut service, _echoes)) = (scene.node(), scene.with_backends("probed", 4));
    service.endpoints.extend([
        Endpoint::new(scene.outside().ips()).port(9),
        scene.shop.local.endpoint().port(9),
    ]);
    let frontend = scene.add(service.algorithm("round-robin").ejects(true)).cluster_ip(Family::V4);
    let dialled = Rules::load(
        node,
        &[chain(
            "filter hook output priority 0",
            &to(scene.outside(), "tcp dport 9 counter name seen"),
        )],
    );
    let dead_pod = scene.shop.local.ips().at(Family::V4, 9).to_string();
    wait_until("the pod to be ejected", || {
        (0..12).for_each(|_| drop(scene.pod().probe(Tcp, frontend, SILENCE)));
        let is_ejected =
            |it: &serde_json::Value| it["state"] == "Ejected" && it.to_string().contains(&dead_pod);
        items(node, "backends default/probed").iter().any(is_ejected)
    });
    assert_eq!(dialled.seen(), 0);
}

fn a_feature_gate_turns_external_ips_off(scene: &Scene) {
    scene.node().start(&Proxy::agent().flag("--feature-gates=AllowServiceExternalIPs=false"));
    let (service, clients) = (scene.remote(), [scene.pod(), scene.outside()]);
    assert_served(&clients, &Family::BOTH.map(|it| target(service, service.load_balancer(it))));
    assert_silent(&clients, &Family::BOTH.map(|it| target(service, service.external_ip(it))));
}

/// Root's listener makes the programs defer to rules that never come. Nobody's does not even that.
#[test]
fn a_listener_on_the_health_port_stops_no_traffic() {
    const NOBODY: u32 = 65534;
    let scene = Scene::open(Lab::builder());
    let [a, b] = scene.lab.two_nodes();
    b.start(&Proxy::own_table());
    let _listeners = [(b, NOBODY), (a, 0)].map(|(node, owner)| {
        node.stop();
        let listener = node.in_netns(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 10256))).unwrap();
        fchown(&listener, Some(owner), None).unwrap();
        listener
    });
    let is_superseded = |node| json(node, "status")["agent"]["superseded"] == true;
    let assert_all_served = || {
        let through_b = target(scene.remote(), scene.remote().node_port(b.ip(Family::V4)));
        assert_served(&[scene.outside()], &[through_b]);
        assert_served(&scene.clients(), &[scene.cluster_ips(), scene.node_ports()].concat());
    };
    wait_until("root's listener to count", || {
        assert_all_served();
        is_superseded(a)
    });
    assert_all_served();
    assert!(!is_superseded(b));
}
