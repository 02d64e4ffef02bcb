//! What becomes of well-formed packets.

use std::net::SocketAddr;

use tests::{Family, Protocol, addresses::LAN};

use crate::{
    rig::{
        ETHERNET, Hook, Rig, SERVICES, backend, families_and_protocols, fresh_port, outsider, pod,
    },
    test_run::Verdict,
    wire::{ACK, ECHO, PORT_UNREACHABLE, Packet, RST, TIME_EXCEEDED, TOO_BIG, icmp},
};

/// A request that is not masqueraded, and one that is.
pub fn requests(rig: &Rig, family: Family, protocol: Protocol) -> [Packet; 2] {
    [
        Packet::new(protocol, pod(family), SERVICES.web.cluster_ip(family)),
        Packet::new(protocol, outsider(family), rig.node_port(&SERVICES.web, family)),
    ]
    .map(|request| request.carrying(33))
}

fn all_requests(rig: &Rig) -> impl Iterator<Item = Packet> {
    families_and_protocols().flat_map(|(family, protocol)| requests(rig, family, protocol))
}

#[track_caller]
fn assert_served(rig: &Rig, request: &Packet) -> Packet {
    let served = rig.exchange(request);
    assert_eq!(served.dst, backend(Family::of(request.src.ip())));
    served
}

#[test]
fn a_cluster_ip_keeps_the_source_of_a_pod() {
    let rig = Rig::take();
    rig.counting(&[("flows_opened", 6), ("source_ports_allocated", 0)], || {
        for (family, protocol) in families_and_protocols() {
            let [request, _] = requests(&rig, family, protocol);
            assert_eq!(assert_served(&rig, &request).src, request.src);
        }
    });
}

#[test]
fn a_node_port_masquerades() {
    let rig = Rig::take();
    // Each flow gets a port for its DNAT, and one for its SNAT.
    rig.counting(&[("flows_opened", 6), ("source_ports_allocated", 12)], || {
        for (family, protocol) in families_and_protocols() {
            let [_, request] = requests(&rig, family, protocol);
            let source = assert_served(&rig, &request).src;
            assert_eq!(source.ip(), rig.node.ip(family));
            assert!((10000..30000).contains(&source.port()), "{source}");
        }
    });
}

#[test]
fn the_nodes_own_packets_are_translated_and_routed_anew() {
    let rig = Rig::take();
    for (family, protocol) in families_and_protocols() {
        let client = rig.node.ips().at(family, fresh_port());
        let request = Packet::new(protocol, client, SERVICES.web.cluster_ip(family)).carrying(5);
        let served =
            request.recognise(&rig.expect(Verdict::Redirect, Hook::Sent, &request.bytes()));
        assert_eq!((served.src.ip(), served.dst), (client.ip(), backend(family)));
        let answer = rig.expect(Verdict::Pass, Hook::Arriving, &served.answer().bytes());
        assert_eq!(answer, request.answer().bytes());
    }
}

#[test]
fn an_absent_checksum_stays_absent() {
    let rig = Rig::take();
    for request in all_requests(&rig).filter(|it| it.protocol != Protocol::Tcp) {
        assert_served(&rig, &Packet { has_checksum: false, ..request });
    }
}

#[test]
fn a_udp_checksum_that_comes_to_zero_is_written_as_all_ones() {
    let rig = Rig::take();
    for family in Family::BOTH {
        let request = Packet::new(Protocol::Udp, pod(family), SERVICES.web.cluster_ip(family));
        let mut served = Packet { dst: backend(family), payload: vec![0; 2], ..request.clone() };
        let field = |packet: &Packet| packet.bytes()[packet.header_length() + 6..][..2].to_vec();
        served.payload = field(&served);
        assert_eq!(field(&served), [0xff; 2]);
        assert_eq!(rig.forward(&served.between(request.ends())), served);
    }
}

#[test]
fn options_and_extension_headers_are_stepped_over() {
    let rig = Rig::take();
    for options in [1, 3, 6] {
        for request in all_requests(&rig) {
            assert_served(&rig, &Packet { options, ..request });
        }
    }
}

pub fn check_fragments(rig: &Rig, request: Packet) {
    const SIZE: usize = 1200;
    let served = rig.exchange(&request);
    let [request, served] = [request, served].map(|it| it.segment(ACK, 101, 501).carrying(3001));
    for (sent, expected) in [(request.clone(), served.clone()), (served.answer(), request.answer())]
    {
        let id = fresh_port();
        for offset in [0, 2 * SIZE, SIZE] {
            let forwarded = rig.forward_bytes(&sent.fragment(id, offset, SIZE));
            assert_eq!(forwarded, expected.fragment(id, offset, SIZE), "at {offset}");
        }
    }
}

#[test]
fn fragments_are_translated_both_ways() {
    let rig = Rig::take();
    for options in [0, 2] {
        for request in all_requests(&rig).filter(|it| it.protocol != Protocol::Sctp) {
            check_fragments(&rig, Packet { options, ..request });
        }
    }
}

#[test]
fn fragmented_sctp_is_dropped_rather_than_given_a_wrong_crc() {
    let rig = Rig::take();
    rig.counting(&[("rewrite_failed", 4)], || {
        for request in all_requests(&rig).filter(|it| it.protocol == Protocol::Sctp) {
            rig.expect(Verdict::Drop, Hook::Arriving, &request.fragment(fresh_port(), 0, 32));
        }
    });
}

