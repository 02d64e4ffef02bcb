//! Links and routes: what a data centre and a CNI would set up.
//!
//! The router joins the nodes' `eth0` with a bridge. It is their default route, and forwards
//! nothing: a packet that no proxy translates ends there in silence.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    Dual, Family, Host, Protocol,
    addresses::{
        EXTERNAL_IP_RANGE, LAN, LOAD_BALANCER_RANGE, POD_RANGE, SECOND_LAN, SERVICE_RANGE,
        node_pod_range,
    },
};

/// How pods are joined to their node, and to those of other nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// A routed veth for each pod, with the gateway's address on the node's end, as in kind.
    Routed,
    /// The same with no address on the node's end, as in Calico.
    Unnumbered,
    /// The bridge `cni0`, with masquerade for traffic that leaves the pod range.
    Bridge,
    /// The bridge and masquerade over VXLAN, with a smaller MTU, as in Flannel.
    Overlay,
}

impl Shape {
    /// Whether pods are on a bridge, and the node masquerades what they send out of the pod range.
    pub fn is_bridged(self) -> bool {
        matches!(self, Self::Bridge | Self::Overlay)
    }

    fn pod_mtu(self) -> u16 {
        if self == Self::Overlay { 1430 } else { 1500 }
    }
}

const ROUTER: u32 = 1;
const GATEWAY: u32 = 1;
const OUTSIDE: u32 = 100;

#[derive(Clone, Debug)]
pub(crate) struct Network {
    pub shape: Shape,
    pub nodes: u8,
    pub strict_rp_filter: bool,
    pub two_uplinks: bool,
    pub offloads: bool,
    /// What the backends serve.
    pub protocols: Vec<Protocol>,
}

impl Network {
    pub fn router(&self) -> Host {
        let router = Host::new("router", LAN.nth(ROUTER), None);
        let mut lines = vec!["link set lo up".to_owned()];
        lines.extend(bridge("lan0", "02:00:00:00:00:01"));
        lines.extend(bridge("lan1", "02:00:00:00:00:02"));
        lines.extend(addresses("lan0", LAN.interface(ROUTER)));
        lines.extend(self.node_numbers().flat_map(route_to_pods));
        // With no route at all, IPv6 would answer "unreachable".
        lines.push("route add fd00::/8 dev lan0".into());
        router.configure(&lines.join("\n"));
        router
    }

    /// The client outside. Its routes to Services lead to the first node.
    pub fn outside(&self, router: &Host) -> Host {
        let (bridge, lan) = self.outer_lan();
        let outside = Host::new("outside", lan.nth(OUTSIDE), None);
        self.plug(router, bridge, &outside, "eth0", lan.interface(OUTSIDE));
        let to_pods = |node| routes(node_pod_range(node), self.outer_ips(node), "");
        outside.configure(&self.node_numbers().flat_map(to_pods).collect::<Vec<_>>().join("\n"));
        route_services(&outside, self.outer_ips(1));
        outside
    }

    /// The addresses at which the client outside reaches a node.
    pub fn outer_ips(&self, node: u8) -> Dual<IpAddr> {
        self.outer_lan().1.nth(place_on_lan(node))
    }

    pub fn node(&self, router: &Host, name: &str, number: u8) -> Host {
        let node = Host::new(name, LAN.nth(place_on_lan(number)), None);
        node.sysctls(&[
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv4/conf/all/rp_filter", if self.strict_rp_filter { "1" } else { "0" }),
        ]);
        use_legacy_iptables(&node);
        self.plug(router, "lan0", &node, "eth0", LAN.interface(place_on_lan(number)));
        if self.two_uplinks {
            self.plug(router, "lan1", &node, "eth1", SECOND_LAN.interface(place_on_lan(number)));
        }

        let mut lines = Vec::from(default_routes(router.ips(), ""));
        let peers = self.node_numbers().filter(|&peer| peer != number);
        if self.shape == Shape::Overlay {
            node.sh(&tunnels(number, &peers.collect::<Vec<_>>()));
        } else {
            lines.extend(peers.flat_map(route_to_pods));
        }
        if self.shape.is_bridged() {
            lines.extend(bridge("cni0", &format!("02:00:00:00:01:{number:02x}")));
            lines.extend(addresses("cni0", node_pod_range(number).interface(GATEWAY)));
        }
        node.configure(&lines.join("\n"));
        if self.shape.is_bridged() {
            assert!(
                std::path::Path::new("/proc/sys/net/bridge").exists(),
                "bridged labs need `modprobe br_netfilter`, which also affects this machine's bridges"
            );
            // Kubernetes requires these of a bridge.
            node.sysctls(&[
                ("bridge/bridge-nf-call-iptables", "1"),
                ("bridge/bridge-nf-call-ip6tables", "1"),
            ]);
            node.sh(&masquerade(number));
        }
        node
    }

