//! `check`.

use tests::{Lab, agent_binary};

use super::{assert_fields, assert_row, failure, items};

#[test]
fn check_finds_each_lack_and_changes_nothing() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let state = "find /sys/fs/bpf; cat /proc/mounts; grep -r . /proc/sys/net/ipv4/conf/lo
        tc qdisc; bpftool net; bpftool cgroup show /sys/fs/cgroup";
    let before = node.sh(state);
    let report = items(node, "check");
    assert!(report.len() > 5 && report.iter().all(|it| it["result"] == "Pass"), "{report:#?}");
    assert_fields(&report[0], "check result code message");
    assert_eq!(node.sh(state), before);

    node.sysctls(&[("ipv4/ip_forward", "0")]);
    node.sh("iptables -P FORWARD DROP; iptables -t nat -N KUBE-SERVICES");
    let text = failure(node.cli().args(["check", "--pin-dir=/run/pins", "--cgroup-root=/run"]));
    for row in [
        "kernel Pass",
        "bpffs Fail /run/pins is not on a BPF file system; mount one",
        "cgroup2 Fail --cgroup-root /run is not a cgroup2 directory; name one",
        "forwarding Warn",
        "sysctl -w net.ipv4.ip_forward=1",
        "firewall Warn the chain FORWARD",
        "firewall Warn kube-proxy's rules are on this node",
    ] {
        assert_row(&text, row);
    }

    let mut unprivileged = node.command("setpriv");
    unprivileged.arg("--bounding-set=-sys_admin").arg(agent_binary()).arg("check");
    let text = failure(&mut unprivileged);
    assert_row(&text, "privileges Fail missing CAP_SYS_ADMIN; run as root");
    assert_row(&text, "kernel Skip");
}
