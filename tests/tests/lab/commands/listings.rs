//! `services`, `flows` and `status`, with the agent stopped.

use std::io;

use serde_json::json;
use tests::{Family, Lab, Node, Protocol, Service};

use super::{assert_fields, assert_row, failure, items, json};

#[test]
fn services_lists_and_filters_frontends() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let [ready, leaving] = ["ready", "leaving"].map(|name| node.pod(name));
    let web = (lab.service("web").exposed().external_local().affinity(60))
        .source_ranges(["192.0.2.0/24", "2001:db8::/32"].map(|range| range.parse().unwrap()))
        .endpoints([ready.endpoint(), leaving.endpoint().terminating()]);
    let cart = Service { namespace: "shop".into(), ..lab.service("cart").only(Family::V4) };
    lab.apply_all([&web, &cart]);
    lab.settle();
    node.stop();

    for (family, range) in [(Family::V4, "192.0.2.0/24"), (Family::V6, "2001:db8::/32")] {
        let frontend = web.load_balancer(family);
        let [ready, leaving] = [&ready, &leaving].map(|pod| pod.ips().at(family, 8080));
        assert_row(
            &node.inspect("services"),
            &format!(
                "default/web:tcp LoadBalancer {frontend}/TCP Local affinity=60s,from={range} 1/2 {ready}"
            ),
        );
        let row = format!("default/web:udp {frontend}/UDP {leaving} Terminating local false");
        assert_row(&node.inspect("services --backends"), &row);
    }
    let expected = json!({
        "service": { "namespace": "shop", "name": "cart", "portName": "tcp" },
        "frontend": {
            "address": cart.cluster_ip(Family::V4), "protocol": "TCP", "type": "ClusterIP",
            "policy": "Cluster", "algorithm": "random", "affinitySeconds": null, "sourceRanges": [],
        },
        "backends": [],
    });
    assert_eq!(items(node, "services -n shop")[0], expected);
    let backend = &items(node, "services -s web")[0]["backends"][0];
    assert_fields(
        backend,
        "address ready serving terminating local eligible ejected weight openConnections",
    );

    // `web` has four kinds of frontend, each with two protocols and two families.
    for (filter, count) in [
        ("-n shop".into(), 2),
        ("-s web".into(), 16),
        ("-s shop/web".into(), 0),
        (format!("-a {}", leaving.ip(Family::V6)), 8),
        (format!("-a {}", web.cluster_ip(Family::V6)), 2),
        (format!("-a :{}", web.ports[0].node_port), 4),
    ] {
        assert_eq!(items(node, &format!("services {filter}")).len(), count, "{filter}");
    }
    assert_row(&failure(node.cli().args(["services", "-a", "web"])), "write it like 10.96.0.1");
    assert_row(&failure(node.cli().args(["services", "--pin-dir=/run"])), "check --pin-dir");
    a_closed_pipe_is_no_error(node, &web);
}

fn a_closed_pipe_is_no_error(node: &Node, service: &Service) {
    let explain = format!("explain {}", service.cluster_ip(Family::V4));
    for command in ["status", "services", "services -o json", "flows -o json", "trace", &explain] {
        let (_, closed) = io::pipe().unwrap();
        let output = node.cli().args(command.split(' ')).stdout(closed).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
    }
}

#[test]
fn flows_shows_each_translation_and_its_state() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let server = node.pod("server");
    let web = lab.service("web").exposed().affinity(60).endpoints([server.endpoint()]);
    let direct = lab.service("direct").exposed().external_local().endpoints([server.endpoint()]);
    lab.apply_all([&web, &direct]);
    lab.settle();
    node.stop();

    for family in Family::BOTH {
        for (host, service) in [(lab.outside(), &web), (lab.outside(), &direct), (node, &web)] {
            let (frontend, backend) = (service.external_ip(family), server.ips().at(family, 8080));
            let mut connection = host.connect(Protocol::Tcp, frontend).unwrap();
            let source = connection.ping().unwrap().source;
            let client = connection.socket().local_addr().unwrap().as_socket().unwrap();

            let (name, filter) = (&service.name, format!("flows -s {} -a {client}", service.name));
            let row = format!(
                "default/{name}:tcp {client} {frontend}/TCP {backend} {source} Established"
            );
            assert_row(&node.inspect(&filter), &row);
            let flows = items(node, &filter);
            assert_eq!((flows.len(), &flows[0]["source"]), (1, &json!(source)));
            assert_fields(
                &flows[0],
                "service protocol client frontend backend source state ageSeconds idleSeconds engine \
                 offloaded path pod",
            );
            assert_eq!(flows[0]["engine"], "conntrack");
            assert!(flows[0]["idleSeconds"].as_u64() < Some(120), "{flows:?}");
            assert!(flows[0]["ageSeconds"].as_u64() >= flows[0]["idleSeconds"].as_u64());
        }
    }
    assert_eq!(items(node, "flows -s direct").len(), 2);
    assert_eq!(items(node, "flows -n other").len(), 0);
}

#[test]
fn status_shows_maps_and_attachments_of_every_kind() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let empty = lab.service("empty");
    lab.apply(&empty);
    lab.settle();
    node.stop();
    lab.outside().connect(Protocol::Tcp, empty.cluster_ip(Family::V4)).map(drop).unwrap_err();
    // A device that came too late for the agent, with one filter such as it adds without TCX.
    node.sh("ip link add late type veth peer name later
        tc qdisc add dev late clsact
        tc filter add dev late ingress prio 1 handle 0x6b6570 bpf da \
            pinned /sys/fs/bpf/kube-ebpf-proxy/programs/kep_ingress");

    let text = node.inspect("status");
    assert_row(&text, "Drops: no_endpoints=1");
    assert_row(&text, &format!("frontends {} 2097152 0%", items(node, "services").len()));
    for row in [
        "connect4 kep_connect4",
        "NAT engine: conntrack",
        "eth0 ingress kep_ingress",
        "lo egress kep_egress",
        "clsact late ingress kep_ingress",
        "<none> late egress <none>",
    ] {
        assert_row(&text, row);
    }
    let status = json(node, "status");
    assert_fields(
        &status,
        "agent lastSync servicesWaiting engine conntrack drops offload shortcuts backends maps attachments",
    );
    assert_fields(&status["agent"], "running lastInformed superseded");
    assert_fields(&status["maps"][0], "name entries maxEntries");
    assert_fields(&status["attachments"][0], "target hook mechanism program programId");
    assert!(status["lastSync"].as_str().unwrap().ends_with('Z'));
    let attachments = status["attachments"].as_array().unwrap();
    assert_eq!(attachments.iter().filter(|it| it["mechanism"] == "cgroup").count(), 9);

    let mut elsewhere = node.command("unshare");
    elsewhere.arg("--net").arg(tests::agent_binary()).arg("status");
    assert_row(&failure(&mut elsewhere), "another network namespace");
}
