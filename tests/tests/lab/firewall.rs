//! What the agent says of the node's firewall, and whether its advice works.

use std::net::SocketAddr;

use serde_json::Value;
use tests::{ECHO_PORT, Family, Lab, Node, Proxy, Service, eventually};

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
    apply_remedies(node, "traffic that IPsec protects", 3);
    assert_eq!(warnings_of_check(node, ""), [""; 0]);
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

    lab.apply(&Service::new("signalling", 99, &[tests::Protocol::Sctp]).with_node_port());
    warnings(node, "sees SCTP for Services such as default/signalling already translated", 1);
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
    for (rule, part) in [
        (iptables("iptables-legacy", "--helper tftp"), "sets a conntrack helper"),
        (iptables("ip6tables-nft", "--zone 3"), "sets conntrack zones"),
        (nft("udp dport 69 ct helper set tftp"), "sets a conntrack helper"),
        (nft("ct zone set 3"), "sets conntrack zones"),
        (iptables("iptables-legacy", "--notrack"), "exempts packets from conntrack"),
        (nft("udp dport 53 notrack"), "exempts packets from conntrack"),
    ] {
        node.sh(&rule);
        assert_named("", part);
        node.sh("iptables-legacy -t raw -F; ip6tables-nft -t raw -F; nft 'table inet raw; delete table inet raw'");
        assert_eq!(warnings_of_check(node, ""), [""; 0]);
    }
}
