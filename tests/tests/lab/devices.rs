//! Devices and paths other than a plain Ethernet uplink.

use std::net::SocketAddr;

use ipnet::IpNet;
use tests::{
    Family, Host, Lab, Outcome, PATIENCE, Pod,
    Protocol::{Tcp, Udp},
    Proxy, Service, TunLink,
    addresses::{LAN, SECOND_LAN, SERVICE_RANGE},
};

/// A Service with a backend on `node-a`, one with a backend on `node-b`, and one with none.
struct Targets {
    served: [Service; 2],
    empty: Service,
    pods: [Pod; 2],
}

impl Targets {
    fn new(lab: &Lab) -> Self {
        let [a, b] = lab.two_nodes();
        let pods = [a.pod("local"), b.pod("remote")];
        let service = |name: &str| lab.service(name).with_node_port();
        let served = pods.each_ref().map(|pod| service(pod.name()).endpoints([pod.endpoint()]));
        let empty = service("empty");
        lab.apply_all(served.iter().chain([&empty]));
        lab.settle();
        Self { served, empty, pods }
    }

    fn check(&self, client: &Host, frontend: impl Fn(&Service, Family) -> SocketAddr) {
        for family in Family::BOTH {
            for service in &self.served {
                let to = frontend(service, family);
                for protocol in [Tcp, Udp] {
                    assert_eq!(client.wait_for_answer(protocol, to).backend, service.name);
                }
                client.connect(Tcp, to).unwrap().exchange(&[7; 30_000]).unwrap();
            }
            for protocol in [Tcp, Udp] {
                let to = frontend(&self.empty, family);
                assert_eq!(
                    client.probe(protocol, to, PATIENCE),
                    Outcome::Refused,
                    "{protocol} {to}"
                );
            }
        }
    }
}

fn assign(host: &Host, device: &str, ips: tests::Dual<IpNet>) {
    host.configure(&format!(
        "address add {} dev {device}\naddress add {} dev {device} nodad",
        ips.v4, ips.v6
    ));
}

/// Also the node's own way to Services leads into the tunnel, as with a VPN's default route.
#[test]
fn a_device_without_ethernet_headers_is_served_each_time_it_appears() {
    let lab = Lab::builder().strict_rp_filter().start();
    let (node, targets) = (&lab.nodes()[0], Targets::new(&lab));
    let packets_only = Proxy::agent().flag("--socket-lb=off");
    for proxy in [packets_only.clone(), packets_only.flag("--fast-path")] {
        node.start(&proxy);
        let _link = TunLink::new([node, lab.outside()], "vpn0");
        assign(node, "vpn0", SECOND_LAN.interface(1));
        assign(lab.outside(), "vpn0", SECOND_LAN.interface(2));
        node.configure(
            &SERVICE_RANGE.both().map(|range| format!("route add {range} dev vpn0")).join("\n"),
        );
        targets.check(lab.outside(), |service, family| {
            service.node_port(SECOND_LAN.nth(1).get(family))
        });
        targets.check(node, Service::cluster_ip);
    }
}

/// Moves `node-a`'s addresses and routes from `eth0` to a device that `stack` builds on it.
fn check_uplink(lab: &Lab, stack: &str) {
    let (node, targets) = (&lab.nodes()[0], Targets::new(lab));
    let routes =
        node.sh("ip -4 route show dev eth0 proto boot; ip -6 route show dev eth0 proto boot");
    node.configure(&format!("address flush dev eth0 scope global\n{stack}\nlink set uplink up"));
    assign(
        node,
        "uplink",
        node.ips().map(|ip| IpNet::new(ip, LAN.get(Family::of(ip)).prefix_len()).unwrap()),
    );
    for route in routes.lines() {
        let (family, route) =
            (if route.contains(':') { 6 } else { 4 }, route.replace(" pref medium", ""));
        node.sh(&format!("ip -{family} route replace {route} dev uplink"));
    }
    for host in [lab.outside(), lab.router(), node, &lab.nodes()[1]] {
        host.configure("neigh flush all");
    }
    targets.check(node, Service::cluster_ip);
    targets.check(lab.outside(), |service, family| service.node_port(node.ip(family)));
}

