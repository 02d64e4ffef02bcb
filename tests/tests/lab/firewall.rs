//! What the agent says of the node's firewall, and whether its advice works.

use tests::{
    Family, Lab, Node, Outcome, Protocol, Proxy, SILENCE, addresses::POD_RANGE, concurrently,
    eventually,
};

use crate::manual;

const DROPS: &str = "drops the forwarded Service traffic";
pub const LEFTOVERS: &str = "kube-proxy's rules are on this node";

/// The agent's warnings about the firewall, of which `last` is part of the last.
fn warnings(node: &Node, last: &str) -> Vec<String> {
    eventually("the agent's findings", || {
        let log = node.log();
        let lines = log.lines().filter(|line| line.contains("WARN")).map(String::from);
        if log.contains(last) { Ok(lines.collect()) } else { Err(log) }
    })
}

fn command_in(warning: &str) -> &str {
    warning.split('`').nth(1).unwrap_or_else(|| panic!("no command in: {warning}"))
}

#[test]
fn obstacles_are_named_and_the_remedies_work() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);

    node.sysctls(&[("ipv4/ip_forward", "0"), ("ipv6/conf/all/forwarding", "0")]);
    node.sh("for tool in iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft; do
            $tool -A FORWARD -p icmp -j ACCEPT
            $tool -P FORWARD DROP
            $tool -N KUBE-FIREWALL
            $tool -t mangle -N KUBE-KUBELET-CANARY
            $tool -t mangle -N KUBE-IPTABLES-HINT
        done
        nft 'table inet wall {
            chain through { type filter hook forward priority 5; policy drop; }
            chain harmless { type filter hook forward priority 6; }
        }'
        ip6tables-legacy -N KUBE-FORWARD
        iptables-nft -t nat -N KUBE-SERVICES
        nft 'table ip6 kube-proxy { chain services { }; }'
        ip link add kube-ipvs0 type bridge");
    let legacy_tables = || node.sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names");
    let before = legacy_tables();
    node.start(&Proxy::agent());
    let warnings = warnings(node, LEFTOVERS);
    assert_eq!(legacy_tables(), before, "looking must not load a table");

    let about = |part| warnings.iter().filter(move |warning| warning.contains(part));
    let places = ": ip6tables-legacy table filter, iptables-nft table nat, \
                  nft table ip6 kube-proxy, the device kube-ipvs0;";
    assert!(about(LEFTOVERS).any(|warning| warning.contains(places)), "{warnings:#?}");
    assert_eq!(about("forwarding is off").count(), 2, "{warnings:#?}");
    assert_eq!(about(DROPS).count(), 5, "{warnings:#?}");

    about("forwarding is off").for_each(|warning| drop(node.sh(command_in(warning))));
    let routes = Family::BOTH.map(|family| {
        [(&*client, web.cluster_ip(family)), (lab.outside(), web.node_port(node.ip(family)))]
    });
    let routes = routes.as_flattened();
    let outcomes = concurrently(routes.len(), routes, |(client, to)| {
        client.probe(Protocol::Tcp, *to, SILENCE)
    });
    assert_eq!(outcomes, vec![Outcome::Dropped; routes.len()]);

    about(DROPS).for_each(|warning| drop(node.sh(command_in(warning))));
    let assert_served = || {
        for (client, to) in routes {
            for &protocol in lab.protocols() {
                assert_eq!(client.ask(protocol, *to).backend, "server");
            }
        }
    };
    assert_served();
    node.start(&Proxy::agent());
    let warnings = self::warnings(node, LEFTOVERS);
    assert_eq!(warnings.len(), 1, "{warnings:#?}");

    // The guide's other remedy keeps the policy.
    for (family, tool) in [(Family::V4, "iptables"), (Family::V6, "ip6tables")] {
        let rules = manual::migration_script("-A FORWARD").replace("iptables", tool);
        node.sh(&format!("{tool} -P FORWARD DROP; pod_range={}\n{rules}", POD_RANGE.get(family)));
    }
    assert_served();
}
