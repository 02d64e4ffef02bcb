//! Tables grow, and run out of room.

use std::time::Duration;

use super::{
    Scene,
    agent::resize_flow_table,
    crowd::Crowd,
    inspect::{capacity, drops, entries, flow_entries, metric},
};
use crate::{
    Connection, Family, Outcome, Protocol, SILENCE, Service, ServicePort, load::Running,
    stress::flood, wait_until,
};

/// The Service tables start with room for this many entries.
const FIRST_CAPACITY: u32 = 16384;

pub fn scale_backends(scene: &Scene) {
    let node = scene.node();
    let refusals = || drops(node, "no_endpoints") + drops(node, "changing");
    let (refused, others) = (refusals(), scene.recorded_maps()[0].iter());
    let ports = scene.elastic.ports.len() as u64;
    let others = others.filter(|entry| entry.map == "endpoints").count() as u64 - ports;
    for _ in 0..3 {
        for size in [Crowd::SIZE, 1, scene.pick(2..Crowd::SIZE), 1] {
            let first = scene.pick(0..=Crowd::SIZE - size);
            scene.lab.apply(&scene.crowd.behind(scene.elastic.clone(), first..first + size));
            let expected = others + ports * u64::from(size);
            wait_until(&format!("{size} backends"), || entries(node, "endpoints") == expected);
        }
    }
    scene.lab.apply(&scene.elastic);
    // A client would get over a dropped SYN, so the load alone does not show one.
    assert_eq!(refusals(), refused, "packets dropped for want of a backend");
}

pub fn fill_flow_table(scene: &Scene, load: &Running) {
    let node = scene.node();
    let usual = capacity(node, "flows") / 2;
    load.without_new_flows(|| {
        // Conntrack would take the flood.
        let (proxy, flows) = (scene.proxy.clone().flag("--nat=bpf"), flow_entries(node) + 4000);
        resize_flow_table(scene, &proxy, flows);
        for _ in 0..2 {
            let dropped = drops(node, "flow_table_full");
            scene.node().while_stopped(|| {
                // The collector clears it after two seconds, so a busy machine may need several tries.
                wait_until("the flood to fill the table", || {
                    flood(node, &scene.sink, flows as usize + 100);
                    crate::flows::drops(node, "flow_table_full") > dropped
                });
                load.wait_for_traffic();
            });
            scene.wait_for_full_sync();
            wait_until("the flood to be cleared", || entries(node, "flows") < flows * 2 * 3 / 4);
            scene.wait_until_change_is_served();
        }
        assert_eq!(capacity(node, "flows"), 2 * flows);
        assert_logged_once(scene, "raise --max-flows");
        resize_flow_table(scene, &scene.proxy, usual);
    });
}

pub fn exhaust_ports(scene: &Scene, load: &Running) {
    const PORTS: usize = 4;
    let (node, outside) = (scene.node(), scene.lab.outside());
    let to = scene.twin().node_port(node.ip(Family::V4));
    load.without_new_flows(|| {
        // Below 1024, so that no earlier connection of the load has one.
        let range = format!("--snat-port-range=600-{}", 600 + PORTS - 1);
        scene.restart(&scene.proxy.clone().flag(range));
        for _ in 0..2 {
            let connect = |_| outside.connect(Protocol::Tcp, to).expect("taking a free port");
            let mut held: Vec<Connection> = (0..PORTS).map(connect).collect();
            let dropped = drops(node, "source_ports_exhausted");
            assert_eq!(outside.probe(Protocol::Tcp, to, SILENCE), Outcome::Dropped);
            assert!(drops(node, "source_ports_exhausted") > dropped);
            for connection in &mut held {
                connection.ping().expect("using a connection that has a port");
                connection.socket().set_linger(Some(Duration::ZERO)).unwrap();
            }
            drop(held);
            // Netfilter would keep their ports until the entries time out.
            node.sh(&format!("conntrack -D -p tcp --dport {} --state CLOSE || true", to.port()));
        }
        outside.ask(Protocol::Tcp, to);
        assert_logged_once(scene, "widen --snat-port-range");
        scene.restart(&scene.proxy);
    });
}

pub fn fill_service_map(scene: &Scene) {
    let waiting = || metric(scene.node(), "kube_ebpf_proxy_services_waiting");
    scene.restart(&scene.proxy.clone().flag(format!("--max-endpoints={FIRST_CAPACITY}")));
    let [first, second] = large_services(scene);
    scene.lab.apply(&first);
    wait_until_served(scene, &first);
    scene.lab.apply(&second);
    wait_until("a Service to wait for room", || waiting() == 1);
    scene.change_cluster();
    scene.wait_until_change_is_served();
    scene.wait_for_full_sync();
    wait_until_served(scene, &first);

    scene.lab.delete(&first);
    wait_until_served(scene, &second);
    wait_until("no Service to wait", || waiting() == 0);
    assert_logged_once(scene, "raise --max-endpoints");
    scene.lab.delete(&second);
    scene.restart(&scene.proxy);
}

/// Tables never shrink, so afterwards [`super::Fault::FullServiceMap`] cannot fill them.
/// The first agent to try dies with the larger table filled and not yet in use.
pub fn tables_grow(scene: &Scene, load: &Running) {
    let services = large_services(scene);
    scene.run_until_killed_at(&scene.proxy, "grow-copied", || {
        scene.node().wait_until_ready();
        scene.lab.apply_all(&services);
    });
    load.wait_for_traffic();
    scene.restart(&scene.proxy);
    services.iter().for_each(|service| wait_until_served(scene, service));
    wait_until("more endpoints than fitted at first", || {
        entries(scene.node(), "endpoints") > FIRST_CAPACITY.into()
    });
    services.iter().for_each(|service| scene.lab.delete(service));
    scene.wait_until_maps_equal_cluster();
}

/// Each needs more than half of [`FIRST_CAPACITY`].
fn large_services(scene: &Scene) -> [Service; 2] {
    scene.spares.clone().map(|mut service| {
        let first = service.ports[0].clone();
        let port = |port| ServicePort { name: format!("port-{port}"), port, ..first.clone() };
        service.ports = (80..89).map(port).collect();
        scene.crowd.behind(service, 0..Crowd::SIZE)
    })
}

fn wait_until_served(scene: &Scene, service: &Service) {
    scene.bystander.wait_for_answer(Protocol::Tcp, service.cluster_ip(Family::V4));
}

fn assert_logged_once(scene: &Scene, remedy: &str) {
    wait_until(&format!("the log to say {remedy:?}"), || scene.node().log().contains(remedy));
    assert_eq!(scene.node().log().matches(remedy).count(), 1, "lines that say {remedy:?}");
}
