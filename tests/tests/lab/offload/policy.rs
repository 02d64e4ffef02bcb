//! The stack checks every flow again within a second.

use std::time::{Duration, Instant};

use tests::{
    Connection, Family, Lab,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE, concurrently, eventually,
    tcp_info::TcpInfo,
};

use super::Scene;

/// Uses a connection until `has_noticed`. An exchange that begins after a second must have.
fn assert_noticed(
    mut connection: Connection,
    changed: Instant,
    has_noticed: impl Fn(&mut Connection) -> bool,
) -> Connection {
    loop {
        let late = changed.elapsed();
        if has_noticed(&mut connection) {
            return connection;
        }
        assert!(late < Duration::from_secs(1), "the change went unnoticed for {late:?}");
    }
}

/// TCP and UDP on every route, which `work` then gets as they are offloaded.
fn with_each(scene: &Scene, change: impl FnOnce(), work: impl Fn(Connection, Instant) + Sync) {
    let dials = scene.routes().into_iter().flat_map(|route| [(route, Tcp), (route, Udp)]);
    let mut connections: Vec<_> =
        dials.map(|((client, to), protocol)| scene.offloaded(client, protocol, to)).collect();
    connections.iter_mut().for_each(|connection| super::talk(connection, 2));
    change();
    let changed = Instant::now();
    concurrently(usize::MAX, connections, |connection| work(connection, changed));
}

fn assert_cut_by(proxy: Proxy, script: impl Fn(&Scene, Family) -> String) {
    let scene = Scene::new(Lab::builder().proxy(proxy));
    let script = Family::BOTH.map(|family| script(&scene, family)).join("\n");
    with_each(
        &scene,
        || drop(scene.node().sh(&script)),
        |connection, changed| {
            connection.socket().set_read_timeout(Some(SILENCE)).unwrap();
            assert_noticed(connection, changed, |connection| connection.ping().is_err());
        },
    );
}

#[test]
fn a_new_drop_rule_takes_hold() {
    for proxy in [Proxy::agent(), Proxy::own_table()] {
        assert_cut_by(proxy, |scene, family| {
            let tool = if family == Family::V4 { "iptables" } else { "ip6tables" };
            format!("{tool} -w -I FORWARD -d {} -j DROP", scene.server.ip(family))
        });
    }
}

#[test]
fn a_new_route_takes_hold() {
    assert_cut_by(Proxy::agent(), |scene, family| {
        let (flag, ip) = (if family == Family::V4 { "-4" } else { "-6" }, scene.server.ip(family));
        format!("ip {flag} rule add to {ip} blackhole")
    });
}

#[test]
fn a_new_neighbour_takes_hold() {
    assert_cut_by(Proxy::agent(), |scene, family| {
        let (ip, device) = (scene.server.ip(family), scene.server.device());
        format!("ip neighbour replace {ip} lladdr 02:00:00:00:00:99 dev {device}")
    });
}

#[test]
fn a_smaller_mtu_takes_hold() {
    const MTU: u32 = 1300;
    let scene = Scene::new(Lab::builder());
    let send = |connection: &mut Connection| {
        connection.exchange(&[7; 10_000]).unwrap();
        TcpInfo::of(connection.socket()).unwrap().path_mtu() == MTU
    };
    for (client, to) in scene.routes() {
        let (ip, device) = (scene.server.ip(Family::of(to.ip())), scene.server.device());
        let mut connection = scene.offloaded(client, Tcp, to);
        assert!(!send(&mut connection));
        scene.node().configure(&format!("route replace {ip} dev {device} mtu lock {MTU}"));
        assert_noticed(connection, Instant::now(), send);
        scene.node().configure(&format!("route replace {ip} dev {device}"));
    }
}

#[test]
fn udp_leaves_a_backend_that_has_gone_and_tcp_stays() {
    for proxy in [Proxy::agent(), Proxy::own_table()] {
        let scene = Scene::new(Lab::builder().proxy(proxy));
        let successor = scene.node().pod("successor");
        let replace = || {
            scene.lab.apply(&scene.web.clone().endpoints([successor.endpoint()]));
            eventually("the new backend", || {
                let backend = scene.client.ask(Tcp, scene.web.cluster_ip(Family::V6)).backend;
                (backend == "successor").then_some(()).ok_or(backend)
            });
        };
        with_each(&scene, replace, |mut connection, changed| {
            if connection.socket().r#type().unwrap() == socket2::Type::DGRAM {
                assert_noticed(connection, changed, |it| it.ping().unwrap().backend == "successor");
            } else {
                while changed.elapsed() < SILENCE {
                    assert_eq!(connection.ping().unwrap().backend, "server");
                }
            }
        });
    }
}
