//! What the programs know of the node: its devices, addresses and settings.

use std::{collections::BTreeMap, io, net::IpAddr};

use bytemuck::bytes_of;
use proxy_common::{
    net::{Addr, Family, IfIndex},
    node::{Device, LocalAddress, NetnsCookie, PodTest, Settings},
};

use super::{NodePolicy, Options, PodDetector, SocketLb, map::Layout, table::Table};
use crate::host::{self, Framing, Inventory};

/// Where kube-proxy's IPVS mode assigns every Service address to the node.
const IPVS_DEVICE: &str = "kube-ipvs0";

pub fn settings(options: &Options, policy: &NodePolicy, node_netns: NetnsCookie) -> Settings {
    Settings {
        pods_v4: pod_test(&policy.pod_detector, Family::V4),
        pods_v6: pod_test(&policy.pod_detector, Family::V6),
        node_netns,
        timeouts: policy.flow_timeouts.or_default(),
        snat_ports: options.snat_port_range,
        mesh_ports: options.mesh_ports,
        translate_node_sockets: options.socket_lb != SocketLb::Off,
        translate_pod_sockets: options.socket_lb == SocketLb::All,
        masquerade_all: policy.masquerade_all,
        count_connections: options.count_connections,
        ..Settings::default()
    }
}

fn pod_test(detector: &PodDetector, family: Family) -> PodTest {
    let PodDetector::Cidrs(ranges) = detector else {
        return PodTest { by_device: true, ..PodTest::default() };
    };
    ranges.iter().find(|range| Family::of(range.addr()) == family).map_or_else(
        PodTest::default,
        |range| PodTest {
            network: range.network().into(),
            mask: range.netmask().into(),
            by_source: true,
            ..PodTest::default()
        },
    )
}

pub fn devices(policy: &NodePolicy, inventory: &Inventory) -> BTreeMap<IfIndex, Device> {
    // For devices without an address, such as the host side of a routed pod.
    let fallback = Family::ALL.map(|family| source(inventory.devices.values(), family, policy));
    let describe = |(&index, device): (&IfIndex, &host::Device)| {
        let master = device.master.and_then(|master| inventory.devices.get_key_value(&master));
        let (&routed, upper) =
            master.filter(|(_, it)| it.kind == "bridge").unwrap_or((&index, device));
        let [source_v4, source_v6] = Family::ALL.map(|family| {
            let found = source([upper], family, policy).or(fallback[family as usize]);
            found.map_or(Addr::unspecified(family), Addr::from)
        });
        let mut name = [0; 16];
        name.iter_mut().zip(device.name.bytes()).for_each(|(to, from)| *to = from);
        let described = Device {
            source_v4,
            source_v6,
            name,
            routed,
            mtu: upper.mtu,
            mac: upper.mac,
            ethernet: device.framing == Framing::Ethernet,
            leads_to_pods: match &policy.pod_detector {
                PodDetector::Cidrs(_) => false,
                PodDetector::Bridge(bridge) => upper.name == *bridge,
                PodDetector::NamePrefix(prefix) => upper.name.starts_with(prefix),
            },
            has_peer: device.has_peer,
            _pad: [0; 7],
        };
        (index, described)
    };
    inventory.devices.iter().map(describe).collect()
}

/// The Node's own address if these devices have it: any other may be a virtual one, and move away.
fn source<'a>(
    devices: impl IntoIterator<Item = &'a host::Device>,
    family: Family,
    policy: &NodePolicy,
) -> Option<IpAddr> {
    let addresses = devices
        .into_iter()
        .filter(|device| device.name != IPVS_DEVICE)
        .flat_map(|device| &device.addresses);
    let usable = addresses.filter(|address| address.is_source && Family::of(address.ip) == family);
    usable.map(|address| address.ip).min_by_key(|ip| !policy.node_ips.contains(ip))
}

