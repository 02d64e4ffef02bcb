//! The load that other tests rely on must notice a loss.

use std::time::Duration;

use tests::{
    ECHO_PORT, Echo, Family, Host, Lab, Proxy,
    load::{Load, Report, Traffic},
    wait_until,
};

#[test]
fn the_load_counts_wrong_backends_and_refusals() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    let apply = |service| {
        lab.apply(service);
        lab.settle();
    };
    let load =
        |backend| Load::default().service(&web, node, &[&client, node, lab.outside()], &[backend]);
    apply(&web);

    let report = load("server").during(|_| {});
    report.assert_nothing_lost();
    assert!(Traffic::ALL.iter().all(|&traffic| report.answered(traffic) > 0), "{report}");

    let report = load("another").during(|_| {});
    assert!(Traffic::ALL.iter().all(|&traffic| report.answered(traffic) == 0), "{report}");
    assert!(report.losses.iter().all(|loss| loss.cause == "server answered"), "{report}");

    let empty = web.clone().endpoints([]);
    let report =
        load("server").only(&[Traffic::NewTcp, Traffic::LongTcp]).during(|_| apply(&empty));
    assert!(!report.losses.is_empty(), "{report}");
    assert!(report.losses.iter().all(|loss| loss.traffic == Traffic::NewTcp), "{report}");
}

#[test]
fn a_stall_is_a_loss_if_a_packet_was_dropped() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let load = Load::default().route(&client, server.ips().at(Family::V4, ECHO_PORT), &["server"]);
    let (requests, replies) = (format!("--dport {ECHO_PORT}"), format!("--sport {ECHO_PORT}"));
    for (traffic, packets, drops, resends_syn) in [
        (Traffic::NewTcp, format!("{requests} --syn"), 1, true),
        (Traffic::NewTcp, format!("{replies} --tcp-flags SYN SYN"), 1, false),
        // The greeting, of whose loss only the server knows.
        (Traffic::NewTcp, format!("{replies} --tcp-flags PSH PSH"), 3, false),
        (Traffic::LongTcp, format!("{requests} --tcp-flags PSH PSH"), 4, false),
    ] {
        let report = until_lost(&load.clone().only(&[traffic]), node, &packets, drops);
        assert!(report.stalls() > 0 && (report.syns_resent() > 0 || !resends_syn), "{report}");
        assert!(report.losses.iter().all(|loss| loss.cause.starts_with("stalled")), "{report}");
    }
}

/// Lets one in every `drops + 1` of the packets through, until the load reports a loss.
fn until_lost(load: &Load, node: &Host, packets: &str, drops: u32) -> Report {
    load.during(|load| {
        node.sh(&format!(
            "iptables -w -A FORWARD -p tcp {packets} -m statistic --mode nth \
                 ! --every {0} --packet {drops} -j DROP",
            drops + 1
        ));
        wait_until(&format!("a loss of {packets}"), || !load.report().losses.is_empty());
        node.sh("iptables -w -F FORWARD");
    })
}

#[test]
fn the_stall_of_a_slow_server_is_counted_and_is_no_loss() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let to = server.ips().at(Family::V4, 9000);
    let _echo = Echo::start_slow(&server, "slow", to, Duration::from_millis(1100));
    let load = Load::default().route(&client, to, &["slow"]).only(&[Traffic::NewTcp]);
    let report = load.during(|_| {});
    report.assert_nothing_lost();
    assert!(report.stalls() > 0 && report.stalls() == report.answered(Traffic::NewTcp), "{report}");
}

/// The load asks no more of the agent than kube-proxy gives.
#[test]
fn kube_proxy_loses_nothing_through_a_restart() {
    let lab = Lab::builder().proxy(Proxy::oracle()).start();
    let [a, b] = lab.two_nodes();
    let (client, local, remote) = (a.pod("client"), a.pod("local"), b.pod("remote"));
    let web = lab.service("web").with_node_port().endpoints([local.endpoint(), remote.endpoint()]);
    lab.apply(&web);
    lab.settle();
    let load = Load::default().service(&web, a, &[&client, a, lab.outside()], &["local", "remote"]);
    load.rate(300).during(|_| a.start(&Proxy::oracle())).assert_nothing_lost();
}
