//! How the programs get onto devices, and what happens when they cannot.

use tests::{
    Family, Lab, Node,
    Protocol::{Tcp, Udp},
    Proxy, eventually,
    faults::inspect::{PIN_DIR, pinned},
    wait_until,
};

pub fn has_tcx(node: &Node) -> bool {
    node.sh(&format!("ls {PIN_DIR}/links")).contains("device-")
}

fn link(node: &Node, device: &str, hook: &str) -> String {
    let index = node.sh(&format!("cat /sys/class/net/{device}/ifindex"));
    format!("{PIN_DIR}/links/device-{}-{hook}", index.trim())
}

/// Waits until `/readyz` names a device as a problem, and returns its status then.
fn readiness_once_refused(node: &Node, device: &str) -> u16 {
    eventually(&format!("{device} to be a problem"), || {
        let answer = node.health("/readyz")?;
        let is_named = answer.body.contains(&format!(r#"\"{device}\""#));
        anyhow::ensure!(is_named && !answer.body.contains("the first sync"), "{}", answer.body);
        Ok(answer.status)
    })
}

#[test]
fn the_agent_is_not_ready_while_its_uplink_refuses_the_programs() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let pod = node.pod("pod");
    lab.settle();
    let has_tcx = has_tcx(node);
    for (device, status) in [(pod.device(), 200), ("eth0", 503)] {
        let pin = link(node, device, "egress");
        let [obstruct, clear] = match has_tcx {
            true => [format!("rm {pin}; mkdir {pin}"), format!("rmdir {pin}")],
            false => [
                format!("tc qdisc delete dev {device} clsact; tc qdisc add dev {device} ingress"),
                format!("tc qdisc delete dev {device} ingress"),
            ],
        };
        node.stop();
        node.sh(&obstruct);
        node.spawn(&Proxy::agent());
        assert_eq!(readiness_once_refused(node, device), status, "{device}");
        node.sh(&clear);
        wait_until("the problem to go", || {
            node.health("/readyz").is_ok_and(|answer| answer.body == r#"{"ready":true}"#)
        });
    }
}

#[test]
fn a_link_that_fails_brings_no_clsact_filter_beside_tcx() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    assert!(has_tcx(node), "this kernel has no TCX");
    node.stop();
    // A cgroup's link passes for that of a device whose index is the cgroup's id, and rejects a TC
    // program with EINVAL.
    let cgroup = &pinned::<serde_json::Value>(node, "link show", "links/kep_connect4")[0];
    node.configure(&format!("link add odd index {} type veth peer name ddo", cgroup["cgroup_id"]));
    node.sh(&format!("mv {PIN_DIR}/links/kep_connect4 {}", link(node, "odd", "egress")));
    node.spawn(&Proxy::agent());
    wait_until("the first sync", || node.log().contains("ready: "));
    assert!(!node.sh("tc qdisc show").contains("clsact"), "{}", node.sh("tc qdisc show"));
    assert!(node.log().contains(r#""odd" (Invalid argument"#), "{}", node.log());
}

#[test]
fn filters_that_an_earlier_release_left_beside_tcx_are_removed() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    assert!(has_tcx(node), "this kernel has no TCX");
    node.stop();
    node.sh(&format!(
        "tc qdisc add dev eth0 clsact
         for hook in ingress egress; do
             add=\"tc filter add dev eth0 $hook\"
             program=\"bpf direct-action object-pinned {PIN_DIR}/programs/kep_$hook\"
             $add pref 1 handle 0x6b6570 $program
             $add pref 2 handle 0x7 $program
         done"
    ));
    node.start(&Proxy::agent());
    for hook in ["ingress", "egress"] {
        let filters = node.sh(&format!("tc filter show dev eth0 {hook}"));
        assert!(!filters.contains("0x6b6570") && filters.contains("handle 0x7"), "{filters}");
    }
}

#[test]
fn a_new_pod_costs_a_look_at_its_own_device_only() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let pair = |n| format!("link add left{n} up type veth peer name right{n}");
    node.configure(&(0..20).map(pair).collect::<Vec<_>>().join("\n"));
    let web = lab.service("web").endpoints([node.endpoint()]);
    lab.apply(&web);
    node.start(&Proxy::agent().flag("-v=2").flag("--iptables-sync-period=1h"));
    let at_start = node.log().len();

    let pod = node.pod("new");
    pod.wait_for_answer(Udp, web.cluster_ip(Family::V4));
    lab.settle();
    let log = node.log();
    let looks = log[at_start..].lines().filter_map(|it| it.split_once("compared the hooks of "));
    assert_eq!(looks.map(|(_, count)| count).collect::<Vec<_>>(), ["1 devices"]);
}

#[test]
fn a_device_that_leaves_and_comes_back_is_served_again() {
    let proxy = Proxy::agent().flag("--socket-lb=off").flag("--iptables-sync-period=1h");
    let lab = Lab::builder().nodes(1).proxy(proxy).start();
    let node = &lab.nodes()[0];
    let (pod, other) = (node.pod("pod"), node.pod("other"));
    let web = lab.service("web").endpoints([other.endpoint()]);
    lab.apply(&web);
    lab.settle();
    let (device, gateway) = (pod.device(), node.pod_range().nth(1).v4);
    let pin = link(node, device, "ingress");

    // The agent hears of both moves at once, and finds the device as it was.
    node.with_daemon(|agent| agent.signal(nix::sys::signal::Signal::SIGSTOP));
    node.sh(&format!(
        "ip netns add away
         ip link set {device} netns away
         ip -n away link set {device} netns $$
         ip link set {device} up
         ip address add {gateway} dev {device}
         ip route add {} dev {device}",
        pod.ip(Family::V4)
    ));
    node.with_daemon(|agent| agent.signal(nix::sys::signal::Signal::SIGCONT));
    assert_eq!(link(node, device, "ingress"), pin, "the device keeps its index");
    assert_eq!(pod.wait_for_answer(Tcp, web.cluster_ip(Family::V4)).backend, "other");
}
