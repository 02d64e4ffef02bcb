//! Links and routes: what a data centre and a CNI would set up.
//!
//! The router joins the nodes' `eth0` with a bridge. It is their default route, and forwards
//! nothing: a packet that no proxy translates ends there in silence.

mod ip;
mod rules;
mod switch;
mod tunnels;
mod vpc;

use std::{net::IpAddr, process::Command};

use ipnet::IpNet;

use self::ip::{addresses, bridge, default_routes, routes, veth};
pub use self::rules::Iptables;
use crate::{
    Daemon, Dual, Host, Protocol,
    addresses::{
        EXTERNAL_IP_RANGE, LAN, LOAD_BALANCER_RANGE, SECOND_LAN, SERVICE_RANGE, node_pod_range,
    },
    succeed,
};

/// How pods are joined to their node, and to those of other nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// A routed veth for each pod, with the gateway's address on the node's end, as in kind.
    Routed,
    /// A routed veth for each pod, with no address on the node's end, as in Calico.
    Unnumbered,
    /// The bridge `cni0`.
    Bridge,
    /// The bridge over VXLAN, with a smaller MTU, as in Flannel.
    Overlay,
    /// Unnumbered veths over IPIP, with Calico's reverse-path filter. The kernel must have IPIP.
    Calico,
    /// Unnumbered veths with addresses of the nodes' network, as with AWS's VPC CNI.
    Vpc,
    /// A bridge that the node reaches through a veth.
    VethGateway,
    /// Open vSwitch, which the kernel must have.
    OpenVswitch,
}

impl Shape {
    /// Whether pods are on a switch.
    pub fn is_bridged(self) -> bool {
        matches!(self, Self::Bridge | Self::Overlay | Self::VethGateway | Self::OpenVswitch)
    }

    fn pod_mtu(self) -> u16 {
        match self {
            Self::Overlay => 1430,
            Self::Calico => 1480,
            _ => 1500,
        }
    }
}

/// What joins the nodes to the router.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cables {
    Veth,
    /// A veth's far end takes frames from XDP only with GRO, and must leave no checksum to it.
    VethForXdp,
    /// As `VethForXdp`, but the first node has one of the virtual machine's two network cards.
    Virtio,
}

const ROUTER: u32 = 1;
const GATEWAY: u32 = 1;
const OUTSIDE: u32 = 100;

