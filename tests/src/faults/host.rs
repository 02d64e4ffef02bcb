//! The node changes under the agent.

use super::{
    Scene,
    inspect::{Entries, Entry, PIN_DIR},
};
use crate::{Family, Pod, Protocol, addresses::EXTERNAL_IP_RANGE, wait_until};

/// Addresses that the client outside reaches through the node, and that no Service has.
const FIRST_ADDRESS: u32 = 4000;

pub fn churn_devices(scene: &Scene) {
    serve_newcomers(scene, || {
        (0..5).for_each(|_| churn(scene, 20));
        add_newcomers(scene)
    });
}

pub fn lose_netlink_events(scene: &Scene) {
    let lost = || {
        let sockets = scene.node().sh("cat /proc/net/netlink");
        let drops = |line: &str| line.split_whitespace().nth(8)?.parse::<u64>().ok();
        sockets.lines().filter_map(drops).sum::<u64>()
    };
    serve_newcomers(scene, || {
        scene.node().while_stopped(|| {
            let before = lost();
            wait_until("the agent's netlink socket to overflow", || {
                churn(scene, 200);
                lost() > before
            });
            add_newcomers(scene)
        })
    });
}

/// Adds devices with that many addresses in each family, and removes them at once.
fn churn(scene: &Scene, addresses: u32) {
    const DEVICES: u32 = 4;
    let device = |n| format!("link add churn{n} group 7 up type veth peer name nruhc{n}");
    let address = |n| {
        let ips = EXTERNAL_IP_RANGE.nth(FIRST_ADDRESS + n).both();
        ips.map(|ip| format!("address add {ip} dev churn{}", n % DEVICES))
    };
    let lines = (0..DEVICES).map(device).chain((1..=addresses).flat_map(address));
    scene.node().configure(&(lines.collect::<Vec<_>>().join("\n") + "\nlink delete group 7"));
}

/// A pod, and an address of the node that goes with the pod's device.
fn add_newcomers(scene: &Scene) -> Pod {
    let pod = scene.node().pod("newcomer");
    let ip = EXTERNAL_IP_RANGE.nth(FIRST_ADDRESS).v4;
    scene.node().configure(&format!("address add {ip} dev {}", pod.device()));
    pod
}

/// Checks that what `disturb` adds last is served, and that no link outlives its device.
fn serve_newcomers(scene: &Scene, disturb: impl FnOnce() -> Pod) {
    let before = scene.pinned_links();
    let pod = disturb();
    for family in Family::BOTH {
        pod.wait_for_answer(Protocol::Udp, scene.twin().cluster_ip(family));
    }
    let node_port = scene.twin().node_port(EXTERNAL_IP_RANGE.nth(FIRST_ADDRESS).v4);
    scene.lab.outside().wait_for_answer(Protocol::Tcp, node_port);
    drop(pod);
    wait_until("the links of deleted devices to go", || scene.pinned_links() == before);
}

/// Breaks only what the load can do without: the packet path stands in for `connect`.
pub fn tamper(scene: &Scene) {
    let (node, pod) = (scene.node(), &scene.bystander);
    let [current, other] = scene.recorded_maps();
    let only_in = |these: &Entries, those: &Entries, map| {
        these.difference(those).find(|entry| entry.map == map).expect("the twins differ").clone()
    };
    let deleted = only_in(current, other, "frontends").key.join(" ");
    let added = only_in(other, current, "frontends");
    let value = only_in(other, current, "backends").value;
    let changed = Entry { value, ..only_in(current, other, "backends") };
    let hooks_connect = || node.sh("bpftool cgroup show /sys/fs/cgroup").contains("kep_connect4");
    let device = pod.device();
    let hooks_ingress = || {
        let status: serde_json::Value =
            serde_json::from_str(&node.inspect("status -o json")).unwrap();
        let mut hooks = status["attachments"].as_array().unwrap().iter();
        hooks.any(|it| it["target"] == device && it["program"] == "kep_ingress")
    };
    let to = scene.twin().cluster_ip(Family::V4);

    scene.node().while_stopped(|| {
        // Kernels without TCX have a filter in place of the link.
        node.sh(&format!(
            "cd {PIN_DIR}/links
             bpftool link detach pinned kep_connect4
             link=device-$(cat /sys/class/net/{device}/ifindex)-ingress
             if [ -e $link ]; then bpftool link detach pinned $link; else tc filter delete dev {device} ingress; fi"
        ));
        assert!(!hooks_connect() && !hooks_ingress());
        node.sh(&format!(
            "cd {PIN_DIR}/maps
             bpftool map delete pinned frontends key {deleted}
             bpftool map update pinned {added}
             bpftool map update pinned {changed}"
        ));
    });
    scene.wait_for_full_sync();
    assert_eq!(scene.compare_maps(current), Ok(()), "after one sync period");
    assert!(hooks_connect() && hooks_ingress(), "a program is still detached");
    pod.ask(Protocol::Udp, to);
}
