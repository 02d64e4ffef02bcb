//! Filter rules judge a flow before it has an entry.

use std::{io::Read, net::SocketAddr, time::Duration};

use ipnet::IpNet;
use socket2::{Domain, Type};
use tests::{
    Dual, ECHO_PORT, Family, Host, Lab, PATIENCE,
    Protocol::{Sctp, Tcp},
    Proxy, SILENCE,
    addresses::LAN,
    concurrently,
};

use super::{
    dials::{assert_refused, assert_served, assert_silent, begin, udp_socket},
    rules::{Rules, chain, entries, from, in_both, to},
    scene::Scene,
};
use crate::neighbours::cluster_ips;

with_proxies! {
    firewalls_and_policies_hold: kube_proxy, agent;
}

fn firewalls_and_policies_hold(proxy: Proxy) {
    Scene::open(Lab::builder().proxy(proxy)).run(cases![
        a_policy_that_labels_what_it_allows_admits_the_answers,
        two_ends_cannot_open_a_flow_through_a_policy_that_denies_all,
        syns_that_raw_drops_leave_no_entry,
        a_prerouting_rule_closes_an_sctp_node_port,
        a_service_without_endpoints_is_silent_behind_a_firewall,
        // Last, because the uplink stays on the bridge.
        a_prerouting_rule_closes_a_node_port_on_a_bridged_uplink,
    ]);
}

const CLOSE_NODE_PORTS: &str = "meta l4proto { tcp, udp, sctp } th dport 30000-32767 drop";

/// As kube-network-policies does. The client is isolated for ingress, and the backends for egress.
fn a_policy_that_labels_what_it_allows_admits_the_answers(scene: &Scene) {
    let rules = [
        "ct label 100 ct state established,related accept\n".into(),
        to(scene.pod(), "drop"),
        from(&scene.shop.local, "drop"),
        from(&scene.shop.remote, "drop"),
        "ct label set 100".into(),
    ];
    let policy = [chain("filter hook postrouting priority 95", &rules.concat())];
    let _rules = scene.lab.two_nodes().map(|node| Rules::load(node, &policy));
    let frontends = |service| [cluster_ips(service), scene.node_ports_of(service)].concat();
    assert_served(&scene.clients(), &[scene.local(), scene.remote()].map(frontends).concat());
}

/// If the client's dropped datagram left an entry, the pod's would count as the answer to it.
fn two_ends_cannot_open_a_flow_through_a_policy_that_denies_all(scene: &Scene) {
    let pod = &scene.shop.local;
    let service = scene.lab.service("isolated").with_node_port().external_local();
    let service = scene.add(service.target_port(7000).endpoints([pod.endpoint()]));
    let deny = "counter name seen drop";
    let rules =
        format!("ct state established,related accept\n{}{}", to(pod, deny), from(pod, deny));
    let rules = Rules::load(scene.node(), &[chain("filter hook forward priority 0", &rules)]);
    let mut sockets = Vec::new();
    for family in Family::BOTH {
        let server = udp_socket(pod, family, 7000, SILENCE);
        let node_port = service.node_port(scene.node().ip(family));
        for (host, to) in [(scene.pod(), service.cluster_ip(family)), (scene.outside(), node_port)]
        {
            let (client, seen) = (udp_socket(host, family, 0, SILENCE), rules.seen());
            client.send_to(b"first", to).unwrap();
            rules.wait_until_seen(seen + 1);
            server.send_to(b"answer", client.local_addr().unwrap()).unwrap();
            client.send_to(b"second", to).unwrap();
            sockets.push(client);
        }
        sockets.push(server);
    }
    let senders = concurrently(usize::MAX, &sockets, |it| it.recv_from(&mut [0; 16]).ok());
    assert!(senders.iter().all(Option::is_none), "datagrams passed: {senders:?}");
}

fn syns_that_raw_drops_leave_no_entry(scene: &Scene) {
    let service = scene.lab.service("flooded").with_node_port();
    let service = scene.add(service.endpoints([scene.shop.remote.endpoint()]));
    let port = service.ports[0].node_port;
    let rule = format!("tcp dport {port} counter name seen drop");
    let rules = Rules::load(scene.node(), &[chain("filter hook prerouting priority raw", &rule)]);
    for (to, _) in scene.node_ports_of(&service) {
        let seen = rules.seen();
        let _sockets = [(); 200].map(|()| begin(scene.outside(), Tcp, to));
        rules.wait_until_seen(seen + 200);
        let left = entries(scene.node(), Family::of(to.ip()), &format!("-p tcp --dport {port}"));
        assert_eq!(left.len(), 0, "entries for {to}");
    }
}

