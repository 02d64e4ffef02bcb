//! Which engine takes new flows, and that each keeps its own.

use tests::{
    Daemon, Lab, Node, Proxy,
    faults::{inspect::metric, refusal},
    held::assert_unchanged,
    offload, wait_until,
};

use super::{TABLE, engine, flows, has_table, hold, json};
use crate::neighbours::{Shop, assert_served};

#[test]
fn a_node_without_netfilter_gets_no_rule_until_someone_adds_one() {
    for rule in [
        "nft 'table ip6 late { chain in { type filter hook input priority 0; }; }'",
        "nft 'table netdev late { chain in { type filter hook ingress device eth0 priority 0; }; }'",
        "iptables-legacy -A INPUT",
    ] {
        let lab = Lab::builder()
            .bare()
            .proxy(
                Proxy::agent().flag("--iptables-sync-period=1h").flag("--conntrack-udp-timeout=1h"),
            )
            .start();
        let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
        let mut held = hold(&lab, &shop);
        node.inspect("check");
        assert_eq!(
            node.sh("nft list ruleset; find /proc/net/ -name 'ip*_tables_names' -exec cat {} +"),
            ""
        );
        assert_eq!(engine(node), "bpf");

        node.sh(rule);
        wait_until("conntrack to be the engine", || engine(node) == "conntrack");
        let count = held.len();
        held.extend(hold(&lab, &shop));
        assert_unchanged(&mut held, "after rules have appeared");
        assert_eq!(flows(node), [("bpf".into(), count), ("conntrack".into(), count)].into());
    }
}

/// As when the first rule loads netfilter's modules.
#[test]
fn programs_are_loaded_anew_for_a_kernel_that_has_gained_conntrack() {
    let lab = Lab::builder().bare().no_proxy().start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    node.sh("mount -t tmpfs no-btf /sys/kernel/btf");
    node.start(&Proxy::agent());
    let mut held = hold(&lab, &shop);
    node.sh("umount /sys/kernel/btf; iptables-nft -A FORWARD -m conntrack --ctstate INVALID");
    wait_until("conntrack to be the engine", || engine(node) == "conntrack");
    let mut more = hold(&lab, &shop);
    assert_eq!(flows(node)["conntrack"], more.len());
    offload::use_until_offloaded(node, &mut more[..2]);
    assert_unchanged(&mut held, "with the new programs");
}

#[test]
fn flows_keep_their_engine_through_changes_of_the_flag_on_every_kernel() {
    let lab = Lab::builder().bare().no_proxy().start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    let start = |mode| {
        node.start(
            &Proxy::agent()
                .flag(format!("--nat={mode}"))
                .flag("--iptables-sync-period=1s")
                .flag("--conntrack-udp-timeout=1h"),
        )
    };
    start("conntrack");
    let mut held = hold(&lab, &shop);
    let count = held.len();
    start("bpf");
    let mut ours = hold(&lab, &shop);
    assert_unchanged(&mut held, "under --nat=bpf");
    assert_eq!(flows(node), [("bpf".into(), count), ("conntrack".into(), count)].into());
    let opened = |engine| {
        metric(node, &format!("kube_ebpf_proxy_engine_flows_opened_total{{engine=\"{engine}\"}}"))
    };
    assert_eq!(opened("conntrack"), count as u64);
    assert_eq!(metric(node, "kube_ebpf_proxy_nat_engine{engine=\"bpf\"}"), 1);

    assert!(has_table(node));
    drop(held);
    node.sh("conntrack -F");
    wait_until("the table to go with conntrack's last flow", || !has_table(node));
    assert_unchanged(&mut ours, "without the table");
}

#[test]
fn a_kernel_that_refuses_our_table_opens_no_port_in_silence() {
    let lab = Lab::builder().no_proxy().start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    let owners = lab.two_nodes().map(occupy_table);
    let error = refusal(node, &Proxy::agent());
    for part in ["the kernel refuses our nftables table", "the chain FORWARD", "--nat=bpf"] {
        assert!(error.contains(part), "{error}");
    }
    assert_eq!(
        node.sh("bpftool cgroup show /sys/fs/cgroup; ls /sys/fs/bpf/kube-ebpf-proxy/links"),
        ""
    );
    let check = node.cli().arg("check").output().unwrap();
    assert!(String::from_utf8_lossy(&check.stderr).contains("see nat"), "{check:?}");

    // With chains that only masquerade there is nothing to choose.
    let other = &lab.nodes()[1];
    other.sh("iptables -F; ip6tables -F");
    assert!(
        refusal(other, &Proxy::agent().flag("--nat=conntrack")).contains("--nat=conntrack asks")
    );
    other.start(&Proxy::agent());
    assert_eq!(json(other, "status")["engine"], "bpf");

    drop(owners);
    wait_until("the table to go with its owner", || !has_table(node));
    node.start(&Proxy::agent());
    assert_served(lab.outside(), &shop.node_ports(&lab));
}

/// Nobody else can change a table with the flag `owner`, for as long as its owner runs.
fn occupy_table(node: &Node) -> Daemon {
    let script = format!(
        "mkfifo /run/nft; exec 3<>/run/nft; echo 'add {TABLE} {{ flags owner; }}' >&3; exec nft -i <&3"
    );
    let owner = Daemon::spawn("nft", node.command("sh").args(["-c", &script]));
    wait_until("the table to be taken", || has_table(node));
    owner
}
