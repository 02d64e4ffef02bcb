//! Rules and settings that keep a shortcut off.

use std::net::SocketAddr;

use socket2::{Domain, Type};
use tests::{
    Connection, Daemon, ECHO_PORT, Family, Lab, Outcome,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE, Shape, offload, wait_until,
};

use super::{offloaded, talk, wait_until_off, wait_until_on};
use crate::{
    commands::{assert_row, json},
    firewall::warnings_of_check,
    neighbours::cluster_ips,
    netfilter::{
        dials::{assert_served, assert_silent},
        rules::{Rules, chain, entries, from, in_both},
        scene::Scene,
    },
    sockets::is_translated_at_connect,
};

const DROP_EVIL: &str = "meta l4proto udp @th,64,32 0x6576696c drop";

#[test]
fn rules_on_single_packets_see_them_all() {
    Scene::open(Lab::builder()).run(cases![
        a_new_payload_rule_holds_from_the_next_packet_on,
        each_kind_of_rule_keeps_the_offload_off,
        the_commands_and_a_metric_name_the_rule,
        accounting_counts_all_and_a_monitor_hears_of_the_cluster_ip,
        // Last, because these change the CNI's rules and the agent.
        an_invalid_datagram_wins_no_lease,
        only_the_operators_flag_outlasts_the_agent_or_a_rule,
    ]);
}

#[test]
fn rules_on_a_cluster_ip_apply_to_pods() {
    Scene::open(Lab::builder()).run(cases![
        a_dropped_cluster_ip_is_closed,
        a_pod_that_may_reach_only_services_is_served,
        a_legacy_rule_that_lasts_less_than_a_poll_is_forgotten,
        // Last, because the chains stay.
        deeply_nested_chains_are_analysed,
    ]);
}

#[test]
fn a_bridge_chain_sees_every_packet_between_two_pods() {
    let scene = Scene::open(Lab::builder().shape(Shape::Bridge));
    assert_holds_at_once(&scene, "bridge", "forward");
}

fn assert_holds_at_once(scene: &Scene, family: &str, hook: &str) {
    let (node, backend) = (scene.node(), scene.shop.local.ips().at(Family::V4, ECHO_PORT));
    for to in [scene.local().cluster_ip(Family::V4), backend] {
        let mut flow = super::use_until_offloaded(node, scene.pod().connect(Udp, to).unwrap());
        // On a busy node the agent may not run before the next packet.
        node.while_stopped(|| {
            node.sh(&format!(
                "nft 'table {family} wall {{ chain each {{ type filter hook {hook} priority 0; {DROP_EVIL}; }}; }}'"
            ));
            assert_drops_evil(&mut flow);
        });
        assert_drops_evil(&mut flow);
        node.sh(&format!("nft delete table {family} wall"));
    }
}

fn assert_drops_evil(flow: &mut Connection) {
    (0..100).for_each(|_| _ = flow.socket().send(b"evil").unwrap());
    // An echo of any of those would come first, and fail the comparison.
    talk(flow, 100);
}

fn a_new_payload_rule_holds_from_the_next_packet_on(scene: &Scene) {
    assert_holds_at_once(scene, "inet", "forward");
    assert_holds_at_once(
        scene,
        "netdev",
        &format!("ingress device {}", scene.shop.client.device()),
    );
}

fn each_kind_of_rule_keeps_the_offload_off(scene: &Scene) {
    let node = scene.node();
    let of_nft = [
        "meta length 1234 drop",
        "limit rate over 100000/second burst 10000 packets drop",
        "quota over 1000 mbytes drop",
        "meta hour \"01:00\" drop",
        "tcp flags urg drop",
        "counter name seen",
        "udp dport 9 log",
        "ct state vmap { new : accept, invalid : drop }\nnumgen random mod 1000000000 == 5 drop",
    ];
    let of_iptables = [
        "-m string --algo bm --string evil -j DROP",
        "-m length --length 1234 -j DROP",
        "-p udp -m limit --limit 10/second -j RETURN",
        "-m u32 --u32 0=1234 -j DROP",
    ];
    let assert_sees_all = |mut flow, cause: &str| {
        wait_until_off(node, "offload", cause);
        let before = offload::packets(node);
        talk(&mut flow, 100);
        assert_eq!(offload::packets(node), before, "{cause}");
    };
    for rule in of_nft {
        let flow = offloaded(scene, Udp);
        let _rules = Rules::load(node, &[chain("filter hook forward priority 0", rule)]);
        assert_sees_all(flow, "nft table inet neighbour");
    }
    for (rule, tool) in
        of_iptables.iter().flat_map(|it| [(it, "iptables-nft"), (it, "iptables-legacy")])
    {
        let flow = offloaded(scene, Udp);
        node.sh(&format!("{tool} -w -t mangle -A FORWARD {rule}"));
        assert_sees_all(flow, &format!("rule 1 of the chain FORWARD in {tool} table mangle"));
        node.sh(&format!("{tool} -w -t mangle -F"));
    }
}

