//! Whatever needs every packet gets every packet.

use std::{
    io::Write,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use serde_json::json;
use tests::{
    Connection, ECHO_PORT, Family, Lab,
    Protocol::{Tcp, Udp},
    offload,
    queue::Queue,
    wait_until,
};

use super::{Scene, number_after, talk};

const ROUNDS: u32 = 200;

/// After `change`, a connection that was offloaded and a new one both keep to the stack.
fn assert_left_to_stack<T>(reason: &str, change: impl FnOnce(&Scene) -> T) {
    let scene = Scene::new(Lab::builder());
    let (node, to) = (scene.node(), scene.web.cluster_ip(Family::V4));
    let mut earlier = scene.offloaded(&scene.client, Tcp, to);
    let _kept = change(&scene);
    let changed = Instant::now();
    while changed.elapsed() < Duration::from_secs(1) {
        talk(&mut earlier, 1);
    }
    scene.wait_for_leases_to_end();
    let (forwarded, before) = (scene.count_forwarded(), offload::packets(node));
    talk(&mut scene.client.connect(Tcp, to).unwrap(), ROUNDS);
    assert!(forwarded() >= 2 * u64::from(ROUNDS));
    assert_eq!(offload::packets(node), before);
    assert!(offload::refusals(node, reason) > 0, "{}", node.inspect("status"));
    // The flow's other direction may go on without the stack.
    let before = forwarded();
    talk(&mut earlier, ROUNDS);
    assert!(forwarded() - before >= ROUNDS.into() || reason == "conntrack");
}

fn by_rule(reason: &str, rule: &str) {
    let rule = format!("iptables -w {rule}")
        .replace("REQUESTS", &format!("-p tcp -m multiport --dports 80,{ECHO_PORT}"));
    assert_left_to_stack(reason, |scene| scene.node().sh(&rule));
}

#[test]
fn a_marked_packet() {
    by_rule("marked", "-t mangle -A PREROUTING REQUESTS -j MARK --set-mark 1");
}

#[test]
fn a_packet_that_is_changed_otherwise() {
    let rule =
        format!("type filter hook forward priority 0; tcp dport {ECHO_PORT} ip dscp set cs1;");
    assert_left_to_stack("mangled", |scene| {
        scene.node().sh(&format!("nft 'table ip paint {{ chain each {{ {rule} }}; }}'"))
    });
}

#[test]
fn a_connection_with_a_helper() {
    by_rule("conntrack", "-t raw -A PREROUTING REQUESTS -j CT --helper ftp");
}

#[test]
fn a_packet_that_a_process_inspects() {
    assert_left_to_stack("queued", |scene| {
        let queue = Queue::accept_all(scene.node());
        scene
            .node()
            .sh(&format!("iptables -w -t mangle -A FORWARD -p tcp --dport {ECHO_PORT} -j NFQUEUE"));
        queue
    });
}

/// Of our priority, which before Linux 6.6 puts it into one classifier with ours, or of a later one.
#[test]
fn another_tc_program_on_every_kernel() {
    const GOES_ON: &str = "bpf bytecode '1,6 0 0 4294967295' direct-action";
    for priority in [1, 50] {
        assert_left_to_stack("tc_filter", |scene| {
            let device = scene.client.device();
            scene.node().sh(&format!(
                "tc qdisc replace dev {device} clsact
                 tc filter add dev {device} ingress prio {priority} handle 7 {GOES_ON}"
            ))
        });
    }
}

#[test]
fn the_exit_device_keeps_its_queue_and_its_filters() {
    for (add, show) in [
        ("qdisc add dev EXIT root pfifo", "qdisc show dev EXIT root"),
        (
            "filter add dev EXIT egress prio 50 u32 match u32 0 0 action mirred egress mirror dev lo",
            "filter show dev EXIT egress",
        ),
    ] {
        let scene = Scene::new(Lab::builder());
        let tc = |words: &str| {
            scene.node().sh(&format!("tc {}", words.replace("EXIT", scene.server.device())))
        };
        tc("qdisc replace dev EXIT clsact");
        tc(add);
        let sent = || number_after("bytes", &tc(&format!("-s {show}")));
        for protocol in [Tcp, Udp] {
            let mut connection =
                scene.offloaded(&scene.client, protocol, scene.web.cluster_ip(Family::V4));
            let before = sent();
            talk(&mut connection, ROUNDS);
            assert!(sent() - before >= ROUNDS.into(), "{add}");
        }
    }
}

#[test]
fn the_bandwidth_plugin_still_limits() {
    const BITS_A_SECOND: u32 = 8_000_000;
    const BURST_BYTES: u32 = 100_000;
    const BYTES: u32 = 1_500_000;
    for direction in ["ingress", "egress"] {
        let scene = Scene::new(Lab::builder());
        let netns = format!("/proc/{}/ns/net", scene.server.pid());
        let config = json!({
            "cniVersion": "0.4.0",
            "name": "lab",
            "type": "bandwidth",
            format!("{direction}Rate"): BITS_A_SECOND,
            format!("{direction}Burst"): 8 * BURST_BYTES,
            "prevResult": { "cniVersion": "0.4.0", "interfaces": [
                { "name": scene.server.device() },
                { "name": "eth0", "sandbox": netns },
            ] },
        });
        let output = scene.node().in_netns(|| {
            let mut plugin = Command::new("/usr/lib/cni/bandwidth");
            plugin.envs([
                ("CNI_COMMAND", "ADD"),
                ("CNI_IFNAME", "eth0"),
                ("CNI_PATH", "/usr/lib/cni"),
            ]);
            plugin.envs([("CNI_CONTAINERID", "server"), ("CNI_NETNS", &*netns)]);
            let mut child = plugin.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            child.stdin.take().unwrap().write_all(config.to_string().as_bytes()).unwrap();
            child.wait_with_output().unwrap()
        });
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));

        let mut connection: Connection =
            scene.client.connect(Tcp, scene.web.cluster_ip(Family::V4)).unwrap();
        wait_until("the flow to be sampled", || {
            talk(&mut connection, 20);
            offload::packets(scene.node()) + offload::refusals(scene.node(), "tc_filter") > 0
        });
        let began = Instant::now();
        (0..BYTES / 10_000).for_each(|_| drop(connection.exchange(&[7; 10_000]).unwrap()));
        let least = f64::from(BYTES - BURST_BYTES) * 8.0 / f64::from(BITS_A_SECOND);
        assert!(began.elapsed().as_secs_f64() >= least, "{direction}: {:?}", began.elapsed());
    }
}
