//! A UDP backend that is Ready but silent.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use serde_json::Value;
use tests::{
    Daemon, Family, Host, Lab, Node, Outcome, PATIENCE, Pod, Protocol::Udp, Proxy, Service,
    concurrently, eventually, faults::inspect::PIN_DIR, kubernetes_binary, unpacked_libraries,
    wait_until,
};

use super::{BlackHole, each_path};
use crate::commands::{assert_row, items};

const IMPATIENCE: Duration = Duration::from_millis(50);

fn row(node: &Node, service: &Service, pod: &Pod, family: Family) -> Value {
    items(node, &format!("backends {}:udp -a {}", service.name, pod.ip(family))).remove(0)
}

/// Answers for all names under `test`.
pub fn dns_server(host: &Host) -> Daemon {
    let arguments = ["--no-daemon", "--conf-file", "--no-resolv", "--address=/test/192.0.2.1"];
    let mut command = host.command(kubernetes_binary("dnsmasq"));
    let server = Daemon::spawn(
        "dnsmasq",
        command.args(arguments).env("LD_LIBRARY_PATH", unpacked_libraries()),
    );
    wait_until("dnsmasq to listen", || server.log().contains("started"));
    server
}

/// Whether glibc's resolver gets an answer at its first attempt.
fn resolves(client: &Host) -> bool {
    let script = "mount --bind /run/resolv.conf /etc/resolv.conf; getent -s dns ahostsv4 a.test";
    let output = client.command("unshare").args(["--mount", "sh", "-ec", script]).output().unwrap();
    String::from_utf8_lossy(&output.stdout).contains("192.0.2.1")
}

#[test]
fn a_silent_dns_server_is_left_out_and_comes_back() {
    dns_recovers(Proxy::agent());
}

#[test]
fn slow_dns_recovers_with_our_own_table_and_on_the_socket_path() {
    concurrently(2, other_paths(), dns_recovers);
}

fn other_paths() -> [Proxy; 2] {
    [Proxy::own_table(), Proxy::agent().flag("--socket-lb=all")]
}

fn dns_recovers(proxy: Proxy) {
    let lab = Lab::builder().proxy(proxy).start();
    let [a, b] = lab.two_nodes();
    let (client, pods) = (a.pod("client"), ["sound", "silent"].map(|name| b.pod(name)));
    let _servers = pods.each_ref().map(|pod| dns_server(pod));
    let mut dns = lab.service("dns").only(Family::V4).algorithm("round-robin").target_port(53);
    dns.ports.iter_mut().for_each(|port| port.port = 53);
    let dns = dns.endpoints(pods.each_ref().map(Pod::endpoint));
    lab.apply(&dns);
    lab.settle();
    let server = dns.cluster_ip(Family::V4).ip();
    client
        .write("/run/resolv.conf", format!("nameserver {server}\noptions timeout:2 attempts:1\n"));
    let failures =
        || concurrently(8, 0..8, |_| resolves(&client)).iter().filter(|it| !**it).count();
    let state = || row(a, &dns, &pods[1], Family::V4)["state"].clone();
    wait_until("both servers to answer", || failures() == 0);

    let hole = BlackHole::dropping(&pods[1], "udp dport 53");
    wait_until("the backend to be failing", || failures() > 0 && state() == "Failing");
    let (metrics, silent) = (a.metrics().unwrap(), pods[1].ips().at(Family::V4, 53));
    assert_row(&metrics, &format!("backend=\"{silent}\"}} 1"));
    let unanswered = format!("backend=\"{silent}\",outcome=\"unanswered\"}} ");
    assert!(metrics.contains(&unanswered) && !metrics.contains(&format!("{unanswered}0\n")));
    assert_row(&a.inspect("explain dns:udp --probe"), &format!("{silent} timed out <none> dead"));

    lab.apply(&dns.clone().ejects(true));
    lab.settle();
    let began = Instant::now();
    wait_until("the ejection", || {
        failures();
        state() == "Ejected"
    });
    eprintln!("ejected in {:.1?}", began.elapsed());
    lab.settle();
    let asked = || row(a, &dns, &pods[1], Family::V4)["timedOut"].as_u64();
    wait_until("the last queries to it to expire, and the symptom to go", || {
        let before = asked();
        failures() == 0 && asked() == before
    });

    drop(hole);
    let began = Instant::now();
    wait_until("the backend's return", || state() == "Ready");
    eprintln!("back in {:.1?}", began.elapsed());
}

