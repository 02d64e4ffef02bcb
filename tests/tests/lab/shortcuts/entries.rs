//! The offload changes no setting of the node, and a lease and its entry end together.

use std::{
    io::{self, ErrorKind, Write},
    net::{IpAddr, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use etherparse::PacketBuilder;
use socket2::{Domain, Type};
use tests::{
    Connection, ECHO_PORT, Family, Lab, Node, PATIENCE,
    Protocol::{Tcp, Udp},
    Proxy, eventually, offload,
};

use super::{offloaded, talk, use_until_offloaded};
use crate::netfilter::{
    rules::{Rules, chain, entries},
    scene::Scene,
};

#[test]
fn leases_leave_conntrack_as_it_would_be() {
    Scene::open(Lab::builder()).run(cases![
        a_blind_fin_and_reset_close_no_other_connection,
        aborted_connections_are_closed,
        a_client_that_dials_again_after_a_reset_gets_the_new_backend,
        a_reset_arrives_after_more_than_2_gib,
        // Last, because these change the pod's device and the agent.
        a_pod_without_offloads_gets_finished_frames,
        no_answer_reaches_the_client_that_had_the_port_before_a_flush,
    ]);
}

/// `be_liberal` and `ignore_invalid_rst`.
pub fn tcp_sysctls(node: &Node) -> String {
    node.sh("cd /proc/sys/net/netfilter; cat *tcp_be_liberal *tcp_ignore_invalid_rst | tr -d '\n'")
}

fn a_blind_fin_and_reset_close_no_other_connection(scene: &Scene) {
    let (node, to) = (scene.node(), scene.outside().ips().at(Family::V4, ECHO_PORT));
    offloaded(scene, Tcp);
    assert_eq!(tcp_sysctls(node), "00");
    let mut connection = scene.pod().connect(Tcp, to).unwrap();
    talk(&mut connection, 200);
    let source = connection.ping().unwrap().source;
    let (IpAddr::V4(from), IpAddr::V4(at)) = (to.ip(), source.ip()) else { unreachable!() };
    let raw =
        scene.outside().raw_socket(Domain::IPV4, Type::RAW, libc::IPPROTO_RAW.into()).unwrap();
    for (quarter, is_reset) in (0..4).flat_map(|it| [(it, false), (it, true)]) {
        let segment = PacketBuilder::ipv4(from.octets(), at.octets(), 64);
        let segment = segment.tcp(ECHO_PORT, source.port(), quarter << 30 | 7, 512).ack(7);
        let mut bytes = Vec::new();
        if is_reset { segment.rst() } else { segment.fin() }.write(&mut bytes, &[]).unwrap();
        raw.send_to(&bytes, &source.into()).unwrap();
    }
    let entry = entries(node, Family::V4, &format!("-p tcp -d {from}")).concat();
    assert!(entry.contains(" ESTABLISHED "), "{entry}");
}

fn abort(connection: Connection) {
    connection.socket().set_linger(Some(Duration::ZERO)).unwrap();
}

fn aborted_connections_are_closed(scene: &Scene) {
    let (node, service) = (scene.node(), scene.remote());
    for family in Family::BOTH.repeat(5) {
        let to = service.node_port(node.ip(family));
        let mut connection = use_until_offloaded(node, scene.outside().connect(Tcp, to).unwrap());
        connection.exchange(&[7; 30_000]).unwrap();
        // Its echo is still on the way.
        connection.socket().send(&[7; 1000]).unwrap();
        abort(connection);
    }
    let filter = format!("-p tcp --dport {} --state ESTABLISHED", service.ports[0].node_port);
    eventually("the entries to close", || {
        let open = Family::BOTH.map(|family| entries(node, family, &filter)).concat();
        if open.is_empty() { Ok(()) } else { Err(open.join("\n")) }
    });
}

fn a_client_that_dials_again_after_a_reset_gets_the_new_backend(scene: &Scene) {
    let pods = [&scene.shop.local, &scene.shop.remote];
    let service =
        scene.add(scene.lab.service("replaced").with_node_port().endpoints([pods[0].endpoint()]));
    let to = service.node_port(scene.node().ip(Family::V4));
    let dial = || {
        // A process that another test forks holds the last socket for a moment.
        let socket = eventually("the port to be free", || {
            let socket = scene.outside().socket(Tcp, Family::V4);
            socket.bind(&scene.outside().ips().at(Family::V4, 4002).into()).map(|()| socket)
        });
        Connection::open(socket, to, PATIENCE).unwrap()
    };
    let mut connection = dial();
    for next in pods.iter().cycle().skip(1).take(4) {
        connection = use_until_offloaded(scene.node(), connection);
        scene.add(service.clone().endpoints([next.endpoint()]));
        talk(&mut connection, 10);
        abort(connection);
        connection = dial();
        assert_eq!(connection.ping().unwrap().backend, next.name());
    }
}

fn a_reset_arrives_after_more_than_2_gib(scene: &Scene) {
    const PORT: u16 = 4003;
    let (node, pod) = (scene.node(), &scene.shop.local);
    let service = scene
        .add(scene.lab.service("sink").with_node_port().endpoints([pod.endpoint().port(PORT)]));
    let listener = pod.bound_socket(Tcp, Family::V4, PORT);
    listener.listen(1).unwrap();
    let (socket, before) = (scene.outside().socket(Tcp, Family::V4), offload::packets(node));
    socket.connect(&service.node_port(node.ip(Family::V4)).into()).unwrap();
    socket.set_linger(Some(Duration::ZERO)).unwrap();
    let (mut stream, mut sink) =
        (TcpStream::from(socket), TcpListener::from(listener).accept().unwrap().0);
    sink.set_read_timeout(Some(PATIENCE)).unwrap();
    let reader = thread::spawn(move || {
        io::copy(&mut io::BufReader::with_capacity(1 << 18, &mut sink), &mut io::sink())
    });
    (0..12 << 10).for_each(|_| stream.write_all(&[0; 1 << 18]).unwrap());
    drop(stream);
    assert_eq!(reader.join().unwrap().unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(offload::packets(node) > before);
}

/// As a pod with a network stack of its own needs.
fn a_pod_without_offloads_gets_finished_frames(scene: &Scene) {
    let pod = &scene.shop.local;
    scene.node().sh(&format!("ethtool -K {} tx off tso off gso off", pod.device()));
    let count =
        chain("filter hook prerouting priority raw", "meta length > 1500 counter name seen");
    let (too_large, mut connection) = (Rules::load(pod, &[count]), offloaded(scene, Tcp));
    let before = offload::packets(scene.node());
    (0..100).for_each(|_| drop(connection.exchange(&[7; 30_000]).unwrap()));
    assert!(offload::packets(scene.node()) > before);
    assert_eq!(too_large.seen(), 0);
}

fn no_answer_reaches_the_client_that_had_the_port_before_a_flush(scene: &Scene) {
    let node = scene.node();
    node.start(&Proxy::agent().flag("--snat-port-range=20000-20000"));
    let to = scene.remote().node_port(node.ip(Family::V4));
    let [first, mut second] = [(); 2].map(|()| scene.outside().connect(Udp, to).unwrap());
    let first = use_until_offloaded(node, first);
    node.sh("conntrack -F");
    assert_eq!(second.ping().unwrap().source.port(), 20000);
    first.socket().send(b"lost").unwrap();
    // The echo of that would come first, and fail the comparison.
    talk(&mut second, 100);
}
