//! `--flow-log`, and the pods' names.

use std::net::UdpSocket;

use serde_json::{Value, json};
use tests::{
    Daemon, Endpoint, Family, Host, Lab, Node, PATIENCE, Protocol, Proxy, eventually,
    faults::inspect::{PIN_DIR, metric},
    wait_until,
};

use crate::commands::{assert_row, items};

fn lines(node: &Node) -> Vec<Value> {
    node.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

#[track_caller]
fn wait_for_line(node: &Node, place: usize) -> Value {
    eventually("a line of the flow log", || {
        lines(node).into_iter().nth(place).ok_or("there is none")
    })
}

fn wait_for_log(node: &Node) {
    wait_until("the flow log to listen", || {
        let dump = node.sh(&format!("bpftool map dump pinned {PIN_DIR}/maps/trace_until"));
        serde_json::from_str::<Value>(&dump).unwrap()[0]["value"]["seconds"] != 0
    });
}

fn every_path_is_logged_beside_a_trace(proxy: Proxy) {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").exposed().endpoints([server.endpoint()]);
    let (typo, empty) =
        (lab.service("typo").endpoints([server.endpoint()]).target_port(9), lab.service("empty"));
    lab.apply_all([&web, &typo, &empty]);
    node.start(&proxy.flag("--flow-log=all"));
    wait_for_log(node);
    let trace = Daemon::spawn("trace", node.cli().arg("trace"));
    wait_until("the trace to listen", || trace.log().contains("Listening"));

    let hosts: [&Host; 3] = [&client, node, lab.outside()];
    let cases = [
        (Protocol::Tcp, web.cluster_ip(Family::V4), json!(["web", "server", "answered", null])),
        (Protocol::Udp, web.external_ip(Family::V6), json!(["web", "server", null, null])),
        (Protocol::Tcp, typo.cluster_ip(Family::V6), json!(["typo", "server", "refused", null])),
        (Protocol::Udp, empty.cluster_ip(Family::V4), json!(["empty", null, null, "no_endpoints"])),
    ];
    let all = hosts.iter().flat_map(|host| cases.iter().map(move |case| (host, case)));
    for (place, (host, (protocol, to, expected))) in all.enumerate() {
        host.probe(*protocol, *to, PATIENCE);
        let line = wait_for_line(node, place);
        let seen =
            json!([line["service"]["name"], line["pod"], line["outcome"], line["dropReason"]]);
        assert_eq!(
            (&seen, &line["frontend"]),
            (expected, &json!(to)),
            "from {}: {line}",
            host.name()
        );
        assert_eq!(line["handshakeMicroseconds"].is_u64(), line["outcome"].is_string(), "{line}");
    }
    wait_until("the trace to show the same", || trace.log().matches("default/").count() == 12);
    assert_row(&trace.log(), ":8080 server");
    assert_eq!(lines(node).len(), 12);
}

#[test]
fn every_path_is_logged_beside_conntrack() {
    every_path_is_logged_beside_a_trace(Proxy::agent());
}

#[test]
fn every_path_is_logged_with_the_own_table() {
    every_path_is_logged_beside_a_trace(Proxy::own_table());
}

#[test]
fn failures_alone_are_logged_at_a_bounded_rate_and_the_rest_is_counted() {
    const SENT: usize = 6000;
    let proxy = Proxy::agent().flag("--flow-log=failures").flag("--flow-log-rate=5");
    let lab = Lab::builder().nodes(1).proxy(proxy).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").endpoints([server.endpoint()]);
    // Unlike a refusal, a drop sends nothing back.
    let guarded = lab.service("guarded").exposed().source_ranges(["192.0.2.0/24".parse().unwrap()]);
    lab.apply_all([&web, &guarded.clone().endpoints([server.endpoint()])]);
    lab.settle();
    wait_for_log(node);
    let (before, began) = (lines(node).len(), std::time::Instant::now());

    client.ask(Protocol::Tcp, web.cluster_ip(Family::V4));
    let flood = UdpSocket::from(client.socket(Protocol::Udp, Family::V4));
    (0..SENT).for_each(|_| _ = flood.send_to(b"x", guarded.load_balancer(Family::V4)).unwrap());
    let (written, omitted) = eventually("every drop to be accounted for", || {
        let (notes, drops): (Vec<_>, Vec<_>) =
            lines(node).split_off(before).into_iter().partition(|it| it["omitted"].is_u64());
        assert!(drops.iter().all(|it| it["service"]["name"] == "guarded"), "{drops:?}");
        let omitted: u64 = notes.iter().filter_map(|it| it["omitted"].as_u64()).sum();
        let counts = (drops.len() as u64, omitted);
        (counts.0 + omitted == SENT as u64).then_some(counts).ok_or(format!("{counts:?}"))
    });
    assert!((5..=5 * (began.elapsed().as_secs() + 2)).contains(&written), "{written}");
    assert_eq!(metric(node, "kube_ebpf_proxy_flow_log_omitted_total"), omitted);
}

#[test]
fn commands_name_the_pods_through_changes_and_restarts() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let server = node.pod("server");
    let named = |name: &str| Endpoint { pod: Some(name.into()), ..server.endpoint() };
    let web = lab.service("web").only(Family::V4);
    let other = lab.service("other").only(Family::V4).endpoints([named(&"x".repeat(100))]);
    lab.apply_all([&web.clone().endpoints([named("old").terminating(), named("new")]), &other]);
    let pod_of = |service: &str| items(node, &format!("backends {service}:tcp"))[0]["pod"].clone();
    lab.settle();
    assert_eq!([pod_of("web"), pod_of("other")], ["new".into(), "x".repeat(61) + "..."]);
    let _open = lab.outside().connect(Protocol::Tcp, web.cluster_ip(Family::V4)).unwrap();
    assert_eq!(items(node, "flows web")[0]["pod"], "new");

    lab.apply(&web.endpoints([named("renamed")]));
    wait_until("the new name", || pod_of("web") == "renamed");
    node.stop();
    lab.delete(&other);
    node.start(&Proxy::agent());
    let dump = format!("bpftool map dump pinned {PIN_DIR}/maps/pods");
    wait_until("the deleted Service's names to go", || {
        node.sh(&dump).matches("service_digest").count() == 1
    });
}