fn the_commands_and_a_metric_name_the_rule(scene: &Scene) {
    const RULE: &str = "the rule with handle 4 of the chain filterhookpreroutingpriorityraw in nft table inet neighbour";
    let (node, to) = (scene.node(), scene.local().cluster_ip(Family::V4));
    let rule = format!("ip daddr {} meta length 1234 drop", to.ip());
    let _rules = Rules::load(node, &[chain("filter hook prerouting priority raw", &rule)]);
    for shortcut in ["offload", "socket_path"] {
        wait_until_off(node, shortcut, RULE);
        assert_row(&node.inspect("status"), &format!("{shortcut} off {RULE}"));
        assert_row(&node.inspect("check"), &format!("{shortcut} stays off because of {RULE}"));
        let series = format!(
            "kube_ebpf_proxy_shortcut_off{{shortcut=\"{shortcut}\",observer=\"{RULE}\"}} 1"
        );
        assert_row(&node.metrics().unwrap(), &series);
    }
    let answer = json(node, &format!("explain {to} --from {}", scene.pod().ip(Family::V4)));
    assert_eq!(
        (&answer["path"], &answer["offload"]["possible"]),
        (&"packet".into(), &false.into())
    );
    for message in [&answer["pathMessage"], &answer["offload"]["message"]] {
        assert_row(message.as_str().unwrap(), RULE);
    }
    assert_row(
        &warnings_of_check(node, "--offload=on").concat(),
        &format!("takes offload past {RULE}"),
    );
}

fn accounting_counts_all_and_a_monitor_hears_of_the_cluster_ip(scene: &Scene) {
    let (node, to) = (scene.node(), scene.local().cluster_ip(Family::V4));
    wait_until_on(node, "socket_path");
    let monitor = Daemon::spawn("conntrack", node.command("conntrack").args(["-E", "-e", "NEW"]));
    wait_until_off(node, "socket_path", "listens to conntrack's events");
    scene.pod().ask(Tcp, to);
    wait_until("an event with the ClusterIP", || {
        monitor.log().contains(&format!("dst={} ", to.ip()))
    });
    drop(monitor);

    node.sysctls(&[("netfilter/nf_conntrack_acct", "1")]);
    wait_until_off(node, "offload", "nf_conntrack_acct");
    talk(&mut scene.pod().connect_from(4000, Udp, to), 1020);
    let entry = entries(node, Family::V4, "-p udp --sport 4000").concat();
    node.sysctls(&[("netfilter/nf_conntrack_acct", "0")]);
    assert_eq!(entry.matches(" packets=1020 ").count(), 2, "{entry}");
}

fn an_invalid_datagram_wins_no_lease(scene: &Scene) {
    const PORT: u16 = 4001;
    let (node, to) = (scene.node(), scene.shop.local.ips().at(Family::V4, ECHO_PORT));
    node.sh("iptables -F");
    let _rules = Rules::load(node, &[chain("filter hook forward priority 0", "ct state new drop")]);
    let raw = scene.pod().raw_socket(Domain::IPV4, Type::RAW, socket2::Protocol::UDP).unwrap();
    let corrupt = [PORT, ECHO_PORT, 108, 0xdead].map(u16::to_be_bytes).concat();
    let before = offload::refusals(node, "conntrack");
    wait_until("a corrupt datagram to be refused a lease", || {
        let datagram = [&corrupt[..], &[0; 100]].concat();
        (0..50)
            .for_each(|_| _ = raw.send_to(&datagram, &SocketAddr::new(to.ip(), 0).into()).unwrap());
        offload::refusals(node, "conntrack") > before
    });
    let mut flow = scene.pod().connect_from(PORT, Udp, to);
    flow.socket().set_read_timeout(Some(SILENCE)).unwrap();
    assert_eq!(Outcome::from(flow.ping()), Outcome::Dropped);
}

