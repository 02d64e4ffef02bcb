//! The connections of a backend that has vanished.

use std::{
    io::ErrorKind,
    time::{Duration, Instant},
};

use tests::{Family, Host, Protocol::Tcp, concurrently, flows};

use super::{BlackHole, each_path};

#[test]
fn only_the_connections_of_a_silent_backend_that_has_left_are_reset() {
    each_path(|lab, proxy| {
        let [a, b] = lab.two_nodes();
        let client = a.pod("client");
        let [dead, alive, heir] = ["dead", "alive", "heir"].map(|name| b.pod(name));
        let [gone, removed, terminating, opted_out] =
            [("gone", &dead), ("removed", &alive), ("terminating", &dead), ("opted-out", &dead)]
                .map(|(name, pod)| {
                    let resets = (name != "opted-out").to_string();
                    let service = lab.service(name).with_node_port().endpoints([pod.endpoint()]);
                    service.annotation("kube-ebpf-proxy.io/reset-dead-connections", &resets)
                });
        lab.apply_all([&gone, &removed, &terminating, &opted_out]);
        lab.settle();
        let connect = |service: &tests::Service| {
            let routes = Family::BOTH.into_iter().flat_map(|family| -> [(&Host, _); 3] {
                let (cluster_ip, node_port) =
                    (service.cluster_ip(family), service.node_port(a.ip(family)));
                [(&client, cluster_ip), (lab.outside(), node_port), (a, cluster_ip)]
            });
            Vec::from_iter(routes.map(|(host, to)| {
                let mut connection = host.connect(Tcp, to).unwrap();
                // Enough for the offload.
                (0..40).for_each(|_| _ = connection.ping().unwrap());
                (format!("{} to {to}", host.name()), connection)
            }))
        };
        let [doomed, mut served] = [&gone, &removed].map(connect);
        let mut spared = Vec::from_iter([&terminating, &opted_out].into_iter().flat_map(connect));

        let hole = BlackHole::silencing(&dead);
        lab.apply(&terminating.endpoints([dead.endpoint().terminating()]));
        for service in [gone, removed, opted_out] {
            let mut service = service;
            service.endpoints = vec![heir.endpoint()];
            lab.apply(&service);
        }
        lab.settle();
        spared.iter().for_each(|(_, it)| _ = it.socket().send(b"ping").unwrap());
        let began = Instant::now();
        concurrently(doomed.len(), doomed, |(route, mut connection)| {
            assert_eq!(
                connection.ping().unwrap_err().kind(),
                ErrorKind::ConnectionReset,
                "{route}"
            );
        });
        eprintln!("reset after {:.1?}; own table: {}", began.elapsed(), proxy.has_own_table());
        assert!(flows::drops(a, "backend_gone") >= 6);

        for (route, connection) in &mut served {
            assert_eq!(connection.ping().expect(route).backend, "alive");
        }
        drop(hole);
        for (route, connection) in &mut spared {
            connection.socket().set_read_timeout(Some(Duration::from_secs(120))).unwrap();
            assert_eq!(connection.ping().expect(route).backend, "dead");
        }
    });
}
