//! Packets that are broken, forged or not allowed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde_json::{Value, json};
use tests::{Daemon, Family, Protocol, eventually, wait_until};

use crate::{
    connection::Connection,
    rig::{
        ETHERNET, Hook, Port, Rig, SERVICES, backend, families_and_protocols, fresh_port, outsider,
        pod, tunnel_ips,
    },
    test_run::Verdict,
    wire::{ACK, FIN, PORT_UNREACHABLE, Packet, REDIRECT, RST, SYN, icmp},
};

/// Checks that connections, masqueraded or not, are as open after `disturb` as before.
fn assert_harmless(disturb: impl Fn(&Port, &Connection)) {
    let rig = Rig::take();
    for family in Family::BOTH {
        for client in [pod(family), outsider(family)] {
            let open = Connection::open(&rig, client, SERVICES.alternating.cluster_ip(family));
            disturb(&rig, &open);
            // A flow that counted as closed would give this SYN to the other backend.
            open.client_sends(SYN, 77_000, 0);
            open.assert_carries_on();
        }
    }
}

#[test]
fn resets_and_fins_out_of_the_window_close_nothing() {
    for seq in [0, 100, 102, 502, 1 << 31] {
        assert_harmless(|_, open| open.client_sends(RST, seq, 0));
        assert_harmless(|_, open| open.backend_sends(RST | ACK, seq, 0));
    }
    assert_harmless(|_, open| {
        open.client_sends(FIN | ACK, 9000, 501);
        open.backend_sends(FIN | ACK, 7000, 101);
    });
    assert_harmless(|_, open| {
        open.client_sends(FIN | ACK, 9000, 7001);
        open.backend_sends(FIN | ACK, 7000, 9001);
    });
}

#[test]
fn forged_icmp_errors_close_nothing_and_reach_no_third_party() {
    assert_harmless(|port, open| {
        let family = Family::of(open.request.src.ip());
        let forger = tunnel_ips().get(family);
        for quoted in [open.served.clone(), open.request.answer()] {
            let error = |kind, to| icmp(kind, (forger, to), &quoted.bytes());
            port.forward_bytes(&error(PORT_UNREACHABLE, quoted.src.ip()));
            port.assert_untouched(&error(PORT_UNREACHABLE, SERVICES.twin.cluster_ip(family).ip()));
        }
        if family == Family::V4 {
            let reply = open.request.answer();
            let redirect = icmp(REDIRECT, (forger, reply.src.ip()), &reply.bytes());
            port.expect(Verdict::Drop, Hook::Arriving, &redirect);
        }
    });
}

#[test]
fn a_drop_without_ports_of_its_own_is_counted_and_traced_as_what_it_is() {
    let rig = Rig::take();
    let trace = Daemon::spawn("trace", rig.node.cli().args(["trace", "--drops", "-o", "json"]));
    wait_until("the trace to listen", || trace.log().contains("Listening"));
    let open = Connection::open(&rig, pod(Family::V4), SERVICES.web.cluster_ip(Family::V4));
    let reply = open.request.answer();
    let redirect = icmp(REDIRECT, (tunnel_ips().v4, reply.src.ip()), &reply.bytes());
    let (client, node_port) = (outsider(Family::V6), rig.node_port(&SERVICES.web, Family::V6));
    let opaque = Packet { options: 9, ..Packet::new(Protocol::Tcp, client, node_port) }.bytes();
    let portless = |end: SocketAddr| SocketAddr::new(end.ip(), 0);
    for (line, (packet, reason, ends, protocol)) in (1..).zip([
        (redirect, "icmp_redirect", open.request.ends(), "TCP"),
        (opaque, "malformed", (portless(client), portless(node_port)), "unknown"),
    ]) {
        // This datagram's ports must not be taken for the next packet's.
        rig.assert_untouched(
            &Packet::new(Protocol::Udp, pod(Family::V4), backend(Family::V4)).bytes(),
        );
        rig.counting(&[(reason, 1)], || rig.expect(Verdict::Drop, Hook::Arriving, &packet));
        let event: Value = eventually("an event", || {
            serde_json::from_str(trace.log().lines().nth(line).unwrap_or_default())
        });
        let seen = ["dropReason", "client", "frontend", "protocol"].map(|it| event[it].clone());
        assert_eq!(seen, [json!(reason), json!(ends.0), json!(ends.1), json!(protocol)]);
    }
}

#[test]
fn a_reset_that_is_cut_short_closes_nothing() {
    assert_harmless(|port, open| {
        let reset = open.request.segment(RST, 101, 0);
        port.counting(&[("malformed", 32)], || {
            for length in 4..20 {
                port.expect(Verdict::Drop, Hook::Arriving, &reset.cut(length));
                let torn = &reset.bytes()[..reset.header_length() + length];
                port.expect(Verdict::Drop, Hook::Arriving, torn);
            }
        });
        (0..4).for_each(|length| port.assert_untouched(&reset.cut(length)));
    });
}

#[test]
fn overlapping_fragments_close_nothing() {
    assert_harmless(|port, open| {
        let id = fresh_port();
        let piece = |packet: &Packet, flags, offset| {
            packet.segment(flags, 101, 501).carrying(64).fragment(id, offset, 32)
        };
        let first = port.forward_bytes(&piece(&open.request, ACK, 0));
        assert_eq!(first, piece(&open.served, ACK, 0));
        // This fragment overwrites the flags of the first. Only its IP header may change.
        let [sent, served] = [&open.request, &open.served].map(|it| piece(it, RST, 8));
        let header = sent.len() - 32;
        assert_eq!(port.forward_bytes(&sent), [&served[..header], &sent[header..]].concat());
        // A second first fragment leads the rest of its datagram away from the flow, not into it.
        let mut other = open.request.segment(RST, 101, 0).carrying(64);
        other.dst.set_port(81);
        for offset in [0, 32] {
            port.assert_untouched(&other.fragment(id, offset, 32));
        }
    });
}