fn only_the_operators_flag_outlasts_the_agent_or_a_rule(scene: &Scene) {
    let (node, to) = (scene.node(), scene.local().cluster_ip(Family::V4));
    wait_until_on(node, "socket_path");
    assert!(is_translated_at_connect(scene.pod(), to));
    node.kill();
    ["offload", "socket_path"]
        .iter()
        .for_each(|it| wait_until_off(node, it, "the lack of an agent"));
    let before = offload::packets(node);
    talk(&mut scene.pod().connect(Udp, to).unwrap(), 200);
    assert!(offload::packets(node) == before && !is_translated_at_connect(scene.pod(), to));

    let _rules =
        Rules::load(node, &[chain("filter hook prerouting priority raw", "counter name seen")]);
    node.start(&Proxy::agent().flag("--offload=on").flag("--socket-lb=all"));
    node.stop();
    offloaded(scene, Udp);
    assert!(is_translated_at_connect(scene.pod(), to));
}

fn a_dropped_cluster_ip_is_closed(scene: &Scene) {
    let drop = |selector: &str| {
        in_both(|ip, family| {
            format!(
                "{} {} drop",
                selector.replace("IP", ip),
                scene.remote().cluster_ip(family).ip()
            )
        })
    };
    for (hook, rules, client) in [
        ("prerouting priority raw", drop("IP daddr"), scene.pod()),
        ("forward priority 0", drop("ct original IP daddr"), scene.pod()),
        ("output priority raw", drop("IP daddr"), scene.node()),
    ] {
        wait_until_on(scene.node(), "socket_path");
        let _rules = Rules::load(scene.node(), &[chain(&format!("filter hook {hook}"), &rules)]);
        assert_silent(&[client], &cluster_ips(scene.remote()));
        assert_served(&[client], &cluster_ips(scene.local()));
    }
    let (node, to) = (scene.node(), scene.remote().cluster_ip(Family::V4));
    node.sh(&format!(
        "iptables -w -t mangle -A FORWARD -m conntrack --ctorigdst {} -j DROP",
        to.ip()
    ));
    wait_until_off(node, "socket_path", "iptables-legacy table mangle");
    assert_eq!(scene.pod().probe(Tcp, to, SILENCE), Outcome::Dropped);
    node.sh("iptables -w -t mangle -F");
}

fn a_pod_that_may_reach_only_services_is_served(scene: &Scene) {
    wait_until_on(scene.node(), "socket_path");
    let rules = format!("ct status dnat accept\n{}", from(scene.pod(), "drop"));
    let _rules = Rules::load(scene.node(), &[chain("filter hook forward priority 0", &rules)]);
    assert_served(&[scene.pod()], &[scene.local(), scene.remote()].map(cluster_ips).concat());
}

/// A change in nftables starts the analysis that sees the rule.
fn a_legacy_rule_that_lasts_less_than_a_poll_is_forgotten(scene: &Scene) {
    let (node, rule) = (scene.node(), "FORWARD -i none -m length --length 1234 -j DROP");
    for _ in 0..5 {
        node.sh(&format!(
            "iptables-legacy -w -t mangle -I {rule}; nft 'add table ip brief; add chain ip brief empty; delete table ip brief'"
        ));
        wait_until_off(node, "offload", "iptables-legacy table mangle");
        node.sh(&format!("iptables-legacy -w -t mangle -D {rule}"));
        wait_until_on(node, "offload");
    }
}

fn deeply_nested_chains_are_analysed(scene: &Scene) {
    const DEPTH: u32 = 20_000;
    let chains: String = (0..=DEPTH).map(|it| format!(":C{it:05} -\n")).collect();
    let jumps: String = (0..DEPTH).map(|it| format!("-A C{it:05} -j C{:05}\n", it + 1)).collect();
    // No packet of the test enters them.
    let ends = format!("-A FORWARD -i none -j C00000\n-A C{DEPTH} -m length --length 1234 -j DROP");
    scene.node().write("/run/deep", format!("*mangle\n{chains}{jumps}{ends}\nCOMMIT\n"));
    scene.node().sh("iptables-legacy-restore </run/deep");
    wait_until_off(scene.node(), "offload", &format!("the chain C{DEPTH}"));
    assert_served(&scene.clients(), &scene.cluster_ips());
}
