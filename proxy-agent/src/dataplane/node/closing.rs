//! Catches a mistyped `nodePortAddresses` at the first node of a rolling update.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Result, bail};
use proxy_common::base::net::Family;

use crate::{
    bpf::{map, pins::Pins},
    host::Inventory,
    options::NodePolicy,
};

/// Fails if the policy leaves no address for NodePorts in a family where the earlier agent had one.
pub fn ensure_node_ports_stay_open(
    pins: &Pins,
    policy: &NodePolicy,
    inventory: &Inventory,
) -> Result<()> {
    let addresses = inventory.devices.values().flat_map(|device| &device.addresses);
    let is_reachable = |ip: &IpAddr| match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => false,
        _ => !ip.is_loopback(),
    };
    let ips = Vec::from_iter(addresses.map(|address| address.ip).filter(is_reachable));
    let open = ips.iter().copied().filter(|&ip| policy.serves_node_ports(ip));
    let (open, earlier) = (BTreeSet::from_iter(open.map(Family::of)), pins.map(&map::ADDRESSES)?);
    for ip in ips.into_iter().filter(|&ip| !open.contains(&Family::of(ip))) {
        if earlier.get(&ip.into())?.is_some_and(|it| it.serves_node_ports) {
            bail!(
                "nodePortAddresses would close every {} NodePort of this node, which serves them on \
                 {ip}; correct it, or pass --allow-closing-nodeports",
                Family::of(ip)
            );
        }
    }
    Ok(())
}
