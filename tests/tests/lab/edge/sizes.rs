//! What direct return's outer header does to large packets, ICMP errors and TCP Fast Open.

use std::{
    io::{ErrorKind, Read},
    net::UdpSocket,
};

use tests::{
    Builder, Cables, Connection, Echo, Family, Lab, PATIENCE,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE, flows, wait_until,
};

use super::{wait_for_direct_return, with_dsr, with_xdp};

fn check(lab: Builder) {
    let lab = lab.start();
    let ([a, b], client) = (lab.two_nodes(), lab.outside());
    let server = b.pod("server");
    let service =
        |name, port| lab.service(name).exposed().endpoints([server.endpoint().port(port)]);
    let [stream, fragments, whole, quick, pushing] = [
        ("stream", 8080),
        ("fragments", 8080),
        ("whole", 8080),
        ("quick", 9000),
        ("pushing", 9001),
    ]
    .map(|(name, port)| service(name, port));
    lab.apply_all([&stream, &fragments, &whole, &quick, &pushing]);
    lab.settle();
    wait_for_direct_return(&lab, a, &stream);
    let payload = Vec::from_iter((0..100_000u32).map(|it| (it % 251) as u8));

    // The first flows need no ICMP error, which many networks drop.
    for family in Family::BOTH {
        let mut connection = client.connect(Tcp, stream.load_balancer(family)).unwrap();
        (0..5).for_each(|_| _ = connection.exchange(&payload).unwrap());
    }
    let mut flow = client.connect(Udp, fragments.load_balancer(Family::V4)).unwrap();
    for length in [1473, 2960, 9000] {
        flow.exchange(&payload[..length]).unwrap();
    }
    assert_eq!(flows::drops(a, "too_big"), 0);

    for (family, mtu, length) in [(Family::V4, 1456, 1472), (Family::V6, 1424, 4000)] {
        let to = whole.load_balancer(family);
        let mut flow = Connection::open(client.socket(Udp, family), to, SILENCE).unwrap();
        wait_until("the client to learn the path's MTU", || {
            flow.exchange(&payload[..length]).is_ok()
        });
        let route = client.sh(&format!("ip route get {}", to.ip()));
        assert!(route.contains(&format!("mtu {mtu}")), "{route}");
    }

    for family in Family::BOTH {
        // The client's "port unreachable" is for the frontend, and must reach the backend.
        let backend = UdpSocket::from(server.bound_socket(Udp, family, 9001));
        backend.set_read_timeout(Some(PATIENCE)).unwrap();
        UdpSocket::from(client.socket(Udp, family))
            .send_to(b"x", pushing.load_balancer(family))
            .unwrap();
        backend.connect(backend.recv_from(&mut [0]).unwrap().1).unwrap();
        // Another test's fork may hold the client's socket open for a moment.
        wait_until("the error to reach the backend", || {
            backend.send(b"x").is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        });
    }

    [client, &server].iter().for_each(|host| host.sysctls(&[("ipv4/tcp_fastopen", "0x403")]));
    let _quick = Echo::start_on(&server, "quick", &[Tcp], 9000);
    for family in Family::BOTH.repeat(2) {
        let mut socket = client.socket(Tcp, family);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
            .send_to_with_flags(
                &payload[..3000],
                &quick.load_balancer(family).into(),
                libc::MSG_FASTOPEN,
            )
            .unwrap();
        socket.read_exact(&mut [0; 100]).unwrap();
    }
    let counter = server.sh("nstat -asz TcpExtTCPFastOpenPassive");
    assert_eq!(
        counter.split_whitespace().nth(2),
        Some("2"),
        "the second of each family has a cookie: {counter}"
    );
}

#[test]
fn large_packets_errors_and_fast_open_are_encapsulated() {
    check(Lab::builder().proxy(with_dsr(Proxy::agent())));
}

/// The cables for XDP also cut encapsulated GSO packets into segments, and verify their checksums.
#[test]
fn large_packets_are_encapsulated_beside_xdp() {
    check(Lab::builder().cables(Cables::VethForXdp).proxy(with_xdp(with_dsr(Proxy::agent()))));
}
