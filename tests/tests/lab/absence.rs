//! A node whose agent is away, or cut off from the cluster.

use std::{
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::Value;
use tests::{
    Daemon, Family, Host, Lab, Node, Outcome, PATIENCE,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE, eventually,
    faults::inspect::metric,
    wait_until,
};

fn status(node: &Node) -> Value {
    serde_json::from_str(&node.inspect("status -o json")).unwrap()
}

/// What a command says beside its result.
fn notice(node: &Node, arguments: &str) -> String {
    let output = node.cli().args(arguments.split(' ')).output().unwrap();
    String::from_utf8(output.stderr).unwrap()
}

/// As a resolver does: it takes an answer only from the address that it has asked.
fn assert_resolves(pod: &Host, server: SocketAddr) {
    let family = Family::of(server.ip());
    let [connected, bound] = [(); 2].map(|()| pod.socket(Udp, family));
    connected.connect(&server.into()).unwrap();
    assert_eq!(connected.peer_addr().unwrap().as_socket(), Some(server));
    bound.bind(&pod.ips().at(family, 0).into()).unwrap();
    for socket in [connected, bound].map(UdpSocket::from) {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        for _ in 0..2 {
            let is_connected = socket.peer_addr().is_ok();
            if is_connected { socket.send(b"?") } else { socket.send_to(b"?", server) }.unwrap();
            assert_eq!(socket.recv_from(&mut [0; 512]).unwrap().1, server);
        }
    }
}

#[test]
fn a_pod_that_starts_without_an_agent_resolves_names_and_reaches_services() {
    let lab = Lab::builder().start();
    let [a, b] = lab.two_nodes();
    let (old, near, far) = (a.pod("old"), a.pod("near"), b.pod("far"));
    let dns = lab.service("dns").with_node_port().endpoints([near.endpoint()]);
    let sticky = lab.service("sticky").affinity(60).endpoints([near.endpoint(), far.endpoint()]);
    let local = lab.service("local").with_node_port().external_local().endpoints([far.endpoint()]);
    lab.apply_all([&dns, &sticky, &local]);
    lab.settle();
    assert_eq!(notice(a, "services"), "");

    // One says that it goes, and the other's silence must tell.
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        a.with_daemon(|agent| agent.end(signal));
        let new = a.pod("new");
        wait_until("the agent's absence to show", || status(a)["agent"]["running"] == false);
        for family in Family::BOTH {
            let node_port = dns.node_port(a.ip(family));
            for to in [dns.cluster_ip(family), sticky.cluster_ip(family), node_port] {
                assert_resolves(&new, to);
                new.ask(Tcp, to);
            }
            let ask = |protocol| new.ask(protocol, sticky.cluster_ip(family)).backend;
            for protocol in [Tcp, Udp] {
                let first = ask(protocol);
                assert!((0..20).all(|_| ask(protocol) == first), "{protocol} left {first}");
            }
            // The fallback cannot tell it from a client outside, which no other node may serve.
            assert_eq!(new.probe(Tcp, local.node_port(a.ip(family)), SILENCE), Outcome::Dropped);
        }
        // A pod that has the packet programs keeps them, and with them its changes of backend.
        let opened =
            || a.inspect("flows -s dns").matches(&format!("{}:", old.ip(Family::V4))).count();
        let before = opened();
        old.ask(Udp, dns.cluster_ip(Family::V4));
        assert!(opened() > before);

        for command in ["status", "services", "flows", "explain 192.0.2.1:1", "trace -c 0", "check"]
        {
            let said = notice(a, command);
            assert!(said.contains("No agent runs") && said.contains("s old."), "{command}: {said}");
        }
        a.start(&Proxy::agent());
        assert_eq!(status(a)["agent"]["running"], true);
    }
}

#[test]
fn stale_programs_leave_new_flows_to_kube_proxy() {
    const LAST_SYNC: &str =
        r#"kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family="IPv4"}"#;
    let agent = Proxy::agent().flag("--iptables-sync-period=1s");
    let lab = Lab::builder().nodes(1).api_server().proxy(agent.clone()).start();
    let node = &lab.nodes()[0];
    let [client, first, second] = ["client", "first", "second"].map(|name| node.pod(name));
    let web = lab.service("web").with_node_port().endpoints([first.endpoint()]);
    let emptied = lab.service("emptied").endpoints([first.endpoint()]);
    lab.apply_all([&web, &emptied]);
    lab.settle();
    let (cluster_ip, node_port) = (web.cluster_ip(Family::V4), web.node_port(node.ip(Family::V6)));
    let routes: [(&Host, _); 3] =
        [(&client, cluster_ip), (node, cluster_ip), (lab.outside(), node_port)];
    let mut held = routes.map(|(host, to)| host.connect(Tcp, to).unwrap());
    let assert_all_reach = |backend: &str| {
        for (host, to) in routes {
            let unconnected = host.probe_unconnected(to, SILENCE);
            assert!(
                matches!(&unconnected, Outcome::Answered(it) if it.backend == backend),
                "{unconnected:?}"
            );
            assert_eq!(
                [Tcp, Udp].map(|it| host.ask(it, to).backend),
                [backend; 2],
                "from {}",
                host.name()
            );
        }
    };

    // An agent that only hangs still has the health port, and is no successor.
    node.with_daemon(|agent| agent.signal(Signal::SIGSTOP));
    wait_until("the agent to have been silent for longer than a successor must wait", || {
        assert_all_reach("first");
        let informed = status(node)["agent"]["lastInformed"].as_str().map(String::from).unwrap();
        let seconds = node.sh(&format!("echo $(($(date +%s) - $(date -d {informed} +%s)))"));
        Duration::from_secs(seconds.trim().parse().unwrap()) > Duration::from_secs(10)
    });
    node.kill();

    lab.apply_all([&emptied.clone().endpoints([]), &web.clone().endpoints([second.endpoint()])]);
    let kube_proxy = Daemon::spawn("kube-proxy", &mut node.proxy_command(&Proxy::oracle()));
    wait_until("kube-proxy to get the new connections", || {
        client.ask(Tcp, cluster_ip).backend == "second"
    });
    assert_all_reach("second");
    assert!(notice(node, "status").contains("leave new flows to the proxy"));
    for connection in &mut held {
        assert_eq!(connection.ping().unwrap().backend, "first");
    }
    // As if its five minutes were over.
    node.sh("nft flush set inet kube-ebpf-proxy handover");
    for host in [&*client, node] {
        let outcome = host.probe(Tcp, emptied.cluster_ip(Family::V4), PATIENCE);
        assert_eq!(outcome, Outcome::Refused, "from {}", host.name());
    }

    drop(kube_proxy);
    wait_until("the programs to take over again", || {
        client.ask(Tcp, cluster_ip).backend == "first"
    });
    node.start(&agent);
    assert_all_reach("second");

    // Nor does a cut-off agent pass for a fresh one, however often it checks the kernel.
    lab.api_server().kill();
    wait_until("the commands to say so", || {
        notice(node, "services").contains("does not hear from the cluster")
    });
    let freshness = || {
        let page = eventually("the metrics", || node.metrics());
        let last_sync = page.lines().find(|line| line.starts_with(LAST_SYNC)).unwrap().to_owned();
        (last_sync, status(node)["lastSync"].take())
    };
    let checks = || {
        metric(node, r#"kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv4"}"#)
    };
    let (before, checks_before) = (freshness(), checks());
    wait_until("more checks of the kernel's state", || checks() > checks_before + 1);
    assert_eq!(freshness(), before);
}
