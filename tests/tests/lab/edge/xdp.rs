//! Attaching the XDP program, and what it bypasses.

use tests::{
    Cables, Connection, Family, Lab, Outcome, Pod,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE,
    bpf::{Kind, Program, exit_with},
    flows,
    held::{Held, assert_unchanged},
    wait_until,
};

use super::{packets, wait_for_direct_return, wait_for_xdp, with_dsr, with_xdp};
use crate::{
    anchor::contained,
    commands::{assert_row, failure},
};

#[test]
fn no_connection_notices_xdp_come_and_go_and_only_passing_traffic_skips_netfilter() {
    let lab = Lab::builder().cables(Cables::VethForXdp).start();
    let ([a, b], client) = (lab.two_nodes(), lab.outside());
    let [near, far] = [a.pod("near"), b.pod("far")];
    let [local, remote] =
        [&near, &far].map(|pod| lab.service(pod.name()).exposed().endpoints([pod.endpoint()]));
    lab.apply_all([&local, &remote]);
    lab.settle();
    let mut held = Vec::new();
    let xdp = with_xdp(Proxy::agent());
    for (proxy, when) in [
        (&Proxy::agent(), "before"),
        (&xdp, "on"),
        (&xdp, "replaced"),
        (&Proxy::agent(), "off"),
        (&xdp, "on again"),
    ] {
        a.start(proxy);
        assert_eq!(a.sh("ip link show eth0").contains("xdp"), *proxy == xdp, "{when}");
        assert_unchanged(&mut held, when);
        for (service, family) in
            [&local, &remote].into_iter().flat_map(|it| Family::BOTH.map(|f| (it, f)))
        {
            held.extend(Held::each_transport(client, service.load_balancer(family)));
        }
    }
    Family::BOTH.into_iter().for_each(|family| wait_for_xdp(&lab, a, remote.load_balancer(family)));
    assert_row(&a.inspect("status"), "xdp eth0 driver kep_xdp");

    let (before, to) = (packets(a, "xdp"), remote.load_balancer(Family::V4));
    a.sh("iptables -I FORWARD -j DROP");
    client.connect(Tcp, to).unwrap().exchange(&[7; 50_000]).unwrap();
    assert!(packets(a, "xdp") > before + 60, "both directions are forwarded in the driver");
    assert_eq!(client.probe(Tcp, local.load_balancer(Family::V4), SILENCE), Outcome::Dropped);
    assert_row(
        &a.inspect(&format!("explain {to} --from {}", client.ip(Family::V4))),
        "bypass netfilter",
    );
    assert_row(&a.inspect("check --xdp-devices eth0"), "xdp Warn outside traffic on \"eth0\"");

    a.stop();
    a.inspect("--cleanup");
    assert!(!a.sh("ip link show eth0").contains("xdp"));
}

#[test]
fn a_device_that_is_taken_missing_or_unable_is_left_to_tc() {
    const XDP_PASS: i32 = 2;
    let lab = Lab::builder().cables(Cables::VethForXdp).start();
    let [a, b] = lab.two_nodes();
    let server = b.pod("server");
    let web = lab.service("web").exposed().endpoints([server.endpoint()]);
    lab.apply(&web);
    Program::load(Kind::Xdp, &exit_with(XDP_PASS)).pin(a, "/sys/fs/bpf/other");
    a.sh("ip link set eth0 xdpdrv pinned /sys/fs/bpf/other");

    a.start(&Proxy::agent().flag("--xdp-devices=eth0, lo,typo").flag("--iptables-sync-period=1s"));
    let problems = || a.health("/readyz").unwrap().body;
    for remedy in ["it has another XDP program", "there is no such device"] {
        assert_row(&problems(), remedy);
        assert_row(&failure(a.cli().args(["check", "--xdp-devices=eth0,typo"])), remedy);
    }
    assert_eq!(a.log().matches("the driver of \"lo\" cannot run XDP").count(), 1);
    lab.outside().ask(Tcp, web.load_balancer(Family::V4));
    assert_eq!(packets(a, "xdp"), 0);

    a.sh("ip link set eth0 xdpdrv off");
    wait_until("the device to be taken", || !problems().contains("another XDP program"));
    wait_for_xdp(&lab, a, web.load_balancer(Family::V4));
}