pub fn check_icmp_errors(rig: &Rig, request: &Packet) {
    let served = rig.exchange(request);
    let router = LAN.nth(1).get(Family::of(request.src.ip()));
    // Nobody can correct the CRC of a packet that may be quoted in part.
    let lengths = if request.protocol == Protocol::Sctp { &[8][..] } else { &[8, 21, 41] };
    // What a router saw, and what its sender sent.
    for (seen, sent) in [(served.clone(), request.clone()), (request.answer(), served.answer())] {
        let shown = if seen.dst.ip() == sent.dst.ip() { router } else { sent.dst.ip() };
        for kind in [TOO_BIG, TIME_EXCEEDED, PORT_UNREACHABLE] {
            for length in lengths {
                let error = |from, about: &Packet| {
                    let quote = &about.bytes()[..about.header_length() + length];
                    icmp(kind, (from, about.src.ip()), quote)
                };
                let forwarded = rig.forward_bytes(&error(router, &seen));
                assert_eq!(forwarded, error(shown, &sent), "{length} bytes of {seen:?}");
            }
        }
    }
}

#[test]
fn icmp_errors_reach_either_end_with_their_quotes_restored() {
    let rig = Rig::take();
    for (options, has_checksum) in [(0, true), (2, true), (0, false)] {
        for request in all_requests(&rig).filter(|it| has_checksum || it.protocol != Protocol::Tcp)
        {
            check_icmp_errors(&rig, &Packet { options, has_checksum, ..request });
        }
    }
}

#[test]
fn a_service_without_endpoints_refuses() {
    const LONGEST_QUOTE: usize = 128;
    let rig = Rig::take();
    let check = |hook, request: Packet| {
        let bytes = request.bytes();
        let refusal = if request.protocol == Protocol::Tcp && request.options == 0 {
            let next = request.seq + 1 + request.payload.len() as u32;
            request.answer().segment(RST | ACK, 0, next).carrying(0).bytes()
        } else if request.protocol == Protocol::Sctp && request.options == 0 {
            request.answer().segment(RST, request.seq, 0).carrying(0).bytes()
        } else {
            let quote = &bytes[..bytes.len().min(LONGEST_QUOTE)];
            icmp(PORT_UNREACHABLE, (request.dst.ip(), request.src.ip()), quote)
        };
        let frame = rig.frame_ip(&bytes);
        let (verdict, answer) = rig.run_frame(hook, &frame);
        assert_eq!((verdict, &answer[ETHERNET..]), (Verdict::Redirect, &*refusal), "{request:?}");
        let receiver = if hook == Hook::Sent { &frame[..6] } else { &frame[6..12] };
        assert_eq!(&answer[..6], receiver);
    };
    rig.counting(&[("\"no_endpoints", 48), ("flows_opened", 0)], || {
        for (family, protocol) in families_and_protocols() {
            let own = rig.node.ips().at(family, fresh_port());
            for (hook, client) in [(Hook::Arriving, pod(family)), (Hook::Sent, own)] {
                for (options, length) in [(0, 0), (0, 7), (0, 1000), (1, 7)] {
                    let request = Packet::new(protocol, client, SERVICES.empty.cluster_ip(family));
                    check(hook, Packet { options, ..request.carrying(length) });
                }
            }
        }
    });
}

#[test]
fn other_traffic_stays_byte_for_byte() {
    let rig = Rig::take();
    rig.counting(&[("flows_opened", 0)], || {
        for (family, protocol) in families_and_protocols() {
            let (client, frontend) = (pod(family), SERVICES.web.cluster_ip(family));
            let node_port = rig.node_port(&SERVICES.web, family);
            for to in [
                backend(family),
                SocketAddr::new(frontend.ip(), 81),
                SocketAddr::new(node_port.ip(), 22),
                SocketAddr::new(backend(family).ip(), node_port.port()),
            ] {
                let packet = Packet::new(protocol, client, to).carrying(100);
                rig.assert_untouched(&packet.bytes());
                rig.assert_untouched(&packet.answer().bytes());
                rig.assert_untouched(&packet.fragment(client.port(), 0, 64));
                rig.assert_untouched(&packet.fragment(client.port(), 64, 64));
                rig.assert_untouched(&icmp(TOO_BIG, (to.ip(), client.ip()), &packet.bytes()));
            }
            rig.assert_untouched(&icmp(ECHO, (client.ip(), frontend.ip()), b"ping"));
            // A segment in mid-stream may belong to a connection that netfilter translates.
            let midstream = Packet::new(Protocol::Tcp, client, frontend).segment(ACK, 7, 7);
            rig.assert_untouched(&midstream.bytes());
        }
    });
}

/// A test run cannot move the tag out of the frame, as a device does. `vm_only` has real VLANs.
#[test]
fn tagged_and_foreign_frames_stay_byte_for_byte() {
    let rig = Rig::take();
    for request in all_requests(&rig) {
        let plain = rig.frame_ip(&request.bytes());
        let tagged = |kind| rig.frame(kind, &[&[0, 7], &plain[12..]].concat());
        let for_another_host = [&[2, 0, 0, 0, 0, 8], &plain[6..]].concat();
        let arp = rig.frame(0x0806, &request.bytes());
        for frame in [tagged(0x8100), tagged(0x88a8), for_another_host, arp] {
            assert_eq!(rig.run_frame(Hook::Arriving, &frame), (Verdict::Pass, frame.clone()));
        }
    }
}