fn a_prerouting_rule_closes_an_sctp_node_port(scene: &Scene) {
    let pod = &scene.shop.local;
    let mut service = scene.lab.service("sctp").with_node_port().endpoints([pod.endpoint()]);
    service.ports.truncate(1);
    service.ports[0].protocol = Sctp;
    let node_ports = scene.node_ports_of(&scene.add(service));
    let arrivals = |port, timeout| {
        concurrently(2, &node_ports, |(to, _)| {
            init_arrives(scene.outside(), port, *to, pod, timeout)
        })
    };
    assert_eq!(arrivals(5000, PATIENCE), [true; 2]);
    let closed = chain("filter hook prerouting priority -140", CLOSE_NODE_PORTS);
    let _rules = Rules::load(scene.node(), &[closed]);
    assert_eq!(arrivals(5001, SILENCE), [false; 2]);
}

/// Sends an INIT from `port`. Raw sockets work also where the kernel has no SCTP.
fn init_arrives(client: &Host, port: u16, to: SocketAddr, pod: &Host, timeout: Duration) -> bool {
    // A raw socket reads IPv4's header, but not IPv6's.
    let (domain, header) =
        Dual { v4: (Domain::IPV4, 20), v6: (Domain::IPV6, 0) }.get(Family::of(to.ip()));
    let [sender, mut receiver] =
        [client, pod].map(|it| it.raw_socket(domain, Type::RAW, socket2::Protocol::SCTP).unwrap());
    let ports = |destination: u16| [port, destination].map(u16::to_be_bytes).concat();
    // The chunk's type and length, its tag, the window, the numbers of streams, and the first TSN.
    let init = [0x0100_0014_u32, 1, 0xffff, 0x0001_0001, 1].map(u32::to_be_bytes).concat();
    let mut packet = [ports(to.port()), vec![0; 8], init].concat();
    let checksum = crc32c(&packet);
    packet[8..12].copy_from_slice(&checksum.to_le_bytes());
    sender.send_to(&packet, &SocketAddr::new(to.ip(), 0).into()).unwrap();
    receiver.set_read_timeout(Some(timeout)).unwrap();
    let mut arrived = [0; 128];
    receiver.read(&mut arrived).is_ok() && arrived[header + 2..][..2] == ECHO_PORT.to_be_bytes()
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

fn a_service_without_endpoints_is_silent_behind_a_firewall(scene: &Scene) {
    let service = scene.add(scene.lab.service("empty").with_node_port());
    let frontends = [cluster_ips(&service), scene.node_ports_of(&service)].concat();
    let rules = in_both(|ip, f| format!("{ip} daddr {} drop", service.cluster_ip(f).ip()));
    let chains = ["prerouting", "output"].map(|hook| {
        chain(&format!("filter hook {hook} priority -140"), &(rules.clone() + CLOSE_NODE_PORTS))
    });
    let rules = Rules::load(scene.node(), &chains);
    assert_silent(&scene.clients(), &frontends);
    drop(rules);
    assert_refused(&[scene.outside()], &scene.node_ports_of(&service));
}

fn a_prerouting_rule_closes_a_node_port_on_a_bridged_uplink(scene: &Scene) {
    let [a, b] = scene.lab.two_nodes();
    let move_to_bridge = |family| {
        let address = IpNet::new_assert(a.ip(family), LAN.get(family).prefix_len());
        format!(
            "address add {address} dev uplink\nroute add default via {}\nroute add {} via {}\n",
            scene.lab.router().ip(family),
            b.pod_range().get(family),
            b.ip(family),
        )
    };
    a.sh("ip route flush dev eth0 proto boot; ip -6 route flush dev eth0 proto boot");
    a.configure(&format!(
        "address flush dev eth0 scope global
         link add uplink up type bridge mcast_snooping 0
         link set eth0 master uplink\n{}",
        Family::BOTH.map(move_to_bridge).concat()
    ));
    a.sysctls(&[("bridge/bridge-nf-call-iptables", "1"), ("bridge/bridge-nf-call-ip6tables", "1")]);
    for (to, backend) in scene.node_ports_of(scene.local()) {
        assert_eq!(scene.outside().wait_for_answer(Tcp, to).backend, backend);
    }
    let _rules = Rules::load(a, &[chain("filter hook prerouting priority -140", CLOSE_NODE_PORTS)]);
    assert_silent(&[scene.outside()], &scene.node_ports());
}
