//! The rows of the maps about the node, from its inventory and its policy.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use proxy_common::{
    base::net::{Addr, Family, IfIndex},
    node::{Device, LocalAddress, Mac, NetnsCookie, NodeSettings, PodTest, RangeKey, SubnetKey},
};

use crate::{
    firewall::findings::KUBE_PROXY_DEVICE,
    host::{self, Framing, Inventory},
    options::{NodePolicy, Options, PodDetector, SocketLb},
};

pub fn settings(options: &Options, policy: &NodePolicy, node_netns: NetnsCookie) -> NodeSettings {
    NodeSettings {
        pods_v4: pod_test(&policy.pod_detector, Family::V4),
        pods_v6: pod_test(&policy.pod_detector, Family::V6),
        node_netns,
        timeouts: policy.flow_timeouts.or_default(),
        snat_ports: options.preferred_ports(),
        mesh_ports: options.mesh_ports,
        translate_node_sockets: options.socket_lb != SocketLb::Off,
        translate_pod_sockets: matches!(options.socket_lb, SocketLb::Auto | SocketLb::All),
        masquerade_all: policy.masquerade_all,
        count_connections: options.count_connections,
        is_plain_host: policy.is_plain_host,
        ..NodeSettings::default()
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
    // A device without an address, such as the host side of a routed pod, uses the node's.
    let fallback = Family::ALL.map(|family| source(inventory.devices.values(), family, policy));
    let describe = |(&index, device): (&IfIndex, &host::Device)| {
        // Open vSwitch does not say which of its bridges a port is on. Where the node has several
        // devices there, pods use another than the one with the Node's address.
        let is_uplink =
            |it: &host::Device| it.addresses.iter().any(|it| policy.node_ips.contains(&it.ip));
        let gateways = inventory.gateways_of(device).into_iter();
        let gateway = gateways
            .min_by_key(|(_, it)| (!it.has_source_address(), is_uplink(it) == device.has_peer()));
        let (routed, upper) =
            gateway.filter(|_| inventory.is_edge(device)).unwrap_or((index, device));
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
                // Direct return must leave a plain host's own containers and guests alone.
                PodDetector::Cidrs(_) => {
                    let is_for_guests = device.has_peer() || upper.kind == "bridge";
                    policy.is_plain_host && is_for_guests && !is_uplink(upper)
                }
                PodDetector::Bridge(bridge) => upper.name == *bridge,
                PodDetector::NamePrefix(prefix) => upper.name.starts_with(prefix),
            },
            has_peer: device.has_peer(),
            _pad: [0; 7],
        };
        (index, described)
    };
    inventory.devices.iter().map(describe).collect()
}

/// Whether a device is the node's end of a pod's link. The uplink of a node in a container is a
/// veth too, but has the Node's address.
pub fn leads_to_one_pod(index: IfIndex, policy: &NodePolicy, inventory: &Inventory) -> bool {
    inventory.devices.get(&index).is_none_or(|device| {
        let master = device.master.and_then(|master| inventory.devices.get(&master));
        let mut addresses = [device].into_iter().chain(master).flat_map(|it| &it.addresses);
        (device.has_peer() || device.kind == "netkit")
            && !addresses.any(|address| policy.node_ips.contains(&address.ip))
    })
}

/// Prefers the Node's own address, because any other may be a virtual one, and move away.
fn source<'a>(
    devices: impl IntoIterator<Item = &'a host::Device>,
    family: Family,
    policy: &NodePolicy,
) -> Option<IpAddr> {
    let addresses = devices
        .into_iter()
        .filter(|device| device.name != KUBE_PROXY_DEVICE)
        .flat_map(|device| &device.addresses);
    let usable = addresses.filter(|address| address.is_source && Family::of(address.ip) == family);
    usable.map(|address| address.ip).min_by_key(|ip| !policy.node_ips.contains(ip))
}

pub fn addresses(policy: &NodePolicy, inventory: &Inventory) -> BTreeMap<Addr, LocalAddress> {
    let mut addresses = BTreeMap::<Addr, LocalAddress>::new();
    for device in inventory.devices.values() {
        for address in &device.addresses {
            let entry = addresses.entry(address.ip.into()).or_default();
            if device.name != KUBE_PROXY_DEVICE {
                entry.serves_node_ports = policy.serves_node_ports(address.ip);
                entry.overrides_cluster_ip = true;
            }
        }
    }
    addresses
}

