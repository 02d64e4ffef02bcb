//! Packets whose transport header lies outside the linear part of their buffer, as gve leaves them.

#![allow(unsafe_code)]

use std::{
    net::{IpAddr, UdpSocket},
    os::fd::AsRawFd,
};

use etherparse::PacketBuilder;
use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{LinkAddr, MsgFlags, sendto},
};
use socket2::{Domain, Type};
use tests::{Family, Host, Lab, PATIENCE, Protocol::Udp, offload, wait_until};

use super::Scene;

fn link_address(host: &Host, device: &str) -> LinkAddr {
    let all = host.in_netns(|| Vec::from_iter(getifaddrs().unwrap()));
    let mut own = all.iter().filter(|it| it.interface_name == device);
    own.find_map(|it| it.address?.as_link_addr().copied()).expect(device)
}

#[test]
fn large_datagrams_are_offloaded() {
    const PACKET_VNET_HDR: i32 = 15;
    const PORT: u16 = 5000;
    let scene = Scene::new(Lab::builder());
    let (node, client) = (scene.node(), &scene.client);
    for pod in [client, &scene.server] {
        pod.configure("link set eth0 mtu 9000");
        node.configure(&format!("link set {} mtu 9000", pod.device()));
    }
    let to = scene.web.cluster_ip(Family::V4);
    let (IpAddr::V4(source), IpAddr::V4(frontend)) = (client.ip(Family::V4), to.ip()) else {
        unreachable!()
    };
    let answers = UdpSocket::from(client.bound_socket(Udp, Family::V4, PORT));
    answers.set_read_timeout(Some(PATIENCE)).unwrap();

    // A packet socket puts as many bytes into the linear part as its virtio header says.
    let raw = client.raw_socket(Domain::PACKET, Type::RAW, 0.into()).unwrap();
    let (fd, on) = (raw.as_raw_fd(), std::ptr::from_ref(&1i32).cast());
    // SAFETY: the call reads the four bytes at `on`.
    assert_eq!(unsafe { libc::setsockopt(fd, libc::SOL_PACKET, PACKET_VNET_HDR, on, 4) }, 0);
    let mut frame = [0u16, 14 + 20, 0, 0, 0].map(u16::to_ne_bytes).concat();
    let (own, gateway) = (link_address(client, "eth0"), link_address(node, client.device()));
    PacketBuilder::ethernet2(own.addr().unwrap(), gateway.addr().unwrap())
        .ipv4(source.octets(), frontend.octets(), 64)
        .udp(PORT, to.port())
        .write(&mut frame, &[7; 5000])
        .unwrap();
    let exchange = || {
        sendto(raw.as_raw_fd(), &frame, &own, MsgFlags::empty()).unwrap();
        assert!(answers.recv(&mut [0; 9000]).unwrap() > 5000);
    };
    // The answers are linear, and alone would make up half.
    wait_until("both directions to be offloaded", || {
        let before = offload::packets(node);
        (0..100).for_each(|_| exchange());
        offload::packets(node) - before > 150
    });
}