    /// A pod with the address at `place` in its node's range, behind the node's `device`.
    pub fn pod(&self, node: &Host, number: u8, name: &str, place: u32, device: &str) -> Host {
        let range = node_pod_range(number);
        let pod = Host::new(name, range.nth(place), Some(node));
        let alone = pod.ips().map(IpNet::from);
        let mut outer = Vec::from(veth(device, &pod, "eth0", self.shape.pod_mtu()));
        let mut inner = vec!["link set lo up".to_owned(), "link set eth0 up".to_owned()];
        if self.shape.is_bridged() {
            outer.push(format!("link set {device} master cni0"));
            outer.push(format!("link set {device} type bridge_slave hairpin on"));
            inner.extend(addresses("eth0", range.interface(place)));
            inner.extend(default_routes(range.nth(GATEWAY), ""));
        } else {
            let mut gateway = range.nth(GATEWAY);
            if self.shape == Shape::Routed {
                outer.extend(addresses(device, gateway.map(IpNet::from)));
            } else {
                let mac = "ee:ee:ee:ee:ee:ee";
                gateway = Dual { v4: "169.254.1.1", v6: "fe80::1" }.map(|ip| ip.parse().unwrap());
                outer.push(format!("link set {device} address {mac}"));
                inner.extend(
                    gateway.both().map(|ip| format!("neigh add {ip} lladdr {mac} dev eth0")),
                );
            }
            outer.extend(alone.both().map(|ip| format!("route add {ip} dev {device}")));
            inner.extend(addresses("eth0", alone));
            inner.extend(default_routes(gateway, "dev eth0 onlink"));
        }
        node.configure(&outer.join("\n"));
        pod.configure(&inner.join("\n"));
        self.set_offloads([(node, device), (&pod, "eth0")]);
        pod
    }

    fn node_numbers(&self) -> impl Iterator<Item = u8> + use<> {
        1..=self.nodes
    }

    fn outer_lan(&self) -> (&'static str, Dual<IpNet>) {
        if self.two_uplinks { ("lan1", SECOND_LAN) } else { ("lan0", LAN) }
    }

    fn plug(&self, router: &Host, bridge: &str, host: &Host, device: &str, ips: Dual<IpNet>) {
        let port = format!("{}-{device}", host.name());
        let cable = veth(&port, host, device, 1500).join("\n");
        router.configure(&format!("{cable}\nlink set {port} master {bridge}"));
        let addresses = addresses(device, ips).join("\n");
        host.configure(&format!("link set lo up\nlink set {device} up\n{addresses}"));
        self.set_offloads([(router, &port), (host, device)]);
    }

    /// Without offloads a veth computes and verifies every checksum, and carries no aggregates.
    fn set_offloads(&self, ends: [(&Host, &str); 2]) {
        if !self.offloads {
            for (host, device) in ends {
                host.sh(&format!("ethtool -K {device} rx off tx off tso off gso off gro off"));
            }
        }
    }
}

/// Sends a host's traffic for ClusterIPs, external IPs and load balancers to a node.
fn route_services(host: &Host, node: Dual<IpAddr>) {
    let ranges = [SERVICE_RANGE, EXTERNAL_IP_RANGE, LOAD_BALANCER_RANGE];
    host.configure(&ranges.map(|range| routes(range, node, "")).as_flattened().join("\n"));
}