#[test]
fn broken_ip_headers_are_left_to_the_stack() {
    let rig = Rig::take();
    let request = |family, options| {
        let packet = Packet::new(Protocol::Udp, pod(family), SERVICES.web.cluster_ip(family));
        rig.frame_ip(&Packet { options, ..packet }.bytes())
    };
    for (what, mut frame, at, value) in [
        ("a header below the least length", request(Family::V4, 0), 0, 0x44),
        ("a header longer than the packet", request(Family::V4, 0), 0, 0x4f),
        ("version 6 in an IPv4 frame", request(Family::V4, 0), 0, 0x65),
        ("version 4 in an IPv6 frame", request(Family::V6, 0), 0, 0x45),
        ("an extension longer than the packet", request(Family::V6, 1), 41, 200),
        ("a route with segments left", request(Family::V6, 2), 59, 1),
    ] {
        frame[ETHERNET + at] = value;
        assert_eq!(rig.run_frame(Hook::Arriving, &frame), (Verdict::Pass, frame.clone()), "{what}");
    }
}

/// The stack would parse all of the headers, and hand the packet to a listener on the frontend's
/// address.
#[test]
fn a_chain_of_extension_headers_hides_no_packet_for_the_node() {
    let rig = Rig::take();
    let hidden = |to| Packet { options: 9, ..Packet::new(Protocol::Tcp, outsider(Family::V6), to) };
    let for_node = hidden(rig.node_port(&SERVICES.web, Family::V6));
    rig.counting(&[("malformed", 1)], || {
        rig.expect(Verdict::Drop, Hook::Arriving, &for_node.bytes())
    });
    rig.assert_untouched(&hidden(backend(Family::V6)).bytes());
}

#[test]
fn a_blind_ack_establishes_nothing() {
    let rig = Rig::take();
    let syn = Packet::new(Protocol::Tcp, pod(Family::V4), SERVICES.web.cluster_ip(Family::V4));
    let translated = rig.forward(&syn);
    rig.forward(&translated.answer().segment(SYN | ACK, 500, 101));
    let is_established = |ack| {
        rig.forward(&syn.segment(ACK, 101, ack));
        let flows = rig.node.inspect("flows");
        let client = format!(" {} ", syn.src);
        flows.lines().find(|flow| flow.contains(&client)).unwrap().contains("Established")
    };
    assert_eq!([1 << 30, 501].map(is_established), [false, true]);
}

#[test]
fn nothing_gets_past_source_ranges() {
    let rig = Rig::take();
    for (family, protocol) in families_and_protocols() {
        let frontend = SERVICES.pods_only.load_balancer(family);
        let allowed = Packet::new(protocol, pod(family), frontend).carrying(64);
        assert_eq!(rig.exchange(&allowed).dst, backend(family));

        let denied = Packet { src: outsider(family), ..allowed };
        let id = fresh_port();
        rig.counting(&[("source_not_allowed", 3), ("malformed", 1), ("flows_opened", 0)], || {
            let with_options = Packet { options: 3, ..denied.clone() }.bytes();
            for packet in [denied.bytes(), with_options, denied.fragment(id, 0, 32), denied.cut(6)]
            {
                rig.expect(Verdict::Drop, Hook::Arriving, &packet);
            }
            // The remaining packets open no flow, and so keep an address at which no backend
            // listens.
            rig.assert_untouched(&denied.fragment(id, 8, 32));
            let back = (denied.src.ip(), frontend.ip());
            rig.assert_untouched(&icmp(PORT_UNREACHABLE, back, &denied.answer().bytes()));
            if protocol != Protocol::Udp {
                for flags in [0, ACK, SYN | ACK, SYN | RST, FIN] {
                    rig.assert_untouched(&denied.segment(flags, 1, 1).bytes());
                }
            }
        });
    }
}

#[test]
fn node_ports_are_closed_to_outsiders_on_loopback_and_excluded_addresses() {
    let rig = Rig::take();
    let closed: [IpAddr; 7] = [
        Ipv4Addr::LOCALHOST.into(),
        Ipv4Addr::new(127, 1, 2, 3).into(),
        Ipv6Addr::LOCALHOST.into(),
        Ipv4Addr::UNSPECIFIED.into(),
        Ipv6Addr::UNSPECIFIED.into(),
        tunnel_ips().v4,
        tunnel_ips().v6,
    ];
    for (family, protocol) in families_and_protocols() {
        for ip in closed.into_iter().filter(|&ip| Family::of(ip) == family) {
            let request = Packet::new(protocol, outsider(family), SERVICES.web.node_port(ip));
            rig.assert_untouched(&request.bytes());
        }
    }
}

#[test]
fn mapped_addresses_on_the_wire_do_not_pose_as_ipv4() {
    let mapped = |end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => (ip.to_ipv6_mapped(), end.port()).into(),
        IpAddr::V6(_) => end,
    };
    assert_harmless(|port, open| {
        let (client, frontend) = (mapped(open.request.src), mapped(open.request.dst));
        let syn = |client, frontend| Packet::new(Protocol::Tcp, client, frontend);
        if open.request.src.is_ipv4() {
            port.assert_untouched(&syn(client, frontend).segment(RST, 101, 0).bytes());
            port.assert_untouched(&syn(pod(Family::V6), frontend).bytes());
        } else {
            port.assert_untouched(&syn(mapped(pod(Family::V4)), frontend).bytes());
        }
    });
}
