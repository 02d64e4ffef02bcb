//! Tests that need kernel modules which many machines lack. `cargo xtask vm` runs them.

use tests::{
    Family, Lab, Protocol,
    addresses::SECOND_LAN,
    scenarios::{Table, Transport},
};

use crate::core::is_core;

/// With offloads off every hop verifies the CRC32c, which must follow the changed ports.
#[test]
#[ignore = "needs SCTP: run `cargo xtask vm`"]
fn sctp_is_served_with_valid_checksums() {
    let lab = Lab::builder().sctp().offloads_off().start();
    Table::new(&lab).check_rows(|row| row.dial.transport == Transport::Sctp && is_core(row));
}

#[test]
#[ignore = "needs VLAN devices: run `cargo xtask vm`"]
fn node_ports_answer_on_a_vlan() {
    let lab = Lab::builder().start();
    for host in [&*lab.nodes()[0], lab.outside()] {
        host.configure("link add link eth0 name extra0 type vlan id 7");
    }
    assert_node_ports_answer_on_extra0(&lab);
}

#[test]
#[ignore = "needs WireGuard: run `cargo xtask vm`"]
fn node_ports_answer_through_wireguard() {
    let lab = Lab::builder().start();
    let ends = [&*lab.nodes()[0], lab.outside()];
    let keys = ends.map(|host| host.sh("umask 077; wg genkey | tee /run/key | wg pubkey"));
    for (host, peer, key) in [(ends[0], ends[1], &keys[1]), (ends[1], ends[0], &keys[0])] {
        host.sh(&format!(
            "ip link add extra0 type wireguard
             wg set extra0 private-key /run/key listen-port 51820 \
                peer {} endpoint {} allowed-ips {SECOND_LAN}",
            key.trim(),
            peer.ips().at(Family::V4, 51820),
        ));
    }
    assert_node_ports_answer_on_extra0(&lab);
}

/// Puts a network on the device `extra0` of `node-a` and of the client outside, and uses it.
fn assert_node_ports_answer_on_extra0(lab: &Lab) {
    let [a, b] = lab.two_nodes();
    for (host, place) in [(&**a, 1), (lab.outside(), 2)] {
        let add = |ip| format!("address add {ip} dev extra0");
        let addresses = SECOND_LAN.interface(place).both().map(add).join("\n");
        host.configure(&format!("link set extra0 up\n{addresses}"));
    }
    for pod in [a.pod("local"), b.pod("remote")] {
        let service = lab.service(pod.name()).with_node_port().endpoints([pod.endpoint()]);
        lab.apply(&service);
        lab.settle();
        for to in SECOND_LAN.nth(1).both().map(|ip| service.node_port(ip)) {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                assert_eq!(lab.outside().wait_for_answer(protocol, to).backend, pod.name());
            }
            let mut stream = lab.outside().connect(Protocol::Tcp, to).unwrap();
            assert_eq!(stream.exchange(&[7; 30_000]).unwrap().backend, pod.name());
        }
    }
}
