//! Other software's NAT rules, and routes that go by the masquerade mark.

use std::net::IpAddr;

use ipnet::IpNet;
use tests::{ECHO_PORT, Echo, Family, Lab, PATIENCE, Proxy, ServicePort};

use super::{
    dials::{Dial, assert_each, assert_served, assert_silent, protocols_and_families},
    rules::{Rules, chain, from, in_both},
    scene::{Scene, answering_as},
    tags::a_pod_that_sets_tc_index_keeps_its_services,
};
use crate::neighbours::{Target, cluster_ips};

with_proxies! {
    other_nat_rules_and_marks_apply: kube_proxy, agent;
}

fn other_nat_rules_and_marks_apply(proxy: Proxy) {
    Scene::open(Lab::builder().proxy(proxy)).run(cases![
        an_earlier_nat_chain_translates_a_frontend,
        an_earlier_nat_chain_drops_a_frontend,
        an_snat_rule_for_one_pod_applies,
        an_appended_snat_rule_comes_after_the_masquerade,
        a_node_local_cache_gets_only_what_its_rules_exempt,
        a_pod_that_sets_tc_index_keeps_its_services,
        routes_by_the_masquerade_mark_keep_hairpins_on_the_node,
        // Last, because the flag stays.
        another_masquerade_bit_replaces_the_default,
    ]);
}

/// Rules for the remote Service's ClusterIPs, in nat chains just ahead of any proxy's.
fn before_the_proxy(scene: &Scene, action: impl Fn(&str, Family) -> String) -> Rules<'_> {
    let rules = in_both(|ip, family| {
        let frontend = scene.remote().cluster_ip(family).ip();
        format!("{ip} daddr {frontend} meta l4proto {{ tcp, udp }} {}", action(ip, family))
    });
    let hooks = ["prerouting", "output"];
    Rules::load(
        scene.node(),
        &hooks.map(|it| chain(&format!("nat hook {it} priority -110"), &rules)),
    )
}

fn an_earlier_nat_chain_translates_a_frontend(scene: &Scene) {
    let pod = scene.shop.local.ips();
    let _rules = before_the_proxy(scene, |ip, f| format!("dnat {ip} to {}", pod.at(f, ECHO_PORT)));
    assert_served(&scene.clients(), &cluster_ips(&answering_as("local", scene.remote().clone())));
}

fn an_earlier_nat_chain_drops_a_frontend(scene: &Scene) {
    let _rules = before_the_proxy(scene, |_, _| "drop".into());
    assert_silent(&scene.clients(), &cluster_ips(scene.remote()));
}

fn source_is(dial: &Dial, ip: IpAddr) -> bool {
    dial.is_served() && dial.answer().is_some_and(|answer| answer.source.ip() == ip)
}

/// As an egress gateway or a mesh has. It also comes before the masquerade of a NodePort.
fn an_snat_rule_for_one_pod_applies(scene: &Scene) {
    let gateway = scene.node().pod_range().nth(1);
    let rules = in_both(|ip, f| {
        format!("{ip} saddr {} snat {ip} to {}", scene.pod().ip(f), gateway.get(f))
    });
    let _rules = Rules::load(scene.node(), &[chain("nat hook postrouting priority 90", &rules)]);
    let targets = [cluster_ips(scene.remote()), scene.node_ports_of(scene.remote())].concat();
    assert_each(&[scene.pod()], &targets, PATIENCE, "from the rule's address", |dial| {
        source_is(dial, gateway.get(dial.family()))
    });
}

fn an_appended_snat_rule_comes_after_the_masquerade(scene: &Scene) {
    let (node, gateway) = (scene.node(), scene.node().pod_range().nth(1).v4);
    let rule = format!("POSTROUTING -s {} -j SNAT --to {gateway}", scene.outside().ip(Family::V4));
    node.sh(&format!("iptables -w -t nat -A {rule}"));
    let targets = &scene.node_ports_of(scene.remote())[..1];
    assert_each(&[scene.outside()], targets, PATIENCE, "masqueraded", |dial| {
        source_is(dial, node.ip(Family::V4))
    });
    node.sh(&format!("iptables -w -t nat -D {rule}"));
}

