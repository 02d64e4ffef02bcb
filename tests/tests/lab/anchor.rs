//! An agent whose BPF file system ends with it, as in kubeadm's DaemonSet.

use std::path::Path;

use tests::{
    Family, Lab, Node, Protocol, Proxy, agent_binary,
    faults::refusal,
    held::{Held, assert_unchanged},
    load::Load,
};

/// As in a container of its own.
pub fn contained(node: &Node, agent: Proxy) -> Proxy {
    contained_build(node, &agent_binary(), agent)
}

pub fn contained_build(node: &Node, build: &Path, agent: Proxy) -> Proxy {
    let inside = r#"umount -n /sys/fs/bpf; exec "$0" "$@""#;
    let script = format!("#!/bin/sh\nexec unshare --mount sh -ec '{inside}' {build:?} \"$@\"\n");
    node.write("/run/bin/contained", script);
    node.sh("chmod +x /run/bin/contained");
    agent.binary("/run/bin/contained")
}

fn programs(node: &Node) -> Vec<u64> {
    let status = crate::commands::json(node, "status");
    let hooks = status["attachments"].as_array().unwrap().iter();
    hooks.map(|hook| hook["programId"].as_u64().unwrap_or_else(|| panic!("{hook}"))).collect()
}

#[test]
fn a_successor_finds_every_flow_on_every_kernel() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);
    let state = || {
        node.sh("ls -A /sys/fs/bpf; bpftool cgroup show /sys/fs/cgroup; tc qdisc; cat /proc/sys/net/ipv4/conf/lo/accept_local")
    };
    let before = state();
    // In an emulated guest, a start can outlast an idle UDP flow.
    let agent = contained(node, Proxy::own_table().flag("--conntrack-udp-timeout=1h"));
    node.start(&agent);

    let to = web.node_port(node.ip(Family::V4));
    let held = [
        Held::each_transport(&client, web.cluster_ip(Family::V6)),
        Held::each_transport(lab.outside(), to),
    ];
    let mut held = Vec::from_iter(held.into_iter().flatten());
    assert_unchanged(&mut held, "at first");
    let first = programs(node);
    node.kill();
    assert_unchanged(&mut held, "with no agent");
    node.start(&agent);
    assert_unchanged(&mut held, "with the next agent");
    let second = programs(node);
    assert!(first.len() == second.len() && !first.iter().any(|id| second.contains(id)));

    assert!(node.stop().success());
    node.inspect("--cleanup");
    assert_eq!(state(), before);
    assert!(lab.outside().connect(Protocol::Tcp, to).is_err());
}

#[test]
fn restarts_lose_nothing_and_a_second_agent_is_refused() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);
    let agent = contained(node, Proxy::own_table());
    node.start(&agent);
    let load = Load::default().service(&web, node, &[&client, node, lab.outside()], &["server"]);
    let report = load.during(|load| {
        node.run_until_killed_at(&agent, "attach-egress-done", || {});
        load.wait_for_traffic();
        node.start(&agent);
        for other in [agent.clone(), Proxy::own_table(), Proxy::agent().flag("--cleanup")] {
            let error = refusal(node, &other.flag("--healthz-port=0").flag("--metrics-port=0"));
            assert!(error.contains("from a container of its own; stop it first"), "{error}");
        }
        // From the swapped image to our own DaemonSet, which has the node's file system, and back.
        for next in [Proxy::own_table(), agent.clone()] {
            node.start(&next);
            load.wait_for_traffic();
        }
    });
    report.assert_nothing_lost();
    assert_eq!(node.sh("bpftool cgroup show /sys/fs/cgroup").matches("kep_").count(), 9);
    let late = node.pod("late");
    late.wait_for_answer(Protocol::Udp, web.cluster_ip(Family::V4));
}