#[test]
fn flows_are_counted_on_each_path_and_other_udp_is_judged_by_its_clients() {
    each_path(|lab, _| {
        let [a, b] = lab.two_nodes();
        let (client, pods) = (a.pod("client"), ["sound", "silent"].map(|name| b.pod(name)));
        let game = lab.service("game").with_node_port().ejects(true);
        let counted = game.clone().endpoints([pods[0].endpoint()]);
        lab.apply(&counted);
        lab.settle();
        for family in Family::BOTH {
            let (cluster_ip, node_port) = (game.cluster_ip(family), game.node_port(a.ip(family)));
            let routes: [(&Host, _); 3] =
                [(&client, cluster_ip), (lab.outside(), node_port), (a, cluster_ip)];
            for (host, to) in routes {
                let mut connected = host.connect(Udp, to).unwrap();
                (0..3).for_each(|_| _ = connected.ping().unwrap());
                assert!(matches!(host.probe_unconnected(to, PATIENCE), Outcome::Answered(_)));
            }
            // A starved backend may answer late, but each flow counts once.
            eventually("six flows", || {
                let row = row(a, &game, &pods[0], family);
                let [answered, late] = ["answered", "timedOut"].map(|it| row[it].as_u64().unwrap());
                (answered + late == 6 && late <= 1).then_some(()).ok_or(row)
            });
        }

        let _hole = BlackHole::dropping(&pods[1], "meta l4proto udp");
        lab.apply(&game.clone().endpoints(pods.each_ref().map(Pod::endpoint)));
        lab.settle();
        let began = Instant::now();
        wait_until("the ejection", || {
            for host in [&client, lab.outside(), a].repeat(3) {
                host.probe(Udp, game.cluster_ip(Family::V4), IMPATIENCE);
            }
            row(a, &game, &pods[1], Family::V4)["state"] == "Ejected"
        });
        eprintln!("ejected in {:.1?}", began.elapsed());
    });
}

#[test]
fn one_way_traffic_a_barred_client_and_forged_datagrams_eject_nothing() {
    innocent_silence_ejects_nothing(Proxy::agent());
}

#[test]
fn slow_they_eject_nothing_with_our_own_table_or_on_the_socket_path() {
    concurrently(2, other_paths(), innocent_silence_ejects_nothing);
}

fn innocent_silence_ejects_nothing(proxy: Proxy) {
    let proxy = proxy.flag("--eject-failing-backends").flag("--v=4");
    let lab = Lab::builder().proxy(proxy).start();
    let [a, b] = lab.two_nodes();
    let ([barred, allowed], pods) =
        (["barred", "allowed"].map(|it| a.pod(it)), ["one", "two"].map(|it| b.pod(it)));
    let service =
        |name| lab.service(name).only(Family::V4).endpoints(pods.each_ref().map(Pod::endpoint));
    let (one_way, by_policy, by_forgery) =
        (service("one-way").target_port(514), service("by-policy"), service("by-forgery"));
    lab.apply_all([&one_way, &by_policy, &by_forgery]);
    lab.settle();
    let policy = format!("ip saddr {} meta l4proto udp", barred.ip(Family::V4));
    let _policy = pods.each_ref().map(|pod| BlackHole::dropping(pod, &policy));
    // As pods they are not masqueraded, so their answers go to the router, which drops them.
    lab.outside().configure("route add local 198.19.224.0/24 dev lo");

    let send = |host: &Host, source: IpAddr, service: &Service| {
        let socket = host.socket(Udp, Family::V4);
        socket.bind(&SocketAddr::new(source, 0).into()).unwrap();
        socket.send_to(b"ping", &service.cluster_ip(Family::V4).into()).unwrap();
    };
    wait_until("three verdicts on each backend", || {
        for host in 1..=40 {
            send(&allowed, allowed.ip(Family::V4), &one_way);
            send(&barred, barred.ip(Family::V4), &by_policy);
            send(lab.outside(), [198, 19, 224, host].into(), &by_forgery);
        }
        // A sibling that has just answered is what could make the other look dead.
        _ = [&by_policy, &by_forgery].map(|it| allowed.ask(Udp, it.cluster_ip(Family::V4)));
        let verdicts =
            |it: &Service| a.log().matches(&format!("default/{} is found", it.name)).count();
        [&one_way, &by_policy, &by_forgery].into_iter().all(|it| verdicts(it) >= 6)
    });
    assert!(!a.log().contains("is ejected"));
    for pod in &pods {
        let row = row(a, &one_way, pod, Family::V4);
        assert!(row["state"] == "Ready" && row["timedOut"].as_u64() > Some(8), "{row}");
    }
}

#[test]
fn a_flow_counts_once_although_newer_ones_have_taken_its_place() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").only(Family::V4).endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();
    let mut flow = client.connect(Udp, web.cluster_ip(Family::V4)).unwrap();
    flow.ping().unwrap();

    // Each place of `recent` gets another fingerprint, and the present second.
    let now = nix::time::ClockId::CLOCK_MONOTONIC.now().unwrap().tv_sec() as u32 - 1;
    let place = [1, now].map(u32::to_le_bytes).concat();
    let bucket = Vec::from_iter(place.repeat(8).iter().map(u8::to_string)).join(" ");
    let map = format!("map update pinned {PIN_DIR}/internal/recent");
    let update = |at: u32| format!("{map} key {} {} 0 0 value {bucket}\n", at % 256, at / 256);
    node.write("/run/updates", String::from_iter((0..8192).map(update)));
    node.sh("bpftool batch file /run/updates");

    flow.ping().unwrap();
    let recent = node.sh(&format!("bpftool -j map dump pinned {PIN_DIR}/internal/recent"));
    assert_eq!(recent.matches(r#""fingerprint":1,"#).count(), 8192 * 8 - 1, "it has a place again");
    assert_eq!(row(node, &web, &server, Family::V4)["answered"], 1);
    client.ask(Udp, web.cluster_ip(Family::V4));
    assert_eq!(row(node, &web, &server, Family::V4)["answered"], 2);
}
