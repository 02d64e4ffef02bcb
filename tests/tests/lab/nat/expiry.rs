//! The kernel expires flows by itself.

use nix::sys::signal::Signal;
use tests::{
    Family,
    Protocol::{Tcp, Udp},
    Proxy, Shape, flows,
    held::Held,
    stress::{Stage, flood, sink},
    wait_until,
};

fn forgetful() -> Proxy {
    Proxy::own_table().flag("--conntrack-udp-timeout=3s").flag("--conntrack-udp-timeout-stream=3s")
}

#[test]
fn a_full_table_empties_with_no_agent() {
    const FLOWS: usize = 1000;
    let stage = Stage::new(Shape::Routed, &forgetful().flag(format!("--max-flows={FLOWS}")));
    let (lab, node, sink) = (&stage.lab, stage.node(), sink(&stage.lab));
    let web = lab.service("echo").with_node_port().endpoints([stage.backend.endpoint()]);
    lab.apply_all([&sink, &web]);
    lab.settle();
    let to = web.node_port(node.ip(Family::V4));
    let mut established = Held::connected(lab.outside(), Tcp, to);

    node.kill();
    // The second round shows that the collector goes on after it has emptied the table.
    for _ in 0..2 {
        let dropped = flows::drops(node, "flow_table_full");
        wait_until("a flood to fill the table", || {
            flood(lab.outside(), &sink, 3 * FLOWS);
            flows::drops(node, "flow_table_full") > dropped
        });
        wait_until("the flood to expire", || flows::of(node, Udp).len() < FLOWS / 10);
        for protocol in [Tcp, Udp] {
            lab.outside().ask(protocol, to);
        }
        established.check().unwrap();
    }
}

/// What takes none of the agent's time cannot delay a change. `cargo xtask loads` measures that.
#[test]
fn collecting_takes_none_of_the_agents_time() {
    const FLOWS: usize = 20_000;
    let stage = Stage::new(Shape::Routed, &forgetful());
    let (lab, node, sink) = (&stage.lab, stage.node(), sink(&stage.lab));
    lab.apply(&sink);
    lab.settle();

    node.with_daemon(|agent| agent.signal(Signal::SIGSTOP));
    wait_until("a flood to open flows", || {
        flood(lab.outside(), &sink, FLOWS);
        flows::of(node, Udp).len() > FLOWS / 10
    });
    wait_until("the flood to expire while the agent is stopped", || {
        // New flows keep the collector at its quicker pace.
        node.wait_for_answer(Udp, stage.service.cluster_ip(Family::V6));
        flows::of(node, Udp).iter().all(|flow| flow.client.is_ipv6())
    });
    node.with_daemon(|agent| agent.signal(Signal::SIGCONT));
    lab.settle();
}