pub fn addresses(policy: &NodePolicy, inventory: &Inventory) -> BTreeMap<Addr, LocalAddress> {
    let mut addresses = BTreeMap::<Addr, LocalAddress>::new();
    for device in inventory.devices.values() {
        for address in &device.addresses {
            let entry = addresses.entry(address.ip.into()).or_default();
            if device.name != IPVS_DEVICE {
                entry.serves_node_ports = policy.serves_node_ports(address.ip);
                entry.overrides_cluster_ip = true;
            }
        }
    }
    addresses
}

/// Makes a small table hold exactly `wanted`, and returns whether it had to change.
pub fn mirror<K: Layout, V: Layout>(
    table: &mut Table,
    wanted: &BTreeMap<K, V>,
) -> io::Result<bool> {
    table.repair()?;
    let mut missing: BTreeMap<_, _> =
        wanted.iter().map(|(key, value)| (bytes_of(key), bytes_of(value))).collect();
    let mut strays = Vec::new();
    table.map().scan(|key, value| {
        match missing.get(key) {
            Some(&wanted) if wanted == value => _ = missing.remove(key),
            Some(_) => {}
            None => strays.extend_from_slice(key),
        }
        Ok(())
    })?;
    for (key, value) in &missing {
        table.put(key, value, u32::MAX)?;
    }
    table.map().delete(&strays)?;
    Ok(!missing.is_empty() || !strays.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(name: &str, kind: &str, master: Option<u32>, addresses: &[&str]) -> host::Device {
        let addresses =
            addresses.iter().map(|ip| host::Address { ip: ip.parse().unwrap(), is_source: true });
        host::Device {
            name: name.into(),
            kind: kind.into(),
            master: master.map(|index| IfIndex { index }),
            addresses: addresses.collect(),
            ..Default::default()
        }
    }

    fn node() -> (NodePolicy, Inventory) {
        let devices = [
            device("eth0", "", None, &["192.0.2.99", "192.0.2.1"]),
            device("cni0", "bridge", None, &["10.1.0.1"]),
            device("veth1", "veth", Some(1), &[]),
            device("cali1", "veth", None, &[]),
            device(IPVS_DEVICE, "dummy", None, &["10.96.0.1"]),
        ];
        let policy = NodePolicy {
            node_ips: vec!["192.0.2.1".parse().unwrap()],
            pod_detector: PodDetector::Bridge("cni0".into()),
            ..Default::default()
        };
        (policy, Inventory { devices: (0..).map(|index| IfIndex { index }).zip(devices).collect() })
    }

    #[test]
    fn a_port_takes_after_its_bridge_and_a_bare_device_after_the_node() {
        let (policy, inventory) = node();
        let facts: Vec<_> = devices(&policy, &inventory)
            .values()
            .map(|it| format!("{:?} {} {}", it.source_v4, it.routed.index, it.leads_to_pods))
            .collect();
        let expected = [
            "192.0.2.1 0 false",
            "10.1.0.1 1 true",
            "10.1.0.1 1 true",
            "192.0.2.1 3 false",
            "192.0.2.1 4 false",
        ];
        assert_eq!(facts, expected);
    }

    #[test]
    fn addresses_left_by_ipvs_do_not_hide_cluster_ips() {
        let (policy, inventory) = node();
        let addresses = addresses(&policy, &inventory);
        let of = |ip: &str| addresses[&ip.parse::<IpAddr>().unwrap().into()];
        assert_eq!(of("10.96.0.1"), LocalAddress::default());
        assert_eq!(
            of("10.1.0.1"),
            LocalAddress { serves_node_ports: true, overrides_cluster_ip: true }
        );
    }

    #[test]
    fn a_pod_range_covers_its_own_family_only() {
        let detector = PodDetector::Cidrs(vec!["10.1.0.0/16".parse().unwrap()]);
        let covers = |ip: &str| {
            let ip: IpAddr = ip.parse().unwrap();
            pod_test(&detector, Family::of(ip)).covers(ip.into())
        };
        assert_eq!(["10.1.2.3", "10.2.0.0", "::"].map(covers), [true, false, false]);
    }
}
