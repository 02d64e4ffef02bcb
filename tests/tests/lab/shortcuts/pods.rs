//! What in a pod keeps its sockets from being translated.

use std::{io::IoSliceMut, net::SocketAddr, os::fd::AsRawFd};

use ipnet::IpNet;
use nix::sys::socket::{MsgFlags, SockaddrIn, recvmsg, setsockopt, sockopt::Ipv4RecvErr};
use tests::{
    Family, Lab, Outcome,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE,
    addresses::LAN,
    eventually,
    faults::inspect::PIN_DIR,
    wait_until,
};

use crate::{
    commands::json,
    neighbours::cluster_ips,
    netfilter::{
        dials::assert_each,
        rules::{Rules, chain},
        scene::Scene,
    },
    sockets::is_translated_at_connect,
};

#[test]
fn a_pod_cannot_tell_the_socket_path() {
    Scene::open(Lab::builder()).run(cases![
        a_pod_with_a_second_device_reaches_nodes_by_its_first,
        an_error_names_the_service,
        a_pod_that_dials_itself_is_masqueraded,
        hooks_that_every_namespace_has_are_no_rules,
    ]);
}

fn a_pod_with_a_second_device_reaches_nodes_by_its_first(scene: &Scene) {
    let ([a, b], pod) = (scene.lab.two_nodes(), scene.node().pod("multihomed"));
    let other = scene.add(scene.lab.service("node-b").endpoints([b.endpoint()]));
    assert!(is_translated_at_connect(&pod, other.cluster_ip(Family::V4)));
    a.configure(&format!("link add second link eth0 netns {} type macvlan mode bridge", pod.pid()));
    let ips = LAN.nth(77);
    let assign = |f| {
        format!(
            "address add {} dev second\n",
            IpNet::new_assert(ips.get(f), LAN.get(f).prefix_len())
        )
    };
    pod.configure(&format!("link set second up\n{}", Family::BOTH.map(assign).concat()));
    let targets = [&scene.shop.services[2], &other].map(cluster_ips).concat();
    assert_each(&[&pod], &targets, tests::PATIENCE, "served by eth0", |dial| {
        dial.is_served() && dial.answer().is_some_and(|it| it.source.ip() != ips.get(dial.family()))
    });
}

fn an_error_names_the_service(scene: &Scene) {
    let closed = scene.lab.service("closed").endpoints([scene.shop.local.endpoint().port(9)]);
    let to = scene.add(closed).cluster_ip(Family::V4);
    for client in [scene.pod(), scene.node()] {
        let socket = client.socket(Udp, Family::V4);
        setsockopt(&socket, Ipv4RecvErr, &true).unwrap();
        socket.send_to(b"probe", &to.into()).unwrap();
        let named = eventually("the error", || {
            let mut payload = [0; 16];
            let buffers = &mut [IoSliceMut::new(&mut payload)];
            recvmsg::<SockaddrIn>(socket.as_raw_fd(), buffers, None, MsgFlags::MSG_ERRQUEUE)
                .map(|it| it.address)
        });
        assert_eq!(named.map(SocketAddr::from), Some(to));
    }
}

fn a_pod_that_dials_itself_is_masqueraded(scene: &Scene) {
    let pod = &scene.shop.local;
    assert_each(&[pod], &cluster_ips(scene.local()), tests::PATIENCE, "from the node", |dial| {
        dial.answer().is_some_and(|answer| scene.node().owns(answer.source.ip()))
    });
}

/// This kernel adds no hook to a new namespace, so the test tells the programs that it adds one.
fn hooks_that_every_namespace_has_are_no_rules(scene: &Scene) {
    let (pod, to) = (scene.pod(), scene.remote().cluster_ip(Family::V4));
    let is_translated = |hooks: &[&str]| {
        let chains = hooks.iter().map(|hook| chain(&format!("filter hook {hook} priority 0"), ""));
        let _rules = Rules::load(pod, &Vec::from_iter(chains));
        is_translated_at_connect(pod, to)
    };
    assert!(is_translated(&[]));
    for hook in ["prerouting", "input", "output", "postrouting", "ingress device eth0"] {
        assert!(!is_translated(&[hook]), "{hook}");
    }
    let map = format!("pinned {PIN_DIR}/maps/shortcuts key 0 0 0 0");
    let entry: serde_json::Value =
        serde_json::from_str(&scene.node().sh(&format!("bpftool -j map lookup {map}"))).unwrap();
    let bytes =
        Vec::from_iter(entry["value"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()));
    let (rest, [v4, v6]) = bytes.split_last_chunk().unwrap();
    let more = [v4, v6].map(|it| (u8::from_str_radix(&it[2..], 16).unwrap() + 1).to_string());
    scene.node().sh(&format!(
        "bpftool map update {map} value {} {}",
        rest.join(" "),
        more.join(" ")
    ));
    assert!(is_translated(&["output"]) && !is_translated(&["output", "input"]));
}

#[test]
fn affinity_and_the_opt_out_hold_for_pods_that_start_without_an_agent() {
    for proxy in [Proxy::agent(), Proxy::own_table()] {
        let scene = Scene::open(Lab::builder().proxy(proxy.clone()));
        let (node, (sticky, _echoes)) = (scene.node(), scene.with_backends("sticky", 8));
        let opted_out =
            scene.lab.service("opted-out").annotation("kube-ebpf-proxy.io/socket-lb", "off");
        let opted_out =
            scene.add(opted_out.endpoints([scene.shop.remote.endpoint()])).cluster_ip(Family::V4);
        let sticky = scene.add(sticky.affinity(600)).cluster_ip(Family::V4);
        node.stop();
        wait_until("the agent's absence to show", || {
            json(node, "status")["agent"]["running"] == false
        });
        let pods = [node.pod("first"), node.pod("second")];
        let backends = || pods.each_ref().map(|pod| pod.ask(Tcp, sticky).backend);
        let first = backends();
        (0..10).for_each(|_| assert_eq!(backends(), first));
        match proxy == Proxy::own_table() {
            true => assert_eq!(pods[0].probe(Tcp, opted_out, SILENCE), Outcome::Dropped),
            false => assert!(!is_translated_at_connect(&pods[0], opted_out)),
        }

        node.start(&proxy);
        let bound = node.sh(&format!("bpftool -j map dump pinned {PIN_DIR}/maps/affinity"));
        assert_eq!(serde_json::from_str::<Vec<serde_json::Value>>(&bound).unwrap().len(), 2);
        (0..10).for_each(|_| assert_eq!(backends(), first));
    }
}
