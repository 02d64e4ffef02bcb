//! Each handshake's outcome, in commands and metrics.

use std::time::Duration;

use serde_json::json;
use tests::{
    Endpoint, Family, Host, Lab, Outcome, PATIENCE, Protocol::Tcp, Proxy, eventually, wait_until,
};

use super::{BlackHole, row};
use crate::commands::{assert_fields, assert_row, failure, items, json};

#[test]
fn handshakes_are_counted_on_each_path_on_every_kernel() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let nobody = node.pod_range().nth(200);
    let good = lab.service("good").exposed().endpoints([server.endpoint()]);
    let closed = lab.service("closed").exposed().endpoints([server.endpoint().port(9)]);
    let lost = lab.service("lost").exposed().endpoints([Endpoint::new(nobody)]);
    lab.apply_all([&good, &closed, &lost]);
    lab.settle();

    let connect = |hosts: &[&Host]| {
        for (host, family) in hosts.iter().flat_map(|host| Family::BOTH.map(|it| (host, it))) {
            for frontend in [tests::Service::cluster_ip, tests::Service::external_ip] {
                host.ask(Tcp, frontend(&good, family));
                assert_eq!(host.probe(Tcp, frontend(&closed, family), PATIENCE), Outcome::Refused);
                // This client gives up long before its first retransmission.
                host.probe(Tcp, frontend(&lost, family), Duration::from_millis(10));
            }
        }
    };
    connect(&[&client, node, lab.outside()]);
    node.start(&Proxy::own_table());
    connect(&[&client, lab.outside()]);

    for family in Family::BOTH {
        for (service, backend, counts) in [
            (&good, server.ips().at(family, 8080), [10, 0, 0]),
            (&closed, server.ips().at(family, 9), [0, 10, 0]),
            (&lost, nobody.at(family, 8080), [0, 0, 10]),
        ] {
            eventually("the counts", || {
                let row = row(node, service, backend);
                let found = json!([row["answered"], row["refused"], row["timedOut"]]);
                (found == json!(counts)).then_some(()).ok_or(row)
            });
        }
    }
    let mut rows = items(node, "backends");
    rows.retain(|row| row["service"]["portName"] == "tcp");
    let states = Vec::from_iter(rows.iter().map(|it| it["state"].as_str().unwrap()));
    assert_eq!(states, ["Failing", "Failing", "Failing", "Failing", "Ready", "Ready"]);
    assert!(rows[5]["handshakeMicroseconds"].as_u64() > Some(0), "{rows:?}");
    assert_fields(
        &rows[0],
        "service address pod state answered refused timedOut failuresInARow handshakeMicroseconds \
         secondsSinceFailure ejection",
    );
    let page = node.metrics().unwrap();
    for line in [
        "handshakes_total{outcome=\"timed_out\"} 20".into(),
        "backends_failing 4".into(),
        format!(
            "backend_failing{{service_namespace=\"default\",service_name=\"lost\",port_name=\"tcp\",backend=\"{}\"}} 1",
            nobody.at(Family::V6, 8080)
        ),
    ] {
        assert!(page.contains(&format!("\nkube_ebpf_proxy_{line}\n")), "no {line} in:\n{page}");
    }

    for family in Family::BOTH {
        let (frontend, backend) = (good.cluster_ip(family), server.ips().at(family, 8080));
        let mut connection = client.connect(Tcp, frontend).unwrap();
        let from = connection.ping().unwrap().source;
        let listing = node.inspect(&format!("flows default/good:80 -a {from}"));
        assert_row(
            &listing,
            &format!("default/good:tcp {from} {frontend}/TCP {backend} {from} Established"),
        );
        assert_row(&listing, "socket");
    }
    wait_until("closed sockets to leave the list", || {
        items(node, "flows").iter().all(|flow| flow["path"] != "socket")
    });
}

#[test]
fn commands_take_names_and_a_probe_tells_a_dead_backend_from_a_wrong_port() {
    let lab = Lab::builder().nodes(1).proxy(Proxy::agent().flag("--count-handshakes=off")).start();
    let node = &lab.nodes()[0];
    let (server, nobody) = (node.pod("server"), Endpoint::new(node.pod_range().nth(200)));
    let web = lab.service("web").only(Family::V4).endpoints([server.endpoint(), nobody]);
    let typo = lab.service("typo").endpoints([server.endpoint()]).target_port(9);
    let twin = tests::Service { namespace: "shop".into(), ..lab.service("web") };
    lab.apply_all([&web, &typo, &twin]);
    lab.settle();

    let backends = &json(node, "explain default/web:80 -p tcp --probe")["backends"];
    assert_fields(&backends[0]["probe"], "outcome microseconds message");
    assert_eq!([0, 1].map(|at| &backends[at]["probe"]["outcome"]), ["answered", "timed_out"]);
    assert!(backends[1]["probe"]["message"].as_str().unwrap().starts_with("cannot tell"));
    assert_row(&node.inspect("explain typo --probe"), "wrong port");
    let from = server.ip(Family::V6);
    assert_eq!(
        json(node, &format!("explain typo:tcp --from {from}"))["to"],
        json!(typo.cluster_ip(Family::V6))
    );

    assert_eq!(
        ["default/web", "default/web:udp"].map(|it| items(node, &format!("services {it}")).len()),
        [2, 1]
    );
    for (name, remedy) in [
        ("web", "write NAMESPACE/web"),
        ("default/web:81", "the Service has 80"),
        ("default/none", "serves no Service default/none"),
    ] {
        for command in ["explain", "services", "flows", "trace", "backends"] {
            assert_row(&failure(node.cli().args([command, name])), remedy);
        }
    }

    assert_eq!(server.probe(Tcp, typo.cluster_ip(Family::V4), PATIENCE), Outcome::Refused);
    assert!(items(node, "backends").is_empty(), "counted under --count-handshakes=off");
}

#[test]
fn a_probe_calls_no_backend_dead_that_a_policy_keeps_only_the_node_from() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (client, open, guarded) = (node.pod("client"), node.pod("open"), node.pod("guarded"));
    let web = lab.service("web").only(Family::V4).endpoints([open.endpoint(), guarded.endpoint()]);
    lab.apply(&web);
    lab.settle();
    let from = client.ip(Family::V4);
    let _policy = BlackHole::barring(&guarded, &format!("ip saddr != {from}"));
    let explain = || node.inspect(&format!("explain web:tcp --from {from} --probe"));
    assert_row(&explain(), "cannot tell: it is dead, or a NetworkPolicy");
    wait_until("the client to be served", || {
        client.ask(Tcp, web.cluster_ip(Family::V4)).backend == "guarded"
    });
    assert_row(&explain(), "cannot tell: it answered its last client");
}
