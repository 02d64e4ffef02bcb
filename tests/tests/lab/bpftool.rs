//! The page about the maps, run as it is written.

use serde_json::Value;
use tests::{
    Cables, Endpoint, Family, Lab, Protocol, Proxy, SILENCE, faults::inspect::PIN_DIR, wait_until,
};

use crate::manual;

const PAGE: &str = include_str!("../../../docs/maps.md");

#[test]
fn every_map_is_documented_and_dumps_with_named_fields() {
    let lab = Lab::builder().cables(Cables::VethForXdp).no_proxy().start();
    let [node, other] = lab.two_nodes();
    node.sh("ip link add spare type bridge; ip route add local 198.18.9.0/24 dev lo
             ip xfrm policy add dir out dst 198.18.8.0/24 action block");
    let flagged = |proxy: Proxy| proxy.flag("--count-connections").flag("--xdp-devices=eth0");
    node.start(&flagged(Proxy::own_table()));
    let server = node.pod("server");
    // Between them they put an entry into every map. The page looks up the first.
    let services = ["maglev", "round-robin"].map(|algorithm| {
        (lab.service(algorithm).exposed().affinity(60).algorithm(algorithm))
            .source_ranges(["192.0.2.0/24".parse().unwrap()])
            .endpoints([server.endpoint(), node.endpoint()])
    });
    // Enough for two to want the same number.
    let many = (1000..4000).map(|n| Endpoint::new(node.pod_range().nth(n)));
    let direct = lab.service("direct").exposed().direct_return();
    let direct = direct.endpoints([other.endpoint()]);
    let failing =
        (lab.service("failing").endpoints([server.endpoint(), server.endpoint().port(9)]))
            .ejects(true);
    let weights = format!("{}=2", server.ip(Family::V4));
    let mut counted = lab.service("counted").algorithm("least-connections");
    for (key, value) in
        [("weights", &*weights), ("slow-start", "1s"), ("reset-dead-connections", "true")]
    {
        counted = counted.annotation(&format!("kube-ebpf-proxy.io/{key}"), value);
    }
    let counted = counted.endpoints([server.endpoint()]);
    lab.apply_all(services.iter().chain([
        &counted,
        &lab.service("sharded").endpoints(many),
        &direct,
        &failing,
    ]));
    lab.settle();
    wait_until("an ejection", || {
        node.probe(Protocol::Tcp, failing.cluster_ip(Family::V4), SILENCE);
        node.inspect("backends --failing").contains("Ejected")
    });
    let connected = node.socket(Protocol::Tcp, Family::V4);
    crate::sockets::take_slot(node, &connected);
    connected.connect(&failing.cluster_ip(Family::V4).into()).unwrap();
    let _orphan = lab.outside().connect(Protocol::Tcp, counted.cluster_ip(Family::V4)).unwrap();
    lab.apply(&counted.clone().endpoints([server.endpoint().unready(), node.endpoint()]));
    let orphans = format!("bpftool map dump pinned {PIN_DIR}/maps/orphans");
    wait_until("a connection without a backend", || node.sh(&orphans).contains("since"));
    let frontend = services[1].cluster_ip(Family::V4);
    let mut fragmented = lab.outside().connect(Protocol::Udp, frontend).unwrap();
    fragmented.ping().unwrap();
    node.start(&flagged(Proxy::agent()));
    node.stop();
    fragmented.exchange(&[b'x'; 4000]).unwrap();

    for name in node.sh(&format!("ls {PIN_DIR}/maps; ls {PIN_DIR}/internal")).lines() {
        let name = name.split("-v").next().unwrap().trim_end_matches("_slots");
        assert!(PAGE.contains(&format!("| `{name}` |")), "the page lacks {name}");
    }
    for name in node.sh(&format!("ls {PIN_DIR}/maps")).lines() {
        let dump = node.sh(&format!("bpftool map dump pinned {PIN_DIR}/maps/{name}"));
        let entries: Value = serde_json::from_str(&dump).unwrap_or_default();
        let entry = &entries[0];
        let parts = [&entry["key"], &entry["value"], &entry["values"][0]["value"]];
        assert!(parts.into_iter().any(Value::is_object), "{name} dumps as:\n{dump}");
    }

    let printed: Vec<_> = manual::scripts(PAGE).map(|script| (script, node.sh(script))).collect();
    assert!(printed.len() >= 5);
    for (script, output) in printed {
        assert!(!output.trim().is_empty(), "this printed nothing:\n{script}");
    }
}
