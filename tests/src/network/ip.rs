//! Lines for `ip -batch`, in both families.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{Dual, Family, Host};

pub fn veth(device: &str, peer: &Host, peer_device: &str, mtu: u16) -> [String; 2] {
    let peer = format!("peer name {peer_device} mtu {mtu} netns {}", peer.pid());
    [format!("link add {device} mtu {mtu} type veth {peer}"), format!("link set {device} up")]
}

/// With a fixed address, since a bridge would otherwise change it as ports come and go.
pub fn bridge(name: &str, mac: &str) -> [String; 2] {
    let add = format!("link add {name} address {mac} type bridge mcast_snooping 0");
    [add, format!("link set {name} up")]
}

pub fn addresses(device: &str, ips: Dual<IpNet>) -> [String; 2] {
    [
        format!("address add {} dev {device}", ips.v4),
        format!("address add {} dev {device} nodad", ips.v6),
    ]
}

pub fn routes(to: Dual<IpNet>, via: Dual<IpAddr>, more: &str) -> [String; 2] {
    Family::BOTH.map(|f| format!("route replace {} via {} {more}", to.get(f), via.get(f)))
}

pub fn default_routes(via: Dual<IpAddr>, more: &str) -> [String; 2] {
    routes(Dual { v4: "0.0.0.0/0", v6: "::/0" }.map(|all| all.parse().unwrap()), via, more)
}