#[test]
fn a_restart_under_the_image_swap_leaves_the_program_in_the_driver() {
    let lab = Lab::builder().nodes(1).cables(Cables::VethForXdp).no_proxy().start();
    let node = &lab.nodes()[0];
    let agent = contained(node, with_xdp(Proxy::agent()));
    let program = || {
        let shown = node.sh("ip link show eth0");
        Some(shown.split_once("prog/xdp id ")?.1.split(' ').next()?.to_owned())
    };
    node.start(&agent);
    let first = program().expect("an XDP program");
    node.kill();
    assert_row(&node.inspect("status"), "xdp eth0 driver kep_xdp");
    assert_eq!(program(), Some(first.clone()));
    node.spawn(&agent);
    wait_until("the next program", || program().expect("an XDP program throughout") != first);
    node.stop();
    node.inspect("--cleanup");
    assert_eq!(program(), None);
}

#[test]
fn maglev_serves_the_connections_for_which_the_table_has_no_room() {
    const ROOM: usize = 1024;
    let lab = Lab::builder().cables(Cables::VethForXdp).no_proxy().start();
    let ([a, b], proxy) = (lab.two_nodes(), with_dsr(Proxy::agent()));
    a.start(
        &with_xdp(proxy.clone())
            .flag(format!("--max-flows={ROOM}"))
            .flag("--conntrack-udp-timeout=1h"),
    );
    b.start(&proxy);
    let pods = ["one", "two"].map(|name| b.pod(name));
    let web = lab.service("web").exposed().algorithm("maglev");
    let web = web.endpoints(pods.iter().map(Pod::endpoint));
    lab.apply(&web);
    lab.settle();
    wait_for_direct_return(&lab, a, &web);

    let to = web.load_balancer(Family::V4);
    let mut held = Vec::from_iter(Held::each_transport(lab.outside(), to));
    for _ in 0..ROOM {
        lab.outside().ask(Udp, to);
    }
    let recorded = flows::of(a, Udp).len() + flows::of(a, Tcp).len();
    assert!((1..=ROOM / 4 * 3 + 1).contains(&recorded), "{recorded} flows");
    held.extend((0..5).flat_map(|_| Held::each_transport(lab.outside(), to)));
    assert_unchanged(&mut held, "with a full table");
    assert_eq!(flows::drops(a, "flow_table_full"), 0);
}

#[test]
fn a_neighbour_whose_link_address_changes_is_probed_as_the_stack_would() {
    let lab = Lab::builder().cables(Cables::VethForXdp).no_proxy().start();
    let [a, b] = lab.two_nodes();
    let server = b.pod("server");
    let web = lab.service("web").exposed().endpoints([server.endpoint()]);
    lab.apply(&web);
    let timers =
        [("delay_first_probe_time", "1"), ("retrans_time_ms", "100"), ("gc_stale_time", "3600")];
    timers.iter().for_each(|(name, it)| a.sysctls(&[(&format!("ipv4/neigh/eth0/{name}"), it)]));
    let (to, own_mac) = (web.load_balancer(Family::V4), a.sh("cat /sys/class/net/eth0/address"));
    let [own_ip, its_ip] = [a, b].map(|node| node.ip(Family::V4));
    for (number, proxy) in
        [Proxy::agent().flag("--fast-path"), with_xdp(Proxy::agent())].iter().enumerate()
    {
        a.start(proxy);
        let mut flow =
            Connection::open(lab.outside().socket(Udp, Family::V4), to, SILENCE / 5).unwrap();
        wait_until("a first answer", || flow.ping().is_ok());
        // A request from the neighbour would tell its new address.
        b.configure(&format!(
            "link set eth0 address 02:00:00:00:77:0{number}
             neigh replace {own_ip} dev eth0 nud permanent lladdr {own_mac}"
        ));
        a.configure(&format!("neigh change {its_ip} dev eth0 nud stale"));
        wait_until("the neighbour to be found again", || flow.ping().is_ok());
    }
}