#[test]
fn a_node_whose_address_is_on_a_bridge_is_served() {
    let lab = Lab::builder().proxy(Proxy::agent().flag("--socket-lb=off")).start();
    check_uplink(
        &lab,
        "link add uplink address 02:00:00:00:09:01 type bridge mcast_snooping 0\nlink set eth0 master uplink",
    );
}

mod vm_only {
    use super::*;

    /// Without TCX, a device with an `ingress` qdisc cannot take the programs.
    #[test]
    #[ignore = "needs a kernel older than 6.6: run `cargo xtask vm`"]
    fn a_device_that_refuses_the_programs_stops_no_other() {
        let lab = Lab::builder().nodes(1).no_proxy().start();
        let node = &lab.nodes()[0];
        let (shaped, server) = (node.pod("shaped"), node.pod("server"));
        node.sh(&format!("tc qdisc add dev {} ingress", shaped.device()));
        let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
        lab.apply(&web);
        node.start(&Proxy::agent().flag("--socket-lb=off"));
        assert_eq!(lab.outside().ask(Tcp, web.node_port(node.ip(Family::V4))).backend, "server");

        let has_tcx = crate::attachments::has_tcx(node);
        assert_eq!(node.log().contains("its `ingress` qdisc"), !has_tcx, "{}", node.log());
    }

    #[test]
    #[ignore = "needs bond and VLAN devices: run `cargo xtask vm`"]
    fn a_node_whose_address_is_on_a_vlan_over_a_bond_is_served() {
        let lab = Lab::builder().proxy(Proxy::agent().flag("--socket-lb=off")).start();
        // The switch takes the tag off; the node's untagged traffic passes until the move.
        lab.router()
            .configure("link add link node-a-eth0 name trunk up master lan0 type vlan id 7");
        check_uplink(
            &lab,
            "link add bond0 type bond mode active-backup
             link set eth0 down
             link set eth0 master bond0
             link set bond0 up
             link add link bond0 name uplink type vlan id 7",
        );
    }
}

/// The ends agree on a large segment size, so only ICMP errors can get the data through.
#[test]
fn senders_learn_a_narrow_path_through_the_translation() {
    let lab = Lab::builder().start();
    let ([a, _], targets) = (lab.two_nodes(), Targets::new(&lab));
    let (router, outside) = (lab.router(), lab.outside());
    router.sysctls(&[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")]);
    for family in Family::BOTH {
        // Requests take a route that allows 1300 bytes.
        let (remote, via) = (targets.pods[1].ip(family), lab.nodes()[1].ip(family));
        a.configure(&format!("route add {remote} via {via} mtu lock 1300"));
        let frontend = targets.served[1].cluster_ip(family);
        outside.connect(Tcp, frontend).unwrap().exchange(&[7; 30_000]).unwrap();
        assert_learnt(outside, frontend, 1300);

        // Replies cross a router that allows 1280.
        let (client, gateway) = (outside.ip(family), router.ip(family));
        a.configure(&format!("route add {client} via {gateway}"));
        router.configure(&format!("route add {client} dev lan0 mtu lock 1280"));
        for (service, pod) in targets.served.iter().zip(&targets.pods) {
            let mut connection = outside.connect(Tcp, service.node_port(a.ip(family))).unwrap();
            assert_learnt(pod, connection.exchange(&[7; 30_000]).unwrap().source, 1280);
        }
    }
}

#[track_caller]
fn assert_learnt(host: &Host, peer: SocketAddr, mtu: u16) {
    let route = host.sh(&format!("ip route get {}", peer.ip()));
    assert!(route.contains(&format!("mtu {mtu}")), "{}: {route}", host.name());
}
