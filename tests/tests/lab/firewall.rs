//! What the agent says of the node's firewall, and whether its advice works.

use std::net::{SocketAddr, TcpListener, TcpStream};

use serde_json::{Value, json};
use tests::{
    ECHO_PORT, Family, Iptables, KubeProxyMode, Lab, Node, PATIENCE, Proxy, SILENCE, Service,
    Shape, concurrently, eventually,
};

use crate::neighbours::{Shop, assert_closed, assert_served};

const DROPS: &str = "drops the forwarded Service traffic";
pub const LEFTOVERS: &str = "kube-proxy's rules are on this node";

/// The agent's warnings that contain `part`, once there are `count` of them.
#[track_caller]
pub fn warnings(node: &Node, part: &str, count: usize) -> Vec<String> {
    eventually(&format!("{count} warnings with `{part}`"), || {
        let log = node.log();
        let lines = log.lines().filter(|line| line.contains("WARN") && line.contains(part));
        let lines = Vec::from_iter(lines.map(String::from));
        if lines.len() == count { Ok(lines) } else { Err(log) }
    })
}

/// Runs the command in each of those warnings.
#[track_caller]
pub fn apply_remedies(node: &Node, part: &str, count: usize) {
    for warning in warnings(node, part, count) {
        node.sh(warning.split('`').nth(1).unwrap_or_else(|| panic!("no command in: {warning}")));
    }
}

pub fn warnings_of_check(node: &Node, flags: &str) -> Vec<String> {
    let report: Value =
        serde_json::from_str(&node.inspect(&format!("check -o json {flags}"))).unwrap();
    let warnings = report["items"].as_array().unwrap().iter().filter(|it| it["result"] == "Warn");
    warnings.map(|item| item["message"].as_str().unwrap().into()).collect()
}

pub fn assert_health_checks(lab: &Lab, service: &Service) {
    for ip in lab.nodes()[0].ips().both() {
        let to = SocketAddr::new(ip, service.health_check_port());
        assert_eq!(eventually("a health check", || lab.outside().http_get(to, "/")).status, 200);
    }
}

