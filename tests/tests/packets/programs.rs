//! The variants of the programs: each must pass the verifier, and do its work.

use std::{fs, net::SocketAddr};

use tests::{Dual, Family, Protocol, eventually, wait_until};

use crate::{
    connection::Connection,
    rig::{
        Hook, PROGRAMS, Rig, SERVICES, backend, families_and_protocols, fresh_port, outsider, pod,
        tunnel_ips,
    },
    test_run::Verdict,
    wire::{ACK, Packet},
};

#[test]
fn every_program_loads_with_and_without_the_options() {
    let rig = Rig::take();
    let names = "collect connect4 connect6 egress egress_ip ingress ingress_ip peername4 \
                 peername6 recvmsg4 recvmsg6 sendmsg4 sendmsg6 sockops";
    for node in [rig.node, rig.tuned.node] {
        for name in names.split(' ') {
            eventually(name, || fs::metadata(node.path(&format!("{PROGRAMS}/kep_{name}"))));
        }
    }
}

#[test]
fn the_programs_log_only_when_asked() {
    let rig = Rig::take();
    let syn = Packet::new(Protocol::Tcp, pod(Family::V4), SERVICES.web.cluster_ip(Family::V4));
    let refused = Packet { dst: SERVICES.empty.cluster_ip(Family::V4), ..syn.clone() };
    for node in [&*rig, &rig.tuned] {
        node.forward(&syn);
        node.expect(Verdict::Redirect, Hook::Arriving, &refused.bytes());
    }
    for line in ["kernel: port 80 goes to a backend's 8080", "kernel: dropped a packet for port 80"]
    {
        wait_until(line, || rig.tuned.node.log().contains(line));
    }
    assert!(!rig.node.log().contains("kernel: "));
}

#[test]
fn the_fast_path_redirects_both_ways_and_counts_the_hop() {
    let rig = Rig::take();
    for (family, protocol) in families_and_protocols() {
        let frontend = rig.tuned.node_port(&SERVICES.web, family);
        let served = rig.tuned.exchange(&Packet::new(protocol, outsider(family), frontend));
        assert_eq!((served.src.ip(), served.dst), (frontend.ip(), backend(family)));
    }
    for family in Family::BOTH {
        let open = Connection::open(&rig.tuned, pod(family), SERVICES.web.cluster_ip(family));
        // The stack must answer a packet that has no hop left.
        let last = |packet: &Packet| Packet { hop_limit: 1, ..packet.clone() }.bytes();
        let passed = rig.tuned.expect(Verdict::Pass, Hook::Arriving, &last(&open.request));
        assert_eq!(passed, last(&open.served));
    }
}

#[test]
fn a_device_without_ethernet_headers_is_served() {
    // A test run reads bytes 12 and 13 as the EtherType on any device. They lie in the source.
    let sources = Dual { v4: "8.0.0.1", v6: "fd00:18:86dd::1" }.map(|ip| ip.parse().unwrap());
    let rig = Rig::take();
    for (family, protocol) in families_and_protocols() {
        let client: SocketAddr = sources.at(family, fresh_port());
        let request = Packet::new(protocol, client, SERVICES.web.cluster_ip(family)).carrying(40);
        let served = rig.tunnel().forward(&request);
        assert_eq!((served.src.ip(), served.dst), (tunnel_ips().get(family), backend(family)));
        assert_eq!(rig.forward(&served.answer()), request.answer());
    }
}

#[test]
fn a_gso_packet_must_fit_the_mtu_with_its_tcp_options() {
    const MTU: usize = 1500;
    const OPTIONS: usize = 12;
    let mut rig = Rig::take();
    for family in Family::BOTH {
        let open = Connection::open(&rig.tuned, pod(family), SERVICES.web.cluster_ip(family));
        let data = open.request.segment(ACK, 101, 501).carrying(2900);
        let (mut bytes, header) = (data.bytes(), data.header_length());
        // The first bytes of the payload become options.
        bytes[header + 12] += (OPTIONS as u8 / 4) << 4;
        let largest = MTU - header - 20 - OPTIONS;
        // What is too big goes to the stack, which answers it.
        for (size, verdict) in [(largest, Verdict::Redirect), (largest + 1, Verdict::Pass)] {
            rig.tuned.segment_size = size as u32;
            assert_eq!(rig.tuned.run(Hook::Arriving, &bytes).0, verdict, "segments of {size}");
        }
        rig.tuned.segment_size = 0;
    }
}
