//! Addresses that a node has beside its own.

use std::net::SocketAddr;

use ipnet::IpNet;
use serde_json::json;
use tests::{
    Daemon, ECHO_PORT, Echo, Endpoint, Family, Lab, Protocol, Proxy, Software,
    addresses::{EXTERNAL_IP_RANGE, LAN, SECOND_LAN},
};

use super::{Shop, assert_served, target};

cases! {
    a_masquerade_takes_the_address_beside_its_backend: kube_proxy, agent, own_table;
    whatever_the_kernel_takes_for_local_is_served: kube_proxy, agent, own_table;
    a_backend_that_is_a_frontend_is_balanced_once: kube_proxy, agent;
}

/// The uplink has a second subnet, and the backend there might know no other.
fn a_masquerade_takes_the_address_beside_its_backend(proxy: Proxy) {
    let lab = Lab::builder().proxy(proxy).start();
    let [a, b] = lab.two_nodes();
    let (near, far) = (SECOND_LAN.nth(1), SECOND_LAN.nth(2));
    let add = |ip: IpNet| {
        format!("address add {ip} dev eth0 {}", if ip.addr().is_ipv6() { "nodad" } else { "" })
    };
    a.configure(&SECOND_LAN.interface(1).both().map(add).join("\n"));
    b.configure(&SECOND_LAN.interface(2).both().map(add).join("\n"));
    let _echoes = [Protocol::Tcp, Protocol::Udp].map(|protocol| {
        Family::BOTH.map(|family| Echo::start(b, "far", protocol, far.at(family, ECHO_PORT)))
    });
    let service = lab.service("far").with_node_port().endpoints([Endpoint::new(far)]);
    lab.apply(&service);
    lab.settle();
    for (client, family) in
        [lab.outside(), a].into_iter().flat_map(|it| Family::BOTH.map(|f| (it, f)))
    {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            let answer = client.wait_for_answer(protocol, service.node_port(a.ip(family)));
            assert_eq!(answer.source.ip(), near.get(family), "{protocol} from {}", client.name());
        }
    }
}

/// keepalived's address on a macvlan, and a range that only a route makes local.
fn whatever_the_kernel_takes_for_local_is_served(proxy: Proxy) {
    let lab = Lab::builder().proxy(proxy).start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    let (floating, routed) = (LAN.nth(200), EXTERNAL_IP_RANGE.nth(4000));
    let instance = |id, ip| {
        format!(
            "vrrp_instance lab{id} {{\n state MASTER\n interface eth0\n virtual_router_id {id}\n priority 255
             advert_int 0.1\n use_vmac\n virtual_ipaddress {{\n {ip}\n }}\n}}\n"
        )
    };
    let instances = instance(4, floating.v4) + &instance(6, floating.v6);
    node.write("/run/keepalived.conf", format!("global_defs {{\n vrrp_version 3\n}}\n{instances}"));
    Software::Keepalived.install_on(node);
    let arguments = [
        "--dont-fork",
        "--log-console",
        "--no-syslog",
        "--vrrp",
        "--use-file=/run/keepalived.conf",
    ];
    let _keepalived =
        Daemon::spawn("keepalived", node.command("/usr/sbin/keepalived").args(arguments));
    let range = |ip| IpNet::new(ip, IpNet::from(ip).max_prefix_len() - 4).unwrap().trunc();
    node.configure(
        &routed.both().map(|ip| format!("route add local {} dev lo", range(ip))).join("\n"),
    );

    for ips in [floating, routed] {
        let node_ports = shop.targets(|service, family| service.node_port(ips.get(family)));
        node_ports
            .iter()
            .for_each(|(to, _)| drop(lab.outside().wait_for_answer(Protocol::Udp, *to)));
        assert_served(lab.outside(), &node_ports);
        assert_served(&shop.client, &node_ports);
    }
    let neighbour = lab.outside().sh(&format!("ip neigh show {}", floating.v4));
    assert!(neighbour.contains("00:00:5e:00:01:04"), "the macvlan is not in use: {neighbour}");
    tests::offload::assert_used(&lab.nodes()[0]);
}

/// hostNetwork backends on the Service's own port, whose nodes are its load balancer.
fn a_backend_that_is_a_frontend_is_balanced_once(proxy: Proxy) {
    let lab = Lab::builder().proxy(proxy).start();
    let [a, b] = lab.two_nodes();
    let client = a.pod("client");
    let mut service =
        lab.service("node-a").exposed().internal_local().endpoints([a.endpoint(), b.endpoint()]);
    service.ports.iter_mut().for_each(|port| port.port = ECHO_PORT);
    let mut objects = service.objects();
    let ingress =
        [a, b].map(|node| node.ips().both().map(|ip| json!({ "ip": ip, "ipMode": "VIP" })));
    objects.last_mut().unwrap()["status"]["loadBalancer"]["ingress"] = ingress.concat().into();
    objects.iter().for_each(|object| lab.apply_object(object));
    lab.settle();
    for family in Family::BOTH {
        let to: SocketAddr = service.cluster_ip(family);
        assert_served(&client, &vec![target(&service, to); 10]);
        assert_eq!(client.ask(Protocol::Tcp, to).source.ip(), client.ip(family));
    }
}