#[test]
fn leftovers_and_a_lack_of_forwarding_are_named() {
    let lab = Lab::builder().nodes(1).bare().no_proxy().start();
    let node = &lab.nodes()[0];
    node.sysctls(&[("ipv4/ip_forward", "0"), ("ipv6/conf/all/forwarding", "0")]);
    node.sh("for tool in iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft; do
            $tool -N KUBE-FIREWALL
            $tool -t mangle -N KUBE-KUBELET-CANARY
            $tool -t mangle -N KUBE-IPTABLES-HINT
        done
        ip6tables-legacy -N KUBE-FORWARD
        iptables-nft -t nat -N KUBE-SERVICES
        nft 'table ip6 kube-proxy { chain services { }; }'
        ip link add kube-ipvs0 type bridge");
    let legacy_tables = || node.sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names");
    let before = legacy_tables();
    node.start(&Proxy::agent());
    let places = ": ip6tables-legacy table filter, iptables-nft table nat, \
                  nft table ip6 kube-proxy, the device kube-ipvs0;";
    assert!(warnings(node, LEFTOVERS, 1)[0].contains(places));
    assert_eq!(legacy_tables(), before, "looking must not load a table");

    apply_remedies(node, "forwarding is off", 2);
    assert_eq!(warnings_of_check(node, "").len(), 1);
}

/// Each chain has rules that look like the remedy and are not, and one that must keep its say.
#[test]
fn each_remedy_opens_a_closed_chain_to_services_alone() {
    let lab = Lab::builder().no_proxy().start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    let health_port = shop.services[0].health_check_port();
    node.sh(&format!(
        "for tool in iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft; do
            $tool -N WALL
            $tool -A WALL -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
            $tool -A WALL -i lo -j ACCEPT
            $tool -A WALL -p icmpv6 -j ACCEPT
            $tool -A WALL -p tcp -m multiport --dports 22,31000:32000 -j ACCEPT
            $tool -A WALL -p udp --dport {health_port} -j ACCEPT
            $tool -A WALL -i eth7 -m conntrack --ctstate DNAT -j ACCEPT
            $tool -A FORWARD -i {barred} -j DROP
            $tool -A FORWARD -j WALL
            $tool -A INPUT -j WALL
        done
        for tool in iptables-legacy ip6tables-nft; do
            $tool -P FORWARD DROP
            $tool -A INPUT -m comment --comment 'the last rule' -j REJECT
        done
        for tool in ip6tables-legacy iptables-nft; do
            $tool -A FORWARD -j REJECT
            $tool -P INPUT DROP
        done
        nft 'table inet wall {{
            chain common {{
                ct state {{ established, related }} accept
                iif lo accept
                meta l4proto ipv6-icmp accept
                tcp dport {{ 22, 31000-32000 }} accept
            }}
            chain local {{ fib daddr type local return; drop; }}
            chain zone {{ jump common; jump local; counter reject; }}
            chain in {{ type filter hook input priority 5; goto zone; }}
            chain through {{ type filter hook forward priority 5; policy drop; jump common; }}
            chain harmless {{ type filter hook forward priority 6; iifname eth7 drop; }}
        }}'",
        barred = shop.client.device(),
    ));
    assert_eq!(warnings_of_check(node, "").len(), 10);
    lab.start_proxies(&Proxy::agent());
    let node_ports = &shop.node_ports(&lab)[..4];
    assert_closed(lab.outside(), node_ports, true);

    apply_remedies(node, DROPS, 5);
    apply_remedies(node, &format!("health checks on port {health_port}"), 5);
    assert_served(lab.outside(), node_ports);
    assert_health_checks(&lab, &shop.services[0]);
    let direct = [&*shop.local, node]
        .map(|host| Family::BOTH.map(|it| (host.ips().at(it, ECHO_PORT), String::new())));
    assert_closed(lab.outside(), direct.as_flattened(), true);
    assert_closed(&shop.client, &node_ports[2..], false);

    // Only `check` still warns, since it cannot know the cluster's health-check ports.
    assert!(warnings_of_check(node, "").iter().all(|it| it.contains("healthCheckNodePort")));
    node.sh("iptables -N KUBE-SERVICES");
    node.start(&Proxy::agent());
    warnings(node, LEFTOVERS, 1);
    warnings(node, "drops", 0);
}

#[test]
fn a_chain_that_closes_later_is_named_too() {
    let lab =
        Lab::builder().nodes(1).proxy(Proxy::agent().flag("--iptables-sync-period=1s")).start();
    let node = &lab.nodes()[0];
    node.sh("ip xfrm policy add dir out dst 198.18.8.0/24 action block");
    for (count, tool) in (1..).zip(["iptables-nft", "ip6tables-legacy"]) {
        node.sh(&format!("{tool} -P FORWARD DROP"));
        warnings(node, DROPS, count);
    }
    node.sh("nft 'table inet wall { chain through { type filter hook forward priority 0; policy drop; }; }'");
    apply_remedies(node, DROPS, 3);
    assert_eq!(warnings_of_check(node, ""), [""; 0]);

    node.start(&Proxy::own_table());
    apply_remedies(node, "drops the node's own Service traffic that IPsec protects", 3);
    assert!(warnings_of_check(node, "--nat=bpf").iter().all(|it| !it.contains("node's own")));
}