/// NodeLocal DNSCache assigns the ClusterIP to the node, and exempts port 53 from conntrack.
fn a_node_local_cache_gets_only_what_its_rules_exempt(scene: &Scene) {
    let node = scene.node();
    let mut dns = scene.lab.service("dns").endpoints([scene.shop.remote.endpoint()]);
    let both_ports = |old: &ServicePort| {
        [53, 9153].map(|port| ServicePort {
            name: format!("{}-{port}", old.name),
            port,
            ..old.clone()
        })
    };
    dns.ports = dns.ports.iter().flat_map(both_ports).collect();
    let ips = Family::BOTH.map(|family| dns.cluster_ip(family).ip());
    node.configure(&ips.map(|ip| format!("address add {} dev lo\n", IpNet::from(ip))).concat());
    let dns = scene.add(dns);
    node.sysctls(&[("ipv6/ip_nonlocal_bind", "1")]);
    let _cache: Vec<_> = protocols_and_families()
        .map(|(protocol, family)| Echo::start(node, "cache", protocol, dns.cluster_ip(family)))
        .collect();
    let targets = |on_port_53: &str| -> Vec<Target> {
        let ports =
            |ip| [((ip, 53).into(), on_port_53.into()), ((ip, 9153).into(), "remote".into())];
        ips.map(ports).concat()
    };
    let exempt = in_both(|ip, family| {
        let (cache, l4) = (dns.cluster_ip(family).ip(), "meta l4proto { tcp, udp }");
        format!(
            "{ip} daddr {cache} {l4} th dport 53 notrack
             {ip} saddr {cache} {l4} th sport 53 notrack"
        )
    });
    let hooks = ["prerouting", "output"];
    let chains = hooks.map(|hook| chain(&format!("filter hook {hook} priority raw"), &exempt));
    assert_served(&[scene.pod(), node], &targets("remote"));
    let _rules = Rules::load(node, &chains);
    assert_served(&[scene.pod(), node], &targets("cache"));
}

fn routes_by_the_masquerade_mark_keep_hairpins_on_the_node(scene: &Scene) {
    assert_hairpins_have_mark(scene, 0x4000);
}

/// As GKE's intranode visibility does: what pods send leaves by the uplink, unless its flow has
/// the mark. The lab's router forwards nothing.
fn assert_hairpins_have_mark(scene: &Scene, mark: u32) {
    let (node, pod) = (scene.node(), &scene.shop.local);
    let service = scene.lab.service(&format!("hairpin-{mark}")).with_node_port();
    let service = answering_as("local", scene.add(service.endpoints([pod.endpoint()])));
    let chains = [
        chain("filter hook prerouting priority -150", "ct mark != 0 meta mark set ct mark"),
        chain(
            "filter hook postrouting priority -150",
            &format!("meta mark {mark} ct mark set {mark}"),
        ),
    ];
    let _rules = Rules::load(node, &chains);
    let route = |verb: &str| {
        for (version, router) in [4, 6].into_iter().zip(scene.lab.router().ips().both()) {
            node.sh(&format!("ip -{version} route replace default via {router} table 100"));
            for device in [pod.device(), scene.shop.client.device()] {
                let unmarked = format!("iif {device} fwmark 0/{mark}");
                node.sh(&format!("ip -{version} rule {verb} {unmarked} lookup 100"));
            }
        }
    };
    route("add");
    assert_served(&[pod], &cluster_ips(&service));
    assert_served(&[pod, scene.pod()], &scene.node_ports_of(&service));
    route("delete");
}

fn another_masquerade_bit_replaces_the_default(scene: &Scene) {
    let node = scene.node();
    node.start(&node.proxy().unwrap().flag("--iptables-masquerade-bit=5"));
    assert_hairpins_have_mark(scene, 1 << 5);
    // Other software may now use the default bit, and may ask for a masquerade by the new one.
    for (mark, source) in [(0x4000, scene.pod().ips()), (1 << 5, node.ips())] {
        let rules = from(scene.pod(), &format!("meta mark set {mark}"));
        let _rules = Rules::load(node, &[chain("filter hook prerouting priority -150", &rules)]);
        assert_each(&[scene.pod()], &cluster_ips(scene.remote()), PATIENCE, "from there", |dial| {
            source_is(dial, source.get(dial.family()))
        });
    }
}