fn place_on_lan(node: u8) -> u32 {
    10 + u32::from(node)
}

/// The nft back end takes minutes to load kube-proxy's rules for a large cluster.
fn use_legacy_iptables(node: &Host) {
    for tool in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            let script = format!("#!/bin/sh\nexec {tool}-legacy{suffix} \"$@\"\n");
            node.write(&format!("/run/bin/{tool}{suffix}"), script);
        }
    }
    node.sh("chmod +x /run/bin/*");
}

fn veth(device: &str, peer: &Host, peer_device: &str, mtu: u16) -> [String; 2] {
    let peer = format!("peer name {peer_device} mtu {mtu} netns {}", peer.pid());
    [format!("link add {device} mtu {mtu} type veth {peer}"), format!("link set {device} up")]
}

/// With a fixed address, since a bridge would otherwise change it as ports come and go.
fn bridge(name: &str, mac: &str) -> [String; 2] {
    let add = format!("link add {name} address {mac} type bridge mcast_snooping 0");
    [add, format!("link set {name} up")]
}

fn addresses(device: &str, ips: Dual<IpNet>) -> [String; 2] {
    [
        format!("address add {} dev {device}", ips.v4),
        format!("address add {} dev {device} nodad", ips.v6),
    ]
}

fn routes(to: Dual<IpNet>, via: Dual<IpAddr>, more: &str) -> [String; 2] {
    Family::BOTH.map(|f| format!("route replace {} via {} {more}", to.get(f), via.get(f)))
}

fn default_routes(via: Dual<IpAddr>, more: &str) -> [String; 2] {
    routes(Dual { v4: "0.0.0.0/0", v6: "::/0" }.map(|all| all.parse().unwrap()), via, more)
}

fn route_to_pods(node: u8) -> [String; 2] {
    routes(node_pod_range(node), LAN.nth(place_on_lan(node)), "")
}

/// A script that makes one VXLAN device for each family, with static entries for every peer.
fn tunnels(node: u8, peers: &[u8]) -> String {
    let mut script = String::new();
    for (family, device) in [(Family::V4, "flannel.1"), (Family::V6, "flannel-v6.1")] {
        let mac = |node: u8| format!("02:00:00:00:02:{node:02x}");
        let underlay = |node| LAN.nth(place_on_lan(node)).get(family);
        let pods = |node| node_pod_range(node).get(family);
        let (local, mtu) = (underlay(node), Shape::Overlay.pod_mtu());
        script += &format!(
            "ip link add {device} address {} mtu {mtu} up \
               type vxlan id 1 local {local} dev eth0 dstport 8472 nolearning
             ip address add {} dev {device}\n",
            mac(node),
            pods(node).network(),
        );
        for &peer in peers {
            let (mac, remote, pods) = (mac(peer), underlay(peer), pods(peer));
            let gateway = pods.network();
            script += &format!(
                "bridge fdb add {mac} dev {device} dst {remote}
                 ip neigh add {gateway} lladdr {mac} dev {device}
                 ip route add {pods} via {gateway} dev {device} onlink\n"
            );
        }
    }
    script
}

/// A script that masquerades what leaves the pod range, and what enters it for another node.
fn masquerade(node: u8) -> String {
    let rules = |family, tool, multicast| {
        let (all, own) = (POD_RANGE.get(family), node_pod_range(node).get(family));
        format!(
            "{tool}-restore --noflush <<END
*nat
:CNI-MASQUERADE -
-A POSTROUTING -j CNI-MASQUERADE
-A CNI-MASQUERADE -s {all} -d {all} -j RETURN
-A CNI-MASQUERADE -s {all} ! -d {multicast} -j MASQUERADE --random-fully
-A CNI-MASQUERADE ! -s {all} -d {own} -j RETURN
-A CNI-MASQUERADE ! -s {all} -d {all} -j MASQUERADE --random-fully
COMMIT
END\n"
        )
    };
    rules(Family::V4, "iptables", "224.0.0.0/4") + &rules(Family::V6, "ip6tables", "ff00::/8")
}
