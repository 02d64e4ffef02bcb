//! The short form of `cargo xtask loads`. Narrow ranges of source ports stand in for long runs.

use std::thread;

use tests::{
    Proxy, Shape,
    stress::{Pattern, Stress},
};

/// Only waits for a resent segment count as slow, because the machine may be busy. There a narrow
/// range may also hand out a port before its backend has seen the reset, which kube-proxy's wide one
/// does not. So a stall must show twice. A failure counts at once.
fn agent_does_as_well_as_kube_proxy(pattern: Pattern, count: u32, rate: u32, ports: Option<u16>) {
    let stress = Stress { pattern, count, rate, ports };
    assert!(
        stalls_no_more(stress) || stalls_no_more(stress),
        "the agent stalled more often than kube-proxy"
    );
}

fn stalls_no_more(stress: Stress) -> bool {
    let (own_table, [kube_proxy, conntrack]) = thread::scope(|scope| {
        let kube_proxy = scope.spawn(|| stress.on_kube_proxy(Shape::Routed));
        let conntrack = scope.spawn(|| stress.on_agent(Shape::Routed, Proxy::agent()));
        let own_table = stress.on_agent(Shape::Routed, Proxy::own_table());
        (own_table, [kube_proxy, conntrack].map(|thread| thread.join().unwrap()))
    });
    let pattern = stress.pattern;
    println!(
        "{pattern}\nown table:  {own_table:?}\nconntrack:  {conntrack:?}\nkube-proxy: {kube_proxy:?}"
    );
    assert_eq!(own_table.failed() + conntrack.failed(), 0, "the agent failed");
    own_table.stalled.max(conntrack.stalled) <= kube_proxy.stalled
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
