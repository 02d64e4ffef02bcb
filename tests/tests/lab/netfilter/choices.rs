//! Only a packet that the firewall lets through binds its client or takes a turn.

use std::collections::BTreeMap;

use tests::{Endpoint, Family, Host, Lab, Protocol::Udp, Service, addresses::LAN, eventually};

use super::{
    dials::{begin, protocols_and_families, take_answer},
    rules::{Rules, chain, entries, to},
    scene::Scene,
};
use crate::neighbours::cluster_ips;

#[test]
fn a_dropped_packet_changes_nothing_and_stalls_nothing() {
    Scene::open(Lab::builder()).run(cases![
        a_dropped_packet_leaves_no_entry_and_no_affinity,
        a_packet_dropped_before_the_dnat_takes_no_turn,
        a_packet_dropped_after_the_dnat_takes_no_turn,
        round_robin_passes_a_backend_that_answers_no_arp,
        round_robin_passes_a_backend_that_a_forward_rule_blocks,
    ]);
}

const BEFORE_DNAT: [&str; 2] = ["prerouting priority raw", "output priority raw"];
const AFTER_DNAT: [&str; 2] = ["forward priority 0", "output priority 0"];

/// Sends one first packet from `client`, and waits until a chain at one of `hooks` has dropped it.
fn send_into_firewall(
    scene: &Scene,
    hooks: [&str; 2],
    client: &Host,
    service: &Service,
    (protocol, family): (tests::Protocol, Family),
) {
    let rule = "meta l4proto { tcp, udp } th dport { 80, 9000-9009 } counter name seen drop";
    let chains = hooks.map(|hook| chain(&format!("filter hook {hook}"), rule));
    let rules = Rules::load(scene.node(), &chains);
    let _socket = begin(client, protocol, service.cluster_ip(family));
    rules.wait_until_seen(1);
}

fn a_dropped_packet_leaves_no_entry_and_no_affinity(scene: &Scene) {
    let (service, _echoes) = scene.with_backends("sticky", 3);
    let (service, node) = (scene.add(service.affinity(600)), scene.node());
    let bindings = || {
        let dump = node.sh("bpftool -j map dump pinned /sys/fs/bpf/kube-ebpf-proxy/maps/affinity");
        serde_json::from_str::<Vec<serde_json::Value>>(&dump).unwrap().len()
    };
    for (hooks, client) in
        [BEFORE_DNAT, AFTER_DNAT].into_iter().flat_map(|it| scene.clients().map(|c| (it, c)))
    {
        protocols_and_families()
            .for_each(|dial| send_into_firewall(scene, hooks, client, &service, dial));
        let left = cluster_ips(&service)
            .map(|(to, _)| entries(node, Family::of(to.ip()), &format!("-d {}", to.ip())));
        assert_eq!((left.concat(), bindings()), (vec![], 0), "{} at {hooks:?}", client.name());
    }
    scene.pod().ask(Udp, service.cluster_ip(Family::V4));
    assert_eq!(bindings(), 1, "a client that passes is bound");
}

fn a_packet_dropped_before_the_dnat_takes_no_turn(scene: &Scene) {
    assert_drops_take_no_turn(scene, "dropped-before", BEFORE_DNAT);
}

fn a_packet_dropped_after_the_dnat_takes_no_turn(scene: &Scene) {
    assert_drops_take_no_turn(scene, "dropped-after", AFTER_DNAT);
}

fn assert_drops_take_no_turn(scene: &Scene, name: &str, hooks: [&str; 2]) {
    let (service, _echoes) = scene.with_backends(name, 3);
    // On the socket path `connect` takes the turn, before there is a packet.
    let service = service.annotation("kube-ebpf-proxy.io/socket-lb", "off");
    let service = scene.add(service.algorithm("round-robin"));
    for dial @ (protocol, family) in protocols_and_families() {
        let ask = || scene.shop.local.ask(protocol, service.cluster_ip(family)).backend;
        let undisturbed = [(); 3].map(|()| ask());
        let between_drops = scene.clients().map(|client| {
            send_into_firewall(scene, hooks, client, &service, dial);
            ask()
        });
        assert_eq!(between_drops, undisturbed, "{dial:?}");
    }
}

fn round_robin_passes_a_backend_that_answers_no_arp(scene: &Scene) {
    assert_round_robin_passes(scene, "absent", Endpoint::new(LAN.nth(250)));
}

fn round_robin_passes_a_backend_that_a_forward_rule_blocks(scene: &Scene) {
    let forward = chain("filter hook forward priority 0", &to(&scene.shop.local, "drop"));
    let _rules = Rules::load(scene.node(), &[forward]);
    assert_round_robin_passes(scene, "blocked", scene.shop.local.endpoint());
}

/// No packet for `lost` leaves the node. Of twelve flows, each of the other two is due four.
fn assert_round_robin_passes(scene: &Scene, name: &str, lost: Endpoint) {
    let (mut service, _echoes) = scene.with_backends(name, 2);
    service.endpoints.push(lost);
    let service = scene.add(service.algorithm("round-robin"));
    for (protocol, family) in protocols_and_families() {
        let mut waiting =
            Vec::from([(); 12].map(|()| begin(scene.pod(), protocol, service.cluster_ip(family))));
        let mut shares = BTreeMap::<_, usize>::new();
        eventually(&format!("both backends to get three {family} {protocol} flows"), || {
            waiting.retain(|socket| {
                take_answer(socket).map(|it| *shares.entry(it.backend).or_default() += 1).is_none()
            });
            let is_spread = shares.values().filter(|&&share| share >= 3).count() == 2;
            is_spread.then_some(()).ok_or_else(|| format!("{shares:?}"))
        });
    }
}
