//! Rules that kube-proxy has left behind, for endpoints that have changed since.

use tests::{Family, KubeProxyMode, Lab, Proxy, Service, faults::inspect::metric, wait_until};

use super::{
    dials::{assert_refused, assert_served},
    scene::answering_as,
};
use crate::neighbours::{Target, target};

/// One node had each mode.
#[test]
fn stale_rules_of_kube_proxy_never_win() {
    let lab = Lab::builder().api_server().no_proxy().start();
    let [a, b] = lab.two_nodes();
    let (clients, old, new) = ([a.pod("client-a"), b.pod("client-b")], a.pod("old"), b.pod("new"));
    let service = |name| lab.service(name).exposed();
    let moved = service("moved").endpoints([old.endpoint()]);
    let (filled, emptied) = (service("filled"), service("emptied").endpoints([old.endpoint()]));
    lab.apply_all([&moved, &filled, &emptied]);
    a.spawn(&Proxy::oracle());
    b.start(
        &Proxy::kube_proxy(KubeProxyMode::Nftables).flag("--nodeport-addresses=0.0.0.0/0,::/0"),
    );
    a.wait_until_ready();
    lab.nodes().iter().for_each(tests::Node::kill);
    a.sh("iptables -t raw -A OUTPUT -d 127.0.0.0/8 -j CT --notrack");

    let [moved, filled] = [moved, filled].map(|service| service.endpoints([new.endpoint()]));
    let emptied = emptied.endpoints([]);
    lab.apply_all([&moved, &filled, &emptied]);
    let served = [moved, filled].map(|service| answering_as("new", service));
    let frontends = |service: &Service| -> Vec<Target> {
        let of_family = |f| {
            [
                service.cluster_ip(f),
                service.load_balancer(f),
                service.node_port(a.ip(f)),
                service.node_port(b.ip(f)),
            ]
        };
        Family::BOTH.map(of_family).concat().into_iter().map(|to| target(service, to)).collect()
    };
    let clients = [&*clients[0], &clients[1], lab.outside(), a, b];
    for proxy in [super::agent(), super::agent().flag("--socket-lb=all")] {
        lab.start_proxies(&proxy);
        lab.settle();
        served.iter().for_each(|service| assert_served(&clients, &frontends(service)));
        assert_refused(&clients, &frontends(&emptied));
    }
    for (node, listing) in [(a, "iptables-save"), (b, "nft list table ip kube-proxy")] {
        let stale = node.sh(listing).contains(&old.ips().v4.to_string());
        assert!(stale, "{} has no stale rules", node.name());
        wait_until("the problem", || {
            metric(node, r#"kube_ebpf_proxy_problems{work="kube_proxy_rules"}"#) == 1
        });
        assert!(
            node.health("/livez").unwrap().body.contains("kube-proxy's rules are on this node")
        );
    }
}
