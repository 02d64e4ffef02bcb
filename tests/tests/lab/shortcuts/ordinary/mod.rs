//! Ordinary nodes keep their shortcuts. The files model each program's rules; firewalld runs itself,
//! among the neighbours.

use tests::{Family, Iptables, Lab, Protocol::*, wait_until};

use super::{use_until_offloaded, wait_until_off, wait_until_on};
use crate::{netfilter::scene::Scene, sockets::is_translated_at_connect};

const RULES: [&str; 5] = [
    include_str!("kube-network-policies.rules"),
    include_str!("flannel.rules"),
    include_str!("calico.rules"),
    include_str!("kube-router.rules"),
    include_str!("kubelet.rules"),
];

fn assert_shortcuts_are_taken(back_end: Iptables) {
    let scene = Scene::open(Lab::builder().iptables(back_end));
    let (node, service) = (scene.node(), scene.local());
    node.sh("iptables -t raw -A OUTPUT; iptables -t mangle -A OUTPUT; iptables-save >/run/plain");
    for rules in RULES {
        node.write("/run/rules", rules);
        // Once this rule has come and gone, the agent has read the others.
        let marker = "-t raw PREROUTING -j TRACE";
        node.sh(&format!(
            "iptables-restore --noflush /run/rules; iptables {}",
            marker.replace("PRE", "-I PRE")
        ));
        wait_until_off(node, "offload", "rule 1 of the chain PREROUTING");
        node.sh(&format!("iptables {}", marker.replace("PRE", "-D PRE")));
        ["offload", "socket_path"].iter().for_each(|it| wait_until_on(node, it));

        let (cluster_ip, node_port) =
            (service.cluster_ip(Family::V4), service.node_port(node.ip(Family::V4)));
        wait_until(&format!("the socket path under {rules}"), || {
            is_translated_at_connect(scene.pod(), cluster_ip)
        });
        for (client, to) in [(scene.pod(), cluster_ip), (scene.outside(), node_port)] {
            for protocol in [Tcp, Udp] {
                use_until_offloaded(node, client.connect(protocol, to).unwrap());
            }
        }
        node.sh("iptables-restore /run/plain");
    }
}

#[test]
fn with_legacy_iptables() {
    assert_shortcuts_are_taken(Iptables::Legacy);
}

#[test]
fn with_iptables_nft() {
    assert_shortcuts_are_taken(Iptables::Nft);
}
