//! Sharing a node with other software: policy, masquerade, caches, announcers and TC programs.

use ipnet::IpNet;
use tests::{
    ECHO_PORT, Echo, Family, Lab, Outcome,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE, Shape, concurrently,
    held::Held,
    offload, wait_until,
};

use crate::netfilter::dials::protocols_and_families;

const TOOLS: [(Family, &str); 2] = [(Family::V4, "iptables -w"), (Family::V6, "ip6tables -w")];

/// The rules know only pod addresses and the backend's port, and drop whatever else is forwarded.
#[test]
fn a_network_policy_sees_backends_in_both_directions_and_is_enforced() {
    for (shape, mode) in [(Shape::Routed, "all"), (Shape::Routed, "off"), (Shape::Bridge, "off")] {
        let proxy = Proxy::agent().flag(format!("--socket-lb={mode}"));
        let lab = Lab::builder().shape(shape).proxy(proxy).start();
        let [a, b] = lab.two_nodes();
        let [allowed, denied, local] = ["allowed", "denied", "local"].map(|name| a.pod(name));
        let backends = [local, b.pod("remote")];
        let services = backends
            .each_ref()
            .map(|pod| lab.service(pod.name()).with_node_port().endpoints([pod.endpoint()]));
        lab.apply_all(&services);
        lab.settle();
        for (family, tool) in TOOLS {
            let (denied, [local, remote]) =
                (denied.ip(family), backends.each_ref().map(|pod| pod.ip(family)));
            a.sh(&format!(
                "{tool} -A FORWARD -p icmpv6 -j ACCEPT
                 {tool} -A FORWARD -m conntrack --ctstate INVALID -j DROP
                 {tool} -A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
                 {tool} -A FORWARD -s {denied} -j DROP
                 {tool} -A FORWARD -d {local},{remote} -p tcp --dport {ECHO_PORT} -j ACCEPT
                 {tool} -A FORWARD -d {local},{remote} -p udp --dport {ECHO_PORT} -j ACCEPT
                 {tool} -A FORWARD -j DROP"
            ));
        }
        let cases = services
            .iter()
            .flat_map(|service| protocols_and_families().map(move |dial| (service, dial)));
        concurrently(usize::MAX, cases, |(service, (protocol, family))| {
            let frontends = [service.cluster_ip(family), service.node_port(a.ip(family))];
            for (client, to) in
                [&*allowed, lab.outside()].into_iter().flat_map(|it| frontends.map(|to| (it, to)))
            {
                let mut held = Held::connected(client, protocol, to);
                assert_eq!(held.answer().unwrap().backend, service.name);
                offload::use_until_offloaded(a, [&mut held]);
            }
            for to in frontends {
                assert_eq!(denied.probe(protocol, to, SILENCE), Outcome::Dropped, "{shape:?} {to}");
            }
        });
    }
}

/// Under conntrack's engine the cache's own rules decide, as they do with kube-proxy.
#[test]
fn a_node_local_cache_gets_the_queries_for_a_cluster_ip_from_the_own_table() {
    let lab = Lab::builder().nodes(1).proxy(Proxy::own_table()).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let dns = lab.service("dns").endpoints([server.endpoint()]);
    lab.apply(&dns);
    lab.settle();
    let expect = |backend: &str| {
        for (host, (protocol, family)) in [&*client, node]
            .into_iter()
            .flat_map(|it| protocols_and_families().map(move |dial| (it, dial)))
        {
            let to = dns.cluster_ip(family);
            wait_until(&format!("{backend} to answer {to}"), || {
                host.wait_for_answer(protocol, to).backend == backend
            });
        }
    };
    let assign = |verb: &str| {
        let lines = Family::BOTH
            .map(|f| format!("address {verb} {} dev lo", IpNet::from(dns.cluster_ip(f).ip())));
        node.configure(&lines.join("\n"));
    };
    node.sysctls(&[("ipv6/ip_nonlocal_bind", "1")]);
    assign("add");
    let _cache: Vec<_> = protocols_and_families()
        .map(|(protocol, f)| Echo::start(node, "cache", protocol, dns.cluster_ip(f)))
        .collect();
    expect("cache");
    assign("del");
    expect("server");

    let excluded = dns.cluster_ip(Family::V4);
    node.start(&Proxy::agent().flag(format!("--exclude-cidrs={}", IpNet::from(excluded.ip()))));
    assert_eq!(client.probe(Udp, excluded, SILENCE), Outcome::Dropped);
    assert_eq!(client.ask(Udp, dns.cluster_ip(Family::V6)).backend, "server");
}