#[test]
fn traffic_that_the_rules_miss_is_named() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let assert_named = |flags, part| {
        let warnings = warnings_of_check(node, flags);
        assert!(warnings.iter().any(|it| it.contains(part)), "{warnings:#?}");
    };
    assert_named("--nat=bpf", "no rule on a NodePort or an external address applies");
    assert_named("--fast-path", "takes Service traffic past the chain FORWARD");

    let direct = lab.service("direct").exposed().direct_return();
    lab.apply(&direct.endpoints([node.pod("server").endpoint()]));
    warnings(node, "Services such as default/direct have direct return", 1);

    let nft = |rule| {
        format!(
            "nft 'table inet raw {{ ct helper tftp {{ type \"tftp\" protocol udp; }}; chain pre {{ type filter hook prerouting priority raw; {rule}; }}; }}'"
        )
    };
    let iptables =
        |tool, rule| format!("{tool} -t raw -A PREROUTING -p udp --dport 69 -j CT {rule}");
    for (rule, flags, part) in [
        (iptables("iptables-legacy", "--helper tftp"), "--nat=bpf", "sets a conntrack helper"),
        (nft("udp dport 69 ct helper set tftp"), "--fast-path", "sets a conntrack helper"),
        (iptables("iptables-legacy", "--notrack"), "", "exempts packets from conntrack"),
        (nft("udp dport 53 notrack"), "", "exempts packets from conntrack"),
        (nft("meta priority set \"1:2\""), "", "sets the priority of packets before the DNAT"),
    ] {
        node.sh(&rule);
        assert_named(flags, part);
        node.sh("iptables-legacy -t raw -F; ip6tables-nft -t raw -F; nft 'table inet raw; delete table inet raw'");
        assert_eq!(warnings_of_check(node, ""), [""; 0]);
    }

    node.sh(&nft("udp dport 69 ct helper set tftp; ct zone set 3"));
    node.sh("iptables -t mangle -A FORWARD -j CLASSIFY --set-class 1:2");
    assert_eq!(warnings_of_check(node, ""), [""; 0]);
}

/// Whether `check` names a rule that keeps flows on a switch from the agent's own table.
fn could_tell(node: &Node) -> bool {
    node.inspect("check").contains("switched_flows stays off because of")
}

#[test]
fn only_a_rule_that_could_tell_keeps_flows_from_the_own_table() {
    let nft = |family, hook, rule| {
        let hook = format!("type filter hook {hook}");
        format!(
            "nft 'table {family} wall {{ chain inner {{ {rule}; }}; chain base {{ {hook}; meta l4proto vmap {{ tcp : jump inner }}; }}; }}'"
        )
    };
    let (early, forward) = ("prerouting priority raw", "forward priority 0");
    let of_nft = [
        (nft("ip", early, "ip saddr 192.0.2.1 tcp flags syn counter drop"), false),
        (nft("inet", early, "ip6 daddr 2001:db8::1 drop"), true),
        (nft("inet", forward, "ct state new tcp dport 23 reject"), false),
        (nft("inet", forward, "ct status dnat accept"), true),
        (nft("bridge", forward, "tcp dport 30080 drop"), true),
        (nft("netdev", "ingress device eth0 priority 0", "tcp dport 30080 drop"), true),
    ];
    concurrently(2, [Iptables::Legacy, Iptables::Nft], |back_end| {
        let lab =
            Lab::builder().nodes(1).shape(Shape::Bridge).iptables(back_end).no_proxy().start();
        let node = &lab.nodes()[0];
        assert!(!could_tell(node), "{back_end:?}");
        for (table, rule, expected) in [
            ("raw", "PREROUTING -i eth0 -s 192.0.2.1 -p tcp --syn -j DROP", false),
            ("raw", "PREROUTING -d 192.0.2.1 -j DROP", true),
            ("mangle", "PREROUTING -p udp --dport 30053 -j DROP", true),
            ("nat", "PREROUTING -s 192.0.2.1 -j RETURN", false),
            ("filter", "CNI-FORWARD -m conntrack --ctstate DNAT -j ACCEPT", true),
            ("filter", "CNI-FORWARD -m conntrack --ctorigdstport 30080 -j DROP", true),
            ("filter", "CNI-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT", true),
            ("filter", "OUTPUT -p tcp --dport 25 -j DROP", false),
        ] {
            node.sh(&format!("iptables -t {table} -A {rule}"));
            assert_eq!(could_tell(node), expected, "{back_end:?}: {rule}");
            node.sh(&format!("iptables -t {table} -D {rule}"));
        }
        for (command, expected) in of_nft.iter().filter(|_| back_end == Iptables::Legacy) {
            node.sh(&format!("nft flush ruleset; {command}"));
            assert_eq!(could_tell(node), *expected, "{command}");
        }
    });
}

