//! AWS's VPC CNI: pods have addresses of the nodes' network, behind a second network card.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{ROUTER, ip::routes, place_on_lan};
use crate::{Dual, Family, Host, addresses::LAN};

pub fn pod_range(node: u8) -> Dual<IpNet> {
    let first = LAN.nth(128 + 16 * u32::from(node));
    first.map(|ip| IpNet::new(ip, IpNet::from(ip).max_prefix_len() - 4).unwrap())
}

/// The second card's place on the network.
pub fn second_card(node: u8) -> u32 {
    20 + place_on_lan(node)
}

/// The cloud knows which card has which addresses.
pub fn next_hop_to_pods(node: u8) -> Dual<IpAddr> {
    LAN.nth(second_card(node))
}

/// For a node whose `eth1` is plugged in.
pub fn route_by_card(router: &Host, node: &Host, number: u8, peers: &[u8]) {
    node.sysctls(&[("ipv4/conf/all/arp_ignore", "1"), ("ipv4/conf/all/arp_announce", "2")]);
    let everything = Dual { v4: "0.0.0.0/0", v6: "::/0" }.map(|all| all.parse().unwrap());
    let mut lines = Vec::from(routes(everything, LAN.nth(ROUTER), "dev eth1 onlink table 2"));
    lines.extend(LAN.both().map(|lan| format!("route add {lan} dev eth1 table 2")));
    // The main table has only the first card.
    lines.extend(LAN.both().map(|lan| format!("route del {lan} dev eth1")));
    for &peer in peers {
        lines.extend(routes(pod_range(peer), next_hop_to_pods(peer), "dev eth1 table 2"));
    }
    node.configure(&lines.join("\n"));
    for family in Family::BOTH {
        let (ip, pods) =
            (if family == Family::V4 { "ip -4" } else { "ip -6" }, pod_range(number).get(family));
        let second = LAN.nth(second_card(number)).get(family);
        node.sh(&format!(
            "{ip} rule add pref 512 to {pods} lookup main
             {ip} rule add pref 1024 fwmark 0x80/0x80 lookup main
             {ip} rule add pref 1536 from {pods} lookup 2
             {ip} rule add pref 1536 from {second} lookup 2"
        ));
    }
    // The cloud drops what a card sends from another card's address.
    let (name, Dual { v4, v6 }) = (node.name(), node.ips());
    router.sh(&format!(
        "nft 'table bridge {name} {{ chain sources {{
            type filter hook prerouting priority 0
            iifname \"{name}-eth1\" ip saddr {v4} drop
            iifname \"{name}-eth1\" ip6 saddr {v6} meta l4proto != ipv6-icmp drop
        }}; }}'"
    ));
}
