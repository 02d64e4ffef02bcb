//! Least connections, and counts that stay true.

use std::{net::SocketAddr, time::Duration};

use serde_json::Value;
use tests::{
    Connection, Family, Host, Lab, Node, Pod,
    Protocol::{Tcp, Udp},
    Proxy, Service, concurrently, eventually,
    faults::inspect::PIN_DIR,
    load::{Load, Traffic},
};

use super::{BlackHole, column, each_path};
use crate::commands::assert_row;

const NAMES: [&str; 3] = ["one", "two", "three"];

fn service(lab: &Lab, pods: &[Pod]) -> Service {
    let web = lab.service("web").with_node_port().algorithm("least-connections");
    web.endpoints(pods.iter().map(Pod::endpoint))
}

pub fn open(client: &Host, to: SocketAddr) -> (String, Connection) {
    let mut connection = client.connect(Tcp, to).unwrap();
    (connection.ping().unwrap().backend, connection)
}

/// Waits until the programs count so many connections, with no backend below zero.
#[track_caller]
pub fn wait_for_count(node: &Node, expected: usize) {
    eventually(&format!("the programs to count {expected} connections"), || {
        let dump = node.sh(&format!("bpftool --json map dump pinned {PIN_DIR}/maps/loads"));
        let counts =
            Vec::from_iter(serde_json::from_str::<Vec<Value>>(&dump).unwrap().iter().map(|it| {
                let count = |field: &str| it["formatted"]["value"][field].as_u64().unwrap();
                count("opened").wrapping_sub(count("closed")) as i64
            }));
        let is_true =
            counts.iter().all(|&it| it >= 0) && counts.iter().sum::<i64>() == expected as i64;
        is_true.then_some(()).ok_or(format!("{counts:?}"))
    });
}

#[test]
fn a_new_connection_goes_where_the_fewest_are_open() {
    each_path(|lab, _| {
        let [a, b] = lab.two_nodes();
        let (client, pods) = (a.pod("client"), NAMES.map(|name| b.pod(name)));
        let web = service(lab, &pods);
        let weights = pods[0].ips().both().map(|ip| format!("{ip}=2")).join(",");
        let web = web.annotation("kube-ebpf-proxy.io/weights", &weights);
        lab.apply(&web);
        lab.settle();
        // Without the agent, only the programs can notice that a connection has ended.
        a.kill();

        for family in Family::BOTH {
            let routes: [(&Host, _); 3] = [
                (&client, web.cluster_ip(family)),
                (lab.outside(), web.node_port(a.ip(family))),
                (a, web.cluster_ip(family)),
            ];
            for (host, to) in routes {
                let mut held = Vec::from_iter((0..12).map(|_| open(host, to)));
                assert_eq!(column(a, &web, family, "openConnections"), [6., 3., 3.], "{to}");
                for (name, resets) in [("two", false), ("three", true)] {
                    for (_, ending) in held.extract_if(.., |(backend, _)| backend == name) {
                        ending.socket().set_linger(resets.then_some(Duration::ZERO)).unwrap();
                    }
                    wait_for_count(a, 9);
                    held.extend((0..3).map(|_| open(host, to)));
                    assert!(held[9..].iter().all(|(backend, _)| backend == name), "{to}");
                }
                drop(held);
                wait_for_count(a, 0);
            }
        }
        let mut turns = [0; 4].map(|_| client.ask(Udp, web.cluster_ip(Family::V4)).backend);
        turns.sort();
        assert_eq!(turns, ["one", "one", "three", "two"]);
    });
}

#[test]
fn translated_sockets_that_share_a_port_are_each_counted() {
    let lab = Lab::builder().proxy(Proxy::agent().flag("--socket-lb=all")).start();
    let [a, b] = lab.two_nodes();
    let (client, pods) = (a.pod("client"), NAMES.map(|name| b.pod(name)));
    let web = service(&lab, &pods);
    lab.apply(&web);
    lab.settle();
    a.kill();
    client.sysctls(&[("ipv4/ip_local_port_range", "40000 40000")]);

    for family in Family::BOTH {
        let mut held = Vec::from_iter((0..3).map(|_| open(&client, web.cluster_ip(family))));
        wait_for_count(a, 3);
        held.pop();
        wait_for_count(a, 2);
        drop(held);
        wait_for_count(a, 0);
    }
}