/// Gives a pod a hostPort, by a configuration that has portmap use kube-proxy's chain.
fn map_host_port(node: &Node) -> bool {
    let pod = node.pod("server");
    let portmap = json!({
        "cniVersion": "0.4.0", "name": "lab", "type": "portmap",
        "externalSetMarkChain": "KUBE-MARK-MASQ",
        "runtimeConfig": {
            "portMappings": [{ "hostPort": 8080, "containerPort": ECHO_PORT, "protocol": "tcp" }],
        },
        "prevResult": { "ips": [{ "version": "4", "address": format!("{}/32", pod.ip(Family::V4)) }] },
    });
    node.write("/run/portmap.json", portmap.to_string());
    node.write("/run/etc/cni/net.d/10-lab.conflist", json!({ "plugins": [portmap] }).to_string());
    node.sh("mount -n -t overlay -o lowerdir=/run/etc:/etc etc /etc");
    let script = "CNI_COMMAND=ADD CNI_CONTAINERID=server CNI_NETNS=/run/none CNI_IFNAME=eth0 \
                  CNI_PATH=/usr/lib/cni /usr/lib/cni/portmap </run/portmap.json";
    node.command("sh").args(["-c", script]).output().unwrap().status.success()
}

#[test]
fn what_works_only_with_kube_proxys_iptables_mode_is_named() {
    const NEEDS: [&str; 3] =
        ["portmap in /etc/cni/net.d/10-lab", "the chain CNI-DN-", "route_localnet"];
    let lab = Lab::builder().api_server().no_proxy().start();
    let modes = [KubeProxyMode::Iptables, KubeProxyMode::Nftables];
    concurrently(2, lab.nodes().iter().zip(modes), |(node, mode)| {
        let works = mode == KubeProxyMode::Iptables;
        let named = || {
            let warnings = warnings_of_check(node, "");
            NEEDS.map(|part| warnings.iter().any(|it| it.contains(part)))
        };
        node.start(&Proxy::kube_proxy(mode));
        eventually("kube-proxy's rules", || {
            node.sh("iptables-save; nft list tables")
                .to_lowercase()
                .contains("kube-")
                .then_some(())
                .ok_or("none")
        });
        assert_eq!(named(), [false; 3], "{mode:?}");

        let _server = node.in_netns(|| TcpListener::bind("127.0.0.1:8181")).unwrap();
        node.sh("iptables -t nat -A PREROUTING -p tcp --dport 81 -j DNAT --to 127.0.0.1:8181");
        let connects = |patience| {
            let to = node.ips().at(Family::V4, 81);
            lab.router().in_netns(|| TcpStream::connect_timeout(&to, patience)).is_ok()
        };
        assert_eq!(connects(if works { PATIENCE } else { SILENCE }), works, "{mode:?}");
        assert_eq!(map_host_port(node), works, "{mode:?}");
        assert_eq!(named(), [true, works, true], "{mode:?}");
    });
}

#[test]
fn a_dnat_to_localhost_is_named_until_its_remedy_lets_it_work() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    node.sysctls(&[("ipv4/conf/lo/route_localnet", "1")]);
    let nft = |hook, target| {
        format!(
            "nft 'table ip local {{ chain nat {{ type nat hook {hook} priority -100; dnat to {target}; }}; }}'"
        )
    };
    let iptables =
        |target| format!("iptables-nft -t nat -A PREROUTING -p tcp -j DNAT --to {target}");
    for (command, count) in [
        (nft("output", "127.0.0.1"), 0),
        (nft("prerouting", "192.0.2.127"), 0),
        (iptables("192.0.2.127:127"), 0),
        (iptables("127.0.0.11:53"), 1),
        (nft("prerouting", "tcp dport map { 81 : 192.0.2.1, 82 : 127.0.0.1 }"), 1),
        (nft("prerouting", "127.0.0.1"), 1),
    ] {
        node.sh("iptables-nft -t nat -F; nft 'table ip local; delete table ip local'");
        node.sh(&command);
        assert_eq!(warnings_of_check(node, "").len(), count, "{command}");
    }
    let _server = node.in_netns(|| TcpListener::bind("127.0.0.1:81")).unwrap();
    node.sh(warnings_of_check(node, "")[0].split('`').nth(1).unwrap());
    let to = node.ips().at(Family::V4, 81);
    lab.router().in_netns(|| TcpStream::connect_timeout(&to, PATIENCE)).unwrap();
    assert_eq!(warnings_of_check(node, ""), [""; 0]);
}
