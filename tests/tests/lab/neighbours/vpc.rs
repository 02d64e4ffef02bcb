//! AWS's VPC CNI. Like EKS, these labs give the proxy no range of the pods.

use tests::{
    Family, Lab,
    Protocol::{Tcp, Udp},
    Proxy, Service, Shape, offload, wait_until,
};

use super::{Shop, assert_served, policy_programs};

cases! {
    replies_leave_by_the_card_that_the_requests_came_by: kube_proxy, agent;
    policy_programs_see_one_connection: kube_proxy, agent;
}

fn start(proxy: Proxy) -> Lab {
    Lab::builder().shape(Shape::Vpc).proxy(proxy.without("--cluster-cidr")).start()
}

fn replies_leave_by_the_card_that_the_requests_came_by(proxy: Proxy) {
    let lab = start(proxy);
    let shop = Shop::open(&lab);
    assert_served(lab.outside(), &shop.node_ports(&lab));
    assert_served(&lab.nodes()[0], &shop.targets(Service::cluster_ip));
}

fn policy_programs_see_one_connection(proxy: Proxy) {
    let lab = start(proxy);
    let shop = Shop::open(&lab);
    policy_programs::attach(&lab.nodes()[0], &shop.client);
    assert_served(&shop.client, &shop.targets(Service::cluster_ip));
    let stray =
        shop.local.probe(Udp, shop.client.ips().at(Family::V4, tests::ECHO_PORT), tests::SILENCE);
    assert_eq!(stray, tests::Outcome::Dropped, "the policy is not in force");
    if lab.nodes()[0].proxy().is_some_and(|proxy| proxy.is_agent()) {
        let before = offload::packets(&lab.nodes()[0]);
        for (to, _) in shop.targets(Service::cluster_ip) {
            let mut connection = shop.client.connect(Tcp, to).unwrap();
            (0..50).for_each(|_| drop(connection.ping().unwrap()));
        }
        assert_eq!(offload::packets(&lab.nodes()[0]), before, "TCP has skipped the policy");
    }
}

/// Before Linux 6.6 their filters are added in front of ours, and end the chain.
#[test]
fn ours_run_before_later_policy_programs_on_every_kernel() {
    let lab = Lab::builder().shape(Shape::Vpc).nodes(1);
    let lab = lab
        .proxy(Proxy::agent().without("--cluster-cidr").flag("--iptables-sync-period=1h"))
        .start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let dns = lab.service("dns").endpoints([server.endpoint()]);
    lab.apply(&dns);
    lab.settle();
    policy_programs::attach(node, &client);
    wait_until("ours to run first", || {
        let filters = node.sh(&format!("tc filter show dev {} ingress", client.device()));
        filters.find("kep_ingress").is_none_or(|ours| Some(ours) < filters.find("policy-ingress"))
    });
    assert_eq!(client.wait_for_answer(Udp, dns.cluster_ip(Family::V4)).backend, "server");
}