#[derive(Clone, Debug)]
pub(crate) struct Network {
    pub shape: Shape,
    pub nodes: u8,
    /// Whether the nodes have their CNI's netfilter rules.
    pub has_rules: bool,
    pub iptables: Iptables,
    pub strict_rp_filter: bool,
    pub two_uplinks: bool,
    pub offloads: bool,
    pub cables: Cables,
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
        lines.extend(self.node_numbers().flat_map(|node| self.route_to_pods(node)));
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
        let to_pods = |node| match self.two_uplinks {
            true => routes(self.pod_range(node), self.outer_ips(node), ""),
            false => self.route_to_pods(node),
        };
        outside.configure(&self.node_numbers().flat_map(to_pods).collect::<Vec<_>>().join("\n"));
        route_services(&outside, self.outer_ips(1));
        // Under any proxy, one untranslated packet, such as a FIN without a conntrack entry, has the
        // node redirect its Service's address to the router for five minutes.
        outside.sysctls(&[
            ("ipv4/conf/all/accept_redirects", "0"),
            ("ipv4/conf/eth0/accept_redirects", "0"),
            ("ipv6/conf/eth0/accept_redirects", "0"),
        ]);
        outside
    }

    /// The addresses at which the client outside reaches a node.
    pub fn outer_ips(&self, node: u8) -> Dual<IpAddr> {
        self.outer_lan().1.nth(place_on_lan(node))
    }

    pub fn pod_range(&self, node: u8) -> Dual<IpNet> {
        if self.shape == Shape::Vpc { vpc::pod_range(node) } else { node_pod_range(node) }
    }

    /// A node, and the daemons of its network.
    pub fn node(&self, router: &Host, name: &str, number: u8) -> (Host, Vec<Daemon>) {
        let node = Host::new(name, LAN.nth(place_on_lan(number)), None);
        node.sysctls(&[
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv4/conf/all/rp_filter", if self.strict_rp_filter { "1" } else { "0" }),
        ]);
        self.iptables.select_on(&node);
        self.plug(router, "lan0", &node, "eth0", LAN.interface(place_on_lan(number)));
        if self.two_uplinks {
            self.plug(router, "lan1", &node, "eth1", SECOND_LAN.interface(place_on_lan(number)));
        }

        let mut lines = Vec::from(default_routes(router.ips(), ""));
        let peers = Vec::from_iter(self.node_numbers().filter(|&peer| peer != number));
        match self.shape {
            Shape::Overlay => drop(node.sh(&tunnels::vxlan(number, &peers))),
            Shape::Calico => drop(node.sh(&tunnels::ipip(number, &peers))),
            _ => lines.extend(peers.iter().flat_map(|&peer| self.route_to_pods(peer))),
        }
        if self.shape == Shape::Vpc {
            self.plug(router, "lan0", &node, "eth1", LAN.interface(vpc::second_card(number)));
            vpc::route_by_card(router, &node, number, &peers);
        }
        let mut daemons = Vec::new();
        if self.shape.is_bridged() {
            daemons = switch::create(&node, self.shape, number);
            lines.extend(addresses("cni0", node_pod_range(number).interface(GATEWAY)));
            assert!(
                std::path::Path::new("/proc/sys/net/bridge").exists(),
                "bridged labs need `modprobe br_netfilter`, which also affects this machine's bridges"
            );
            // Kubernetes requires these of a bridge. The other switches work without netfilter.
            let is_filtered =
                if matches!(self.shape, Shape::Bridge | Shape::Overlay) { "1" } else { "0" };
            node.sysctls(&[
                ("bridge/bridge-nf-call-iptables", is_filtered),
                ("bridge/bridge-nf-call-ip6tables", is_filtered),
            ]);
        }
        node.configure(&lines.join("\n"));
        if self.has_rules {
            rules::install(&node, self.shape, number);
        }
        (node, daemons)
    }

    /// A pod with the address at `place` in its node's range, behind the node's `device`.
    pub fn pod(&self, node: &Host, number: u8, name: &str, place: u32, device: &str) -> Host {
        let range = self.pod_range(number);
        let pod = Host::new(name, range.nth(place), Some(node));
        let alone = pod.ips().map(IpNet::from);
        let mut outer = Vec::from(veth(device, &pod, "eth0", self.shape.pod_mtu()));
        let mut inner = vec!["link set lo up".to_owned(), "link set eth0 up".to_owned()];
        if self.shape.is_bridged() {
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
        if self.shape.is_bridged() {
            switch::plug(node, self.shape, device);
        }
        pod.configure(&inner.join("\n"));
        self.set_offloads([(node, device), (&pod, "eth0")]);
        pod
    }

    fn node_numbers(&self) -> impl Iterator<Item = u8> + use<> {
        1..=self.nodes
    }

    fn route_to_pods(&self, node: u8) -> [String; 2] {
        let via = if self.shape == Shape::Vpc {
            vpc::next_hop_to_pods(node)
        } else {
            LAN.nth(place_on_lan(node))
        };
        routes(self.pod_range(node), via, "")
    }

    fn outer_lan(&self) -> (&'static str, Dual<IpNet>) {
        if self.two_uplinks { ("lan1", SECOND_LAN) } else { ("lan0", LAN) }
    }

    fn plug(&self, router: &Host, bridge: &str, host: &Host, device: &str, ips: Dual<IpNet>) {
        let port = format!("{}-{device}", host.name());
        if self.cables == Cables::Virtio && port == "node-a-eth0" {
            lend_cards([(router, &port), (host, device)]);
        } else {
            router.configure(&veth(&port, host, device, 1500).join("\n"));
        }
        router.configure(&format!("link set {port} up master {bridge}"));
        let addresses = addresses(device, ips).join("\n");
        host.configure(&format!("link set lo up\nlink set {device} up\n{addresses}"));
        self.set_offloads([(router, &port), (host, device)]);
        if self.cables != Cables::Veth && host.name().starts_with("node-") {
            router.sh(&format!("ethtool -K {port} tx off gro on"));
        }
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

/// The two are wired to each other, and to nothing else.
fn lend_cards(ends: [(&Host, &str); 2]) {
    let run = |script: &str| succeed(Command::new("sh").args(["-ec", script])).expect(script);
    for (number, (host, name)) in (1..).zip(ends) {
        // No real machine has these addresses, so no card of one is ever taken.
        let file = format!("grep -l 02:6b:65:70:ff:0{number} /sys/class/net/*/address");
        let card = format!("$(basename $(dirname $({file})))");
        run(&format!(
            "modprobe virtio_net; {file}; ip link set {card} netns {} name {name}",
            host.pid()
        ));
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