#[test]
fn flows_and_host_sockets_never_take_each_others_answers() {
    let lab = Lab::builder().no_proxy().start();
    let [a, b] = lab.two_nodes();
    let server = b.pod("server");
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);
    let direct = |family| server.ips().at(family, ECHO_PORT);
    // These sockets are older than the agent, and hold three of its six ports.
    let older = |(protocol, family)| {
        (20000..20003).map(move |port| a.connect_from(port, protocol, direct(family)))
    };
    let mut connections: Vec<_> = protocols_and_families().flat_map(older).collect();
    a.start(&Proxy::own_table().flag("--snat-port-range=20000-20005"));

    for (protocol, family) in protocols_and_families() {
        for _ in 0..2 {
            let mut flow = lab.outside().connect(protocol, web.node_port(a.ip(family))).unwrap();
            assert!(flow.ping().unwrap().source.port() >= 20003);
            connections.push(flow);
        }
        // And this one takes the very port that a flow is using towards the same backend.
        let taken = connections.last_mut().unwrap().ping().unwrap().source.port();
        connections.push(a.connect_from(taken, protocol, direct(family)));
        connections.last_mut().unwrap().ping().unwrap();
    }
    for (number, connection) in connections.iter_mut().enumerate() {
        connection.exchange(format!("connection {number}").as_bytes()).unwrap();
    }
}

/// Unless it is told to pick at random, netfilter's masquerade keeps a pod's source port.
#[test]
fn a_masqueraded_pod_may_use_the_number_of_a_node_port() {
    [Proxy::agent(), Proxy::own_table()].into_iter().for_each(masquerade_from_a_node_port);
}

fn masquerade_from_a_node_port(proxy: Proxy) {
    let lab = Lab::builder().nodes(1).proxy(proxy).start();
    let a = &lab.nodes()[0];
    let (client, server) = (a.pod("client"), a.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();
    for (family, tool) in TOOLS {
        let (outside, node_port) =
            (lab.outside().ips().at(family, ECHO_PORT), web.node_port(a.ip(family)));
        a.sh(&format!(
            "{tool} -t nat -I POSTROUTING -s {} -d {} -j MASQUERADE",
            client.ip(family),
            outside.ip()
        ));
        for protocol in [Tcp, Udp] {
            let answer = client.connect_from(node_port.port(), protocol, outside).ping().unwrap();
            assert_eq!((&*answer.backend, answer.source), ("outside", node_port));
        }
    }
}

/// As MetalLB and kube-vip move it.
#[test]
fn a_virtual_address_is_served_wherever_it_moves() {
    let lab = Lab::builder().start();
    let [a, b] = lab.two_nodes();
    let pods = [a.pod("on-a"), b.pod("on-b")];
    let web = lab
        .service("web")
        .exposed()
        .external_local()
        .endpoints(pods.iter().map(|pod| pod.endpoint()));
    lab.apply(&web);
    lab.settle();
    for family in Family::BOTH {
        let frontend = web.load_balancer(family);
        let address = IpNet::from(frontend.ip());
        lab.outside().configure(&format!("route add {address} dev eth0"));
        for (node, pod) in [a, b].into_iter().zip(&pods) {
            let flag = if family == Family::V6 { "nodad" } else { "" };
            node.configure(&format!("address add {address} dev eth0 {flag}"));
            lab.outside().configure(&format!("neigh flush to {address}"));
            for (protocol, to) in [Tcp, Udp]
                .into_iter()
                .flat_map(|it| [(it, frontend), (it, web.node_port(frontend.ip()))])
            {
                assert_eq!(lab.outside().wait_for_answer(protocol, to).backend, pod.name());
            }
            node.configure(&format!("address del {address} dev eth0"));
        }
    }
}

#[test]
fn other_tc_programs_still_run_and_see_the_backend() {
    let lab = Lab::builder().nodes(1).proxy(Proxy::own_table().flag("--socket-lb=off")).start();
    let node = &lab.nodes()[0];
    let [client, open, barred] = ["client", "open", "barred"].map(|name| node.pod(name));
    let services = [&open, &barred].map(|pod| lab.service(pod.name()).endpoints([pod.endpoint()]));
    lab.apply_all(&services);
    lab.settle();

    let std::net::IpAddr::V4(barred) = barred.ip(Family::V4) else { unreachable!() };
    let drops_barred = format!("4,32 0 0 30,21 0 1 {},6 0 0 2,6 0 0 0", barred.to_bits());
    node.sh(&format!(
        "tc qdisc replace dev {0} clsact
         tc filter add dev {0} ingress protocol ip bpf bytecode '{drops_barred}' direct-action",
        client.device()
    ));
    assert_eq!(client.ask(Tcp, services[0].cluster_ip(Family::V4)).backend, "open");
    assert_eq!(client.probe(Tcp, services[1].cluster_ip(Family::V4), SILENCE), Outcome::Dropped);
}