/// As with kube-proxy, local ranges serve NodePorts only where `nodePortAddresses` sets no limit.
pub fn local_ranges(
    policy: &NodePolicy,
    inventory: &Inventory,
) -> BTreeMap<RangeKey, LocalAddress> {
    let describe = |range: &IpNet| {
        let serves_node_ports = policy.serves_node_ports(Family::of(range.addr()).unspecified());
        (range_key(range), LocalAddress { serves_node_ports, overrides_cluster_ip: false })
    };
    inventory.local_ranges.iter().map(describe).collect()
}

/// The node's address in each subnet of each device.
pub fn subnets(policy: &NodePolicy, inventory: &Inventory) -> BTreeMap<SubnetKey, Addr> {
    let mut subnets = BTreeMap::new();
    for (&index, device) in &inventory.devices {
        for address in device.addresses.iter().filter(|it| it.subnet != IpNet::from(it.ip)) {
            let key = SubnetKey::new(index, range_key(&address.subnet));
            // As in `source`, the Node's own address comes first.
            if policy.node_ips.contains(&address.ip) {
                subnets.insert(key, address.ip.into());
            } else if address.is_source {
                subnets.entry(key).or_insert(address.ip.into());
            }
        }
    }
    subnets
}

/// The link addresses at which the stack takes frames from another device, such as a switch's port.
pub fn macs(inventory: &Inventory) -> BTreeMap<Mac, bool> {
    let inner = inventory.devices.values().filter(|it| !inventory.is_edge(it) && !it.is_slave);
    inner.filter(|it| it.framing == Framing::Ethernet).map(|it| (it.mac, true)).collect()
}

pub fn range_key(range: &IpNet) -> RangeKey {
    RangeKey::new(range.network().into(), range.prefix_len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(name: &str, kind: &str, master: Option<u32>, addresses: &[&str]) -> host::Device {
        let addresses = addresses.iter().map(|ip| {
            let ip = ip.parse().unwrap();
            host::Address { ip, subnet: IpNet::new(ip, 24).unwrap().trunc(), is_source: true }
        });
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
            device(KUBE_PROXY_DEVICE, "dummy", None, &["10.96.0.1"]),
        ];
        let policy = NodePolicy {
            node_ips: vec!["192.0.2.1".parse().unwrap()],
            pod_detector: PodDetector::Bridge("cni0".into()),
            ..Default::default()
        };
        let devices = (0..).map(|index| IfIndex { index }).zip(devices).collect();
        (policy, Inventory { devices, ..Inventory::default() })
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
    fn a_port_takes_after_the_nodes_own_device_on_its_switch() {
        let veth = |name, master, link| host::Device { link, ..device(name, "veth", master, &[]) };
        let (pod, here) =
            (host::Link::InOtherNamespace, |index| host::Link::Here(IfIndex { index }));
        let devices = [
            device("ovs-system", "openvswitch", None, &[]),
            device("br-ex", "openvswitch", None, &["192.0.2.1"]),
            device("gw0", "openvswitch", None, &["10.1.0.1"]),
            device("eth0", "", Some(0), &[]),
            veth("pod0", Some(0), pod),
            device("br0", "bridge", None, &[]),
            host::Device { link: here(7), ..device("gw1", "veth", None, &["10.2.0.1"]) },
            veth("gw1-port", Some(5), here(6)),
            veth("pod1", Some(5), pod),
        ];
        let devices = (0..).map(|index| IfIndex { index }).zip(devices).collect();
        let inventory = Inventory { devices, ..Inventory::default() };
        let described = super::devices(&node().0, &inventory);
        let edges = inventory.devices.iter().filter(|(_, it)| inventory.is_edge(it));
        let routed = edges
            .map(|(index, it)| (&*it.name, &*inventory.devices[&described[index].routed].name));
        assert_eq!(Vec::from_iter(routed), [("eth0", "br-ex"), ("pod0", "gw0"), ("pod1", "gw1")]);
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
