//! The short form of `cargo xtask loads`. For the agent's own table, narrow ranges of source ports
//! stand in for long runs.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use tests::{
    Family, Host, Protocol, Proxy, Shape, eventually,
    stress::{Pattern, Stage, Stress, exceeds_beyond_chance},
};

/// Only waits for a resent segment count as slow, because the machine may be busy. Both proxies draw
/// ports at random, and may get one before its backend has seen the reset. Any failure counts.
fn agent_does_as_well_as_kube_proxy(pattern: Pattern, count: u32, rate: u32, ports: Option<u16>) {
    let stress = Stress { pattern, count, rate, ports };
    let (own_table, [kube_proxy, conntrack]) = thread::scope(|scope| {
        let kube_proxy = scope.spawn(|| stress.on_kube_proxy(Shape::Routed));
        let conntrack = scope.spawn(|| stress.on_conntrack(Shape::Routed));
        let own_table = stress.on_own_table(Shape::Routed);
        (own_table, [kube_proxy, conntrack].map(|thread| thread.join().unwrap()))
    });
    println!(
        "{pattern}\nown table:  {own_table:?}\nconntrack:  {conntrack:?}\nkube-proxy: {kube_proxy:?}"
    );
    assert_eq!(own_table.failed() + conntrack.failed(), 0, "the agent failed");
    for ours in [own_table, conntrack] {
        let stalls_more = exceeds_beyond_chance(ours.stalled, kube_proxy.stalled);
        assert!(!stalls_more, "the agent stalled more often than kube-proxy");
    }
}

#[test]
fn short_connections_avoid_the_backends_time_wait() {
    agent_does_as_well_as_kube_proxy(Pattern::ShortConnections, 3000, 1000, Some(4000));
}

#[test]
fn aborted_uploads_free_their_ports() {
    agent_does_as_well_as_kube_proxy(Pattern::AbortedUploads, 400, 100, Some(250));
}

/// The ports last for 15 s, and an answered query needs its own for 10.
#[test]
fn queries_from_the_node_free_their_ports() {
    agent_does_as_well_as_kube_proxy(Pattern::QueriesFromNode, 1800, 100, Some(1500));
}

#[test]
fn queries_from_outside_free_their_ports() {
    agent_does_as_well_as_kube_proxy(Pattern::QueriesFromOutside, 1800, 100, Some(1500));
}

#[test]
fn open_connections_outnumber_the_preferred_ports() {
    agent_does_as_well_as_kube_proxy(Pattern::OpenConnections, 21_000, 5000, None);
}

/// Conntrack keeps an assured flow four times as long, and never evicts it from a full table.
#[test]
fn a_udp_flow_of_two_exchanges_is_not_assured() {
    for proxy in [Proxy::oracle(), Proxy::agent()] {
        let stage = Stage::new(Shape::Routed, &proxy);
        let (node, pod) = (stage.node(), stage.node().pod("client"));
        stage.lab.settle();
        for family in Family::BOTH {
            let (inner, outer) =
                (stage.service.cluster_ip(family), stage.service.node_port(node.ip(family)));
            for (client, to) in [(&*pod, inner), (node, inner), (stage.lab.outside(), outer)] {
                let from = two_quick_exchanges(client, to);
                let (ip, port) = (from.ip(), from.port());
                let entry = node.sh(&format!("conntrack -L -p udp -s {ip} --sport {port}"));
                let is_right = !entry.is_empty() && !entry.contains("ASSURED");
                assert!(is_right, "from {} to {to} with {proxy:?}: {entry:?}", client.name());
            }
        }
    }
}

/// Returns the flow's source. One that a busy machine has drawn out is a stream by right.
fn two_quick_exchanges(client: &Host, to: SocketAddr) -> SocketAddr {
    const STREAM_AFTER: Duration = Duration::from_secs(2);
    eventually("two exchanges in quick succession", || {
        let (began, mut flow) = (Instant::now(), client.connect(Protocol::Udp, to).unwrap());
        flow.ping().unwrap();
        flow.ping().unwrap();
        let source = flow.socket().local_addr().unwrap().as_socket().unwrap();
        (began.elapsed() < STREAM_AFTER / 2).then_some(source).ok_or("they took too long")
    })
}
