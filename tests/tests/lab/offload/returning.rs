//! A flow can go back to the stack at any moment. The lab's nodes drop what conntrack finds invalid.

use std::{
    io::Read,
    net::Shutdown,
    time::{Duration, Instant},
};

use tests::{
    Connection, Family, Lab,
    Protocol::Tcp,
    Proxy, eventually, flows,
    offload::{self, use_until_offloaded},
};

use super::{Scene, talk};

/// Conntrack's timeout for data that awaits its ACK. An idle connection gets a day.
const UNACKNOWLEDGED: u64 = 300;

/// Connections of which conntrack has missed far more than a window, in both directions.
fn open_with_gaps(scene: &Scene) -> Vec<Connection> {
    let open = |(client, to)| {
        let mut connection = scene.offloaded(client, Tcp, to);
        (0..100).for_each(|_| drop(connection.exchange(&[7; 30_000]).unwrap()));
        connection
    };
    scene.routes().into_iter().map(open).collect()
}

/// The state and the seconds left of each entry for the backend's port.
fn entries(scene: &Scene) -> Vec<(String, u64)> {
    let port = tests::ECHO_PORT;
    let list = format!("conntrack -L -p tcp --reply-port-src {port} -f");
    let entries = scene.node().sh(&format!("{list} ipv4; {list} ipv6"));
    let entry = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        (words[3].to_owned(), words[2].parse().unwrap())
    };
    entries.lines().map(entry).collect()
}

#[track_caller]
fn wait_for_entries(scene: &Scene, what: &str, holds: impl Fn(&[(String, u64)]) -> bool) {
    eventually(what, || {
        Some(entries(scene)).filter(|it| !holds(it)).map_or(Ok(()), |it| Err(format!("{it:?}")))
    });
}

#[track_caller]
fn assert_may_idle_for_hours(scene: &Scene, count: usize) {
    wait_for_entries(scene, "entries that may idle for hours", |entries| {
        entries.iter().filter(|(_, left)| *left > 10 * UNACKNOWLEDGED).count() == count
    });
}

fn for_each_engine(test: impl Fn(&Scene)) {
    for proxy in [Proxy::agent(), Proxy::own_table()] {
        test(&Scene::new(Lab::builder().proxy(proxy)));
    }
}

#[test]
fn conntracks_entry_lasts_while_a_connection_idles_and_ends_with_it() {
    for_each_engine(|scene| {
        let mut connections = open_with_gaps(scene);
        assert_may_idle_for_hours(scene, connections.len());
        // Once the leases have run out, a single exchange takes the stack.
        scene.wait_for_leases_to_end();
        connections.iter_mut().for_each(|connection| talk(connection, 1));
        assert_may_idle_for_hours(scene, connections.len());

        for (place, mut connection) in connections.into_iter().enumerate() {
            talk(&mut connection, 20);
            if place % 2 == 0 {
                connection.socket().shutdown(Shutdown::Write).unwrap();
                assert_eq!(connection.socket().read(&mut [0]).unwrap(), 0);
            } else {
                connection.socket().set_linger(Some(Duration::ZERO)).unwrap();
            }
        }
        wait_for_entries(scene, "the entries to end", |entries| {
            entries.iter().all(|(state, left)| *left <= 10 || state == "TIME_WAIT")
        });
        let mut ours = flows::of(scene.node(), Tcp);
        ours.retain(|flow| flow.engine == "bpf" && flow.state != "Closed");
        assert!(ours.is_empty(), "{ours:?}");
    });
}

#[test]
fn an_entry_whose_peer_has_vanished_is_not_kept_for_a_day() {
    let scene = Scene::new(Lab::builder());
    let mut connection = scene.offloaded(&scene.client, Tcp, scene.web.cluster_ip(Family::V4));
    scene.server.sh("nft 'table inet gone {
        chain deaf { type filter hook input priority 0; drop; };
        chain mute { type filter hook output priority 0; drop; }; }'");
    connection.socket().set_read_timeout(Some(tests::SILENCE)).unwrap();
    assert!(connection.ping().is_err());
    wait_for_entries(&scene, "a short timeout", |entries| {
        entries.iter().all(|it| it.1 <= UNACKNOWLEDGED)
    });
}

#[test]
fn slow_flows_outlast_the_agent_the_offload_and_the_programs() {
    let scene = Scene::new(Lab::builder());
    let node = scene.node();
    // Idle UDP flows must outlast a start on an emulated machine.
    let agent = Proxy::agent().flag("--conntrack-udp-timeout=1h");
    let agent = agent.flag("--conntrack-udp-timeout-stream=1h");
    for leaves_programs in [true, false] {
        node.start(&agent);
        let (mut connections, mut held) = (open_with_gaps(&scene), scene.hold());
        use_until_offloaded(node, &mut held);
        node.kill();
        connections.iter_mut().for_each(|connection| talk(connection, 20));
        if leaves_programs {
            node.start(&agent.clone().flag("--offload=off"));
        } else {
            node.inspect("--cleanup");
        }
        for connection in &mut connections {
            connection.exchange(&[7; 30_000]).unwrap();
        }
        // Without the programs a translated socket names its backend.
        for held in held.iter_mut().filter(|_| leaves_programs) {
            held.check().unwrap();
        }
        assert_may_idle_for_hours(&scene, 2 * connections.len());
        drop((connections, held));
        assert_may_idle_for_hours(&scene, 0);
    }
}

#[test]
fn udp_does_not_expire_under_its_lease() {
    for proxy in [Proxy::agent(), Proxy::own_table()] {
        let proxy =
            proxy.flag("--conntrack-udp-timeout=2s").flag("--conntrack-udp-timeout-stream=2s");
        let scene = Scene::new(Lab::builder().proxy(proxy));
        let (mut held, began) = (scene.hold(), Instant::now());
        while began.elapsed() < Duration::from_secs(5) {
            held.iter_mut().for_each(|held| held.check().unwrap());
        }
        offload::assert_used(scene.node());
    }
}
