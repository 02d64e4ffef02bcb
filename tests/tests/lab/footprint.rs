//! What the agent needs of a node, what it keeps there, and what it leaves behind.

use std::{
    net::Shutdown,
    time::{Duration, Instant},
};

use serde::Deserialize;
use serde_json::Value;
use tests::{
    Family, Lab, Node,
    Protocol::{Tcp, Udp},
    Proxy, agent_binary,
    faults::{
        inspect::{PIN_DIR, SERVICE_MAPS, capacity, links, pinned},
        refusal,
    },
    wait_until,
};

#[derive(Deserialize)]
struct Map {
    id: u32,
    bytes_memlock: u64,
}

#[test]
fn a_lack_is_named_with_its_remedy() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let agent = agent_binary();
    let script =
        format!("#!/bin/sh\nexec setpriv --bounding-set=-all --inh-caps=-all {agent:?} \"$@\"");
    node.write("/run/unprivileged", script);
    node.sh("chmod +x /run/unprivileged");
    for (proxy, line) in [
        (
            Proxy::agent().binary("/run/unprivileged"),
            "missing CAP_NET_ADMIN and CAP_SYS_ADMIN; run as root",
        ),
        (
            Proxy::agent().flag("--pin-dir=/run/pins"),
            "/run/pins is not on a BPF file system; mount one",
        ),
        (
            Proxy::agent().flag("--cgroup-root=/run"),
            "/run is not a cgroup2 directory; name one, or pass --socket-lb=off",
        ),
    ] {
        let error = refusal(node, &proxy);
        assert!(error.contains(line), "{error}");
    }
}

#[test]
fn the_default_limits_reserve_no_memory() {
    const MIB: u64 = 1 << 20;
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let memory = |paths: &str| -> u64 {
        pinned::<Map>(node, "map show", paths).iter().map(|map| map.bytes_memlock).sum()
    };
    let for_services = memory(&SERVICE_MAPS.map(|map| format!("maps/{map}")).join(" "));
    let all = memory("maps/* internal/*");
    // Older kernels report what a map could hold at its present size, and not what it takes.
    let reports_use = memory("maps/flows") < capacity(node, "flows") * 32;
    let limit = if reports_use { 2 * MIB } else { 16 * MIB };
    assert!(for_services < limit, "the empty Service maps take {for_services} bytes");
    // Half of this is the flow table's buckets.
    assert!(!reports_use || all < 40 * MIB, "the empty maps take {all} bytes");
}

#[test]
fn cleanup_leaves_nothing() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    let pod = node.pod("server");
    let state = || {
        node.sh(
            "ls -A /sys/fs/bpf; bpftool cgroup tree /sys/fs/cgroup; bpftool net show; tc qdisc show
                 cd /proc/sys/net/ipv4/conf/lo; grep . *",
        )
    };
    let before = state();
    let web = lab.service("web").endpoints([pod.endpoint()]);
    lab.apply(&web);
    node.start(&Proxy::agent());
    for protocol in [Tcp, Udp] {
        node.ask(protocol, web.cluster_ip(Family::V4));
    }
    assert!(node.stop().success());
    assert_ne!(state(), before);
    let maps = pinned::<Map>(node, "map show", "maps/* internal/*");
    let objects: Vec<_> = (maps.iter().map(|map| ("map", map.id)))
        .chain(links(node).iter().map(|link| ("prog", link.prog_id)))
        .collect();

    // Of a layout that this agent does not know, too. The second time there is nothing to do.
    node.sh(&format!("cd {PIN_DIR}; rm layout; ln -s 9999 layout"));
    for _ in 0..2 {
        let cleanup = node.proxy_command(&Proxy::agent().flag("--cleanup")).output().unwrap();
        assert!(cleanup.status.success(), "{cleanup:?}");
        assert_eq!(state(), before);
    }
    for (kind, id) in objects {
        wait_until(&format!("the kernel to free {kind} {id}"), || {
            let show = node.command("bpftool").args([kind, "show", "id", &id.to_string()]).output();
            !show.unwrap().status.success()
        });
    }
}

#[test]
fn flows_expire_by_protocol_and_state() {
    let proxy = Proxy::own_table().flag("--socket-lb=off").flag("--conntrack-udp-timeout=5s");
    let lab = Lab::builder().nodes(1).proxy(proxy).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").endpoints([server.endpoint()]);
    // Nothing accepts here, so the server's side of a connection never closes.
    let deaf = lab.service("deaf").endpoints([server.endpoint()]).target_port(9000);
    let listener = server.bound_socket(Tcp, Family::V4, 9000);
    listener.listen(1).unwrap();
    lab.apply_all([&web, &deaf]);
    lab.settle();

    // Below the ephemeral ports, so that no other flow has the number.
    let open = |protocol, port| {
        let mut flow = client.connect_from(port, protocol, web.cluster_ip(Family::V4));
        flow.ping().unwrap();
        flow
    };
    let [established, half_closed, stream, closed, datagram] = [1001, 1002, 1003, 1004, 1005];
    let mut idle = open(Tcp, established);
    let finished = client.bound_socket(Tcp, Family::V4, half_closed);
    finished.connect(&deaf.cluster_ip(Family::V4).into()).unwrap();
    finished.shutdown(Shutdown::Write).unwrap();
    let (mut talkative, began) = (open(Udp, stream), Instant::now());
    wait_until("a UDP flow to become a stream", || {
        let lasted = began.elapsed() > Duration::from_secs(4);
        talkative.ping().unwrap();
        lasted
    });

    let began = Instant::now();
    drop((open(Tcp, closed), open(Udp, datagram)));
    // The kernel's clock counts whole seconds.
    for (port, at_least) in [(datagram, 4), (closed, 9)] {
        wait_until(&format!("the flow from port {port} to expire"), || {
            // New flows keep the collector at its quicker pace.
            client.ask(Udp, web.cluster_ip(Family::V6));
            flows_from_port(node, port) == 0
        });
        assert!(began.elapsed().as_secs() >= at_least, "port {port} after {:?}", began.elapsed());
    }
    for port in [established, half_closed, stream] {
        assert_eq!(flows_from_port(node, port), 1, "the flows from port {port}");
    }
    idle.ping().unwrap();
}

fn flows_from_port(node: &Node, port: u16) -> usize {
    let is_from_port =
        |row: &&Value| row["formatted"]["value"]["original"]["src_port"]["number"] == port;
    pinned::<Vec<Value>>(node, "map dump", "maps/flows")[0].iter().filter(is_from_port).count()
}

#[test]
fn affinity_takes_its_memory_once_a_service_has_it() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    // An LRU map lends each processor 128 entries, beside those that it is to hold.
    let lent = 128 * aya::util::nr_cpus().unwrap() as u64;
    let room = |map: &str| {
        let shown = node.sh(&format!("bpftool -j map show pinned {PIN_DIR}/maps/{map}"));
        serde_json::from_str::<Value>(&shown).unwrap()["max_entries"].as_u64().unwrap()
    };
    assert_eq!(["affinity", "chosen", "leases"].map(room), [256 + lent, 8192 + lent, 16_384]);

    let sticky = lab.service("sticky").endpoints([server.endpoint()]).affinity(600);
    lab.apply(&sticky);
    lab.settle();
    client.ask(Tcp, sticky.cluster_ip(Family::V4));
    node.start(&Proxy::agent());
    assert_eq!(room("affinity"), 65_536 + lent);
    let bound = node.sh(&format!("bpftool -j map dump pinned {PIN_DIR}/maps/affinity"));
    assert_eq!(serde_json::from_str::<Vec<Value>>(&bound).unwrap().len(), 1);
}