/// Ends connections in ways that no packet shows, under traffic.
fn counts_outlast(rounds: usize, lab: &Lab, proxy: &Proxy) {
    let [a, b] = lab.two_nodes();
    let (client, pods) = (a.pod("client"), NAMES.map(|name| b.pod(name)));
    let web = service(lab, &pods).only(Family::V4);
    let (to, node_port) = (web.cluster_ip(Family::V4), web.node_port(a.ip(Family::V4)));
    lab.apply(&web.clone().algorithm("random"));
    lab.settle();
    let mut held = Vec::from_iter((0..3).map(|_| open(&client, to)));
    lab.apply(&web);
    wait_for_count(a, held.len());
    assert_row(&a.inspect("explain web"), "ENGINE WEIGHT OPEN");

    let load = Load::default().route(&client, to, &NAMES).route(lab.outside(), node_port, &NAMES);
    let load = load.only(&[Traffic::NewTcp]);
    for _ in 0..rounds {
        let report = load.during(|running| {
            let doomed = a.pod("doomed");
            let lost = [open(&doomed, to), open(&doomed, node_port), open(lab.outside(), node_port)];
            running.wait_for_traffic();
            a.start(proxy);
            // A client vanishes, and conntrack forgets it.
            let port = lost[2].1.socket().local_addr().unwrap().as_socket().unwrap().port();
            let hole = (!proxy.has_own_table()).then(|| {
                lab.outside().sh(&format!(
                    "nft 'add table inet mute; add chain inet mute out {{ type filter hook output priority 0; }}
                     add rule inet mute out tcp sport {port} drop'"
                ));
                a.sh(&format!("conntrack --delete --proto tcp --sport {port}"));
                BlackHole::dropping(lab.outside(), &format!("tcp dport {port}"))
            });
            drop((lost, hole, doomed));
            running.wait_for_traffic();
        });
        report.assert_nothing_lost();
        wait_for_count(a, held.len());
        lab.outside().sh("nft flush ruleset");
    }
    held.iter_mut().for_each(|(name, it)| assert_eq!(&it.ping().unwrap().backend, name));
    drop(held);
    wait_for_count(a, 0);
}

#[test]
fn counts_take_in_earlier_connections_and_outlast_restarts_and_lost_clients() {
    counts_outlast(1, &Lab::builder().start(), &Proxy::agent());
}

#[test]
fn slow_counts_do_not_drift_in_a_soak() {
    each_path(|lab, proxy| counts_outlast(20, lab, proxy));
}

#[test]
fn slow_counts_end_with_a_timeout_a_killed_backend_and_a_flush() {
    concurrently(2, [Proxy::agent(), Proxy::own_table()], |proxy| {
        let lab = Lab::builder().proxy(proxy.clone()).start();
        let [a, b] = lab.two_nodes();
        let (client, pods) = (a.pod("client"), NAMES.map(|name| b.pod(name)));
        let mut web = service(&lab, &pods).only(Family::V4);
        let (to, node_port) = (web.cluster_ip(Family::V4), web.node_port(a.ip(Family::V4)));
        lab.apply(&web);
        lab.settle();
        let three = |host, to| Vec::from_iter((0..3).map(|_| open(host, to)));

        // The backend's host goes without a FIN, and the clients' FINs get no answer.
        let mut held = three(&client, to);
        held.extend(three(lab.outside(), node_port));
        wait_for_count(a, 6);
        let [killed, _others @ ..] = pods;
        b.sh(&format!("ip link delete {}", killed.device()));
        web.endpoints.remove(0);
        lab.apply(&web);
        held.retain(|(backend, _)| backend != killed.name());
        wait_for_count(a, 4);

        // Translated sockets and our own table do not depend on conntrack.
        a.sh("conntrack --flush");
        wait_for_count(a, if proxy.has_own_table() { 4 } else { 2 });
        drop(held);
        wait_for_count(a, 0);

        let idle = three(lab.outside(), node_port);
        wait_for_count(a, 3);
        a.start(&proxy.clone().flag("--conntrack-tcp-timeout-established=2s"));
        // An entry of conntrack takes the new timeout from its next packet.
        idle.iter().for_each(|(_, it)| _ = it.socket().send(b"ping").unwrap());
        wait_for_count(a, 0);
    });
}
