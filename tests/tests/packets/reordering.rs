//! Datagrams whose fragments arrive last first, between real sockets through the agent's own table.

use std::net::{SocketAddr, UdpSocket};

use socket2::{Domain, Type};
use tests::{Family, Host, PATIENCE, Protocol::Udp};

use crate::{
    rig::{LAB, Rig, fresh_port},
    wire::Packet,
};

const SIZE: usize = 1200;

/// Sends a datagram in reverse order, and returns the source that `receiver` sees.
#[track_caller]
fn send_reversed(from: &Host, ends: (SocketAddr, SocketAddr), receiver: &UdpSocket) -> SocketAddr {
    let (datagram, id) = (Packet::new(Udp, ends.0, ends.1).carrying(20_000), fresh_port());
    let raw = from.raw_socket(Domain::for_address(ends.1), Type::RAW, libc::IPPROTO_RAW.into());
    let (raw, to) = (raw.unwrap(), SocketAddr::new(ends.1.ip(), 0).into());
    for offset in (0..datagram.payload.len()).step_by(SIZE).rev() {
        raw.send_to(&datagram.fragment(id, offset, SIZE), &to).unwrap();
    }
    let mut received = vec![0; 1 << 16];
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    let (length, source) = receiver.recv_from(&mut received).expect("the whole datagram");
    assert!(received[..length] == datagram.payload, "other bytes have arrived");
    source
}

#[test]
fn fragments_that_overtake_the_first_are_translated_both_ways() {
    let rig = Rig::take();
    let (pod, server) = (rig.node.pod("client"), rig.node.pod("server"));
    let service = tests::Service::new("reordered", 30, &[Udp]).exposed().target_port(9094);
    let service = service.endpoints([server.endpoint()]);
    LAB.apply(&service);
    LAB.settle();
    for family in Family::BOTH {
        let backend = UdpSocket::from(server.bound_socket(Udp, family, 9094));
        for (client, frontend) in
            [(&*pod, service.cluster_ip(family)), (LAB.outside(), rig.node_port(&service, family))]
        {
            let socket = UdpSocket::from(client.bound_socket(Udp, family, fresh_port()));
            let source = send_reversed(client, (socket.local_addr().unwrap(), frontend), &backend);
            let reply = (backend.local_addr().unwrap(), source);
            assert_eq!(send_reversed(&server, reply, &socket), frontend);
        }
    }
}
