//! What the agent writes to the Service maps, and what it reports when it cannot.

use std::{collections::BTreeSet, fs, net::SocketAddr};

use serde_json::Value;
use tests::{
    Echo, Endpoint, Family, Lab, MANIFESTS, Node,
    Protocol::{Tcp, Udp},
    Proxy,
    faults::inspect::{Entry, pinned},
    wait_until,
};

fn rows(node: &Node, map: &str) -> usize {
    pinned::<Vec<Entry>>(node, "map dump", &format!("maps/{map}"))[0].len()
}

/// Endpoints that no test connects to.
fn absent(node: &Node, count: u32) -> impl Iterator<Item = Endpoint> {
    (1000..1000 + count).map(|n| Endpoint::new(node.pod_range().nth(n)))
}

#[test]
fn clients_leave_a_removed_backend_while_another_manifest_is_broken() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let [client, first, second] = ["client", "first", "second"].map(|name| node.pod(name));
    let sticky = lab.service("sticky").affinity(3600).endpoints([first.endpoint()]);
    let plain = lab.service("plain").endpoints([first.endpoint()]);
    let unread = lab.service("unread").endpoints([first.endpoint()]);
    lab.apply_all([&sticky, &plain, &unread]);
    lab.settle();
    let (to, backends) = (sticky.cluster_ip(Family::V4), rows(node, "backends"));
    let mut flow = client.connect(Udp, plain.cluster_ip(Family::V4)).unwrap();
    assert_eq!([client.ask(Tcp, to).backend, flow.ping().unwrap().backend], ["first", "first"]);

    let move_to = |pod: &tests::Pod| {
        for service in [&sticky, &plain] {
            lab.apply(&service.clone().endpoints([pod.endpoint()]));
        }
    };
    let mut assert_moved = |name: &str| {
        lab.settle();
        assert_eq!([client.ask(Tcp, to).backend, flow.ping().unwrap().backend], [name, name]);
        assert_eq!(client.ask(Tcp, unread.cluster_ip(Family::V4)).backend, "first");
        wait_until("the old sets to go", || rows(node, "backends") == backends);
    };
    node.stop();
    node.sh(&format!("for file in {MANIFESTS}/*unread*; do echo '{{' > $file; done"));
    move_to(&second);
    node.start(&Proxy::agent());
    assert_moved("second");
    move_to(&first);
    assert_moved("first");
}

#[test]
fn health_checks_and_readiness_report_only_what_the_kernel_has() {
    let limited = Proxy::agent().flag("--max-endpoints=100").flag("--iptables-sync-period=1s");
    let lab = Lab::builder().nodes(1).proxy(limited.clone()).start();
    let node = &lab.nodes()[0];
    let server = node.pod("server");
    // With two protocols each endpoint makes two rows, and the lab's marker makes two more.
    let filler = lab.service("filler").only(Family::V4).endpoints(absent(node, 30));
    let web = lab.service("web").only(Family::V4).exposed().external_local();
    lab.apply_all([&filler, &web]);
    lab.settle();
    let health_check = SocketAddr::new(node.ip(Family::V4), web.health_check_port());
    let status = || lab.outside().http_get(health_check, "/").map_or(0, |answer| answer.status);
    let readiness = || node.health("/readyz").map(|it| (it.status, it.body)).unwrap_or_default();

    lab.apply(&web.clone().endpoints(absent(node, 30).chain([server.endpoint()])));
    lab.settle();
    assert!(node.log().contains("raise --max-endpoints"), "{}", node.log());
    assert_eq!(status(), 503);
    let (code, body) = readiness();
    assert!(code == 200 && body.contains("such as default/web"), "{code} {body}");

    node.spawn(&limited);
    wait_until("the first sync", || readiness().1.contains("all Services to be in the maps"));
    assert_eq!(readiness().0, 503);
    wait_until("the health check to fail", || status() == 503);

    lab.delete(&filler);
    wait_until("the health check to pass", || status() == 200);
    assert_eq!(lab.outside().ask(Tcp, web.load_balancer(Family::V4)).backend, "server");
    wait_until("readiness", || readiness() == (200, r#"{"ready":true}"#.into()));
}

#[test]
fn every_backend_of_a_sharded_set_gets_its_turn() {
    const BACKENDS: usize = 300;
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let ports = (9000..).take(BACKENDS);
    let echo = |port: u16| Echo::start_on(&server, &port.to_string(), &[Tcp], port);
    let _echoes: Vec<_> = ports.clone().map(echo).collect();
    let service = lab.service("large").only(Family::V4).algorithm("round-robin");
    let to = service.cluster_ip(Family::V4);

    for count in [BACKENDS, BACKENDS - 1] {
        let ports = ports.clone().take(count);
        lab.apply(&service.clone().endpoints(ports.clone().map(|it| server.endpoint().port(it))));
        lab.settle();
        assert_eq!(rows(node, "shards"), 2);
        let expected: BTreeSet<_> = ports.map(|port| port.to_string()).collect();
        for host in [&*client, lab.outside()] {
            let round: BTreeSet<_> = (0..count).map(|_| host.ask(Tcp, to).backend).collect();
            assert_eq!(round, expected);
        }
        let explained =
            node.inspect(&format!("explain {to} --from {} -o json", client.ip(Family::V4)));
        let explained: Value = serde_json::from_str(&explained).unwrap();
        let eligible = explained["backends"].as_array().unwrap().iter();
        assert_eq!(eligible.filter(|it| !it["source"].is_null()).count(), count, "{explained}");
    }
}

#[test]
fn a_large_object_of_another_kind_takes_memory_in_proportion_to_its_file() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let web = lab.service("web").endpoints([node.endpoint()]);
    lab.apply(&web);
    let peak = || {
        node.start(&Proxy::agent());
        let status = format!("/proc/{}/status", node.with_daemon(|it| it.pid()).unwrap());
        let status = fs::read_to_string(status).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
    };
    let usual = peak();
    // The kind comes last, as kubectl prints it. As a tree this would take some 300 MiB.
    let text = format!(r#"{{"data": [{}0], "kind": "Report"}}"#, r#"{"a":0},"#.repeat(500_000));
    node.write(&format!("{MANIFESTS}/large.json"), &text);
    let growth = peak().saturating_sub(usual);
    assert!(growth < 8 * text.len(), "{growth} bytes for a file of {}", text.len());
    assert!(node.log().contains(r#"skipping the kinds {"Report"}"#), "{}", node.log());
    assert_eq!(node.ask(Tcp, web.cluster_ip(Family::V4)).backend, node.name());
}
