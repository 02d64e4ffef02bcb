//! Encapsulated packets and the XDP program, byte by byte and fuzzed.

use std::{collections::BTreeMap, net::SocketAddr, ops::Range, panic};

use fastrand::Rng;
use tests::{
    Endpoint, Family, Protocol, Service, addresses::LAN, eventually, faults::inspect::metric,
    flows, wait_until,
};

use crate::{
    fuzz::{assert_faithful, mutate, rounds},
    rig::{ETHERNET, Hook, LAB, Rig, SERVICES, backend, backend_ips, fresh_port, outsider, pod},
    test_run::Verdict,
    wire::*,
};

const PORT: u16 = 10267;
const PROTOCOLS: [Protocol; 2] = [Protocol::Tcp, Protocol::Udp];
const ENCAP_HEADER: usize = 12;

/// The length of the outer IP header, and of all that encapsulation adds.
fn lengths(packet: &[u8]) -> (usize, usize) {
    if is_v6(packet) { (40, 76) } else { (20, 44) }
}

fn direct_backend(family: Family) -> SocketAddr {
    SocketAddr::new(backend(family).ip(), SERVICES.direct.ports[0].target_port)
}

/// Waits until the nodes have exchanged keepalives.
fn take_rig() -> Rig {
    let rig = Rig::take();
    wait_for_direct_return(&rig, &SERVICES.direct);
    rig
}

fn wait_for_direct_return(rig: &Rig, service: &Service) {
    for family in Family::BOTH {
        let (frontend, client) = (service.load_balancer(family), LAN.nth(100).get(family));
        let question = format!("explain {frontend} --from {client}");
        wait_until("direct return", || {
            rig.tuned.node.inspect(&question).contains("its node answers")
        });
    }
}

/// Checks for a valid outer datagram between the two nodes, around the very same packet.
#[track_caller]
fn assert_encapsulates(rig: &Rig, outer: &[u8], packet: &[u8]) {
    let ((ip, overhead), family) = (lengths(packet), Family::of(addresses(packet).0));
    let (src, dst) =
        (rig.tuned.node.ips().at(family, word(outer, ip)), rig.node.ips().at(family, PORT));
    let length = match word(packet, if is_v6(packet) { 4 } else { 2 }) {
        0 => packet.len(),
        length => usize::from(length) + if is_v6(packet) { ip } else { 0 },
    };
    assert_eq!(outer[overhead..], *packet);
    let mut payload = outer[ip + 8..].to_vec();
    payload.resize(overhead - ip - 8 + length, 0);
    let expected =
        Packet { payload, has_checksum: false, ..Packet::new(Protocol::Udp, src, dst) }.bytes();
    // The traffic class is the packet's, and so the checksum may differ too.
    let [ours, theirs] = [outer, &expected].map(|it| {
        if is_v6(it) { it[4..ip + 8].to_vec() } else { [&it[2..10], &it[12..ip + 8]].concat() }
    });
    assert_eq!(ours, theirs);
    assert!(is_v6(outer) || checksum(&[&outer[..ip]]) == [0; 2]);
}

fn encapsulate(rig: &Rig, packet: &[u8]) -> Vec<u8> {
    let outer = rig.tuned.expect(Verdict::Redirect, Hook::Arriving, packet);
    assert_encapsulates(rig, &outer, packet);
    outer
}

#[test]
fn a_request_is_decapsulated_only_with_the_key_and_for_a_backend_of_its_service() {
    let rig = take_rig();
    for (family, protocol) in Family::BOTH.into_iter().flat_map(|it| PROTOCOLS.map(|p| (it, p))) {
        let frontend = rig.tuned.node_port(&SERVICES.direct, family);
        let request = Packet::new(protocol, outsider(family), frontend).carrying(30);
        let outer = encapsulate(&rig, &request.bytes());
        let (header, overhead) = (lengths(&outer).0 + 8, lengths(&outer).1);
        let changed = |at: usize| {
            let mut forged = outer.clone();
            forged[at] ^= 0x40;
            forged
        };
        let source = if family == Family::V4 { 15 } else { 23 };
        for forged in [source, header, header + 7].map(changed) {
            assert_eq!(rig.expect(Verdict::Pass, Hook::Arriving, &forged), forged);
        }
        // Another port or address, a ClusterIP, and a Service whose backend is elsewhere.
        let other = |to| [&outer[..overhead], &request.between((request.src, to)).bytes()].concat();
        let others = [
            SERVICES.direct.cluster_ip(family),
            SERVICES.web.load_balancer(family),
            direct_backend(family),
        ];
        rig.counting(&[("misdirected", 5)], || {
            for forged in [header + ENCAP_HEADER - 1, overhead - 1]
                .map(changed)
                .into_iter()
                .chain(others.map(other))
            {
                rig.expect(Verdict::Drop, Hook::Arriving, &forged);
            }
        });

        let served = request.recognise(&rig.forward_bytes(&outer));
        assert_eq!(served.ends(), (request.src, direct_backend(family)));
        assert_eq!(rig.forward(&served.answer()), request.answer());

        let error = |about: &Packet| {
            icmp(TOO_BIG, (LAN.nth(1).get(family), about.src.ip()), &about.bytes())
        };
        let arrived = rig.forward_bytes(&encapsulate(&rig, &error(&request.answer())));
        assert_eq!(addresses(&arrived).1, served.dst.ip());
        assert!(arrived.ends_with(&served.answer().bytes()));
    }
}

#[test]
fn the_head_of_what_is_too_big_leaves_at_once_and_its_tail_follows() {
    let (rig, family) = (take_rig(), Family::V4);
    let drops = || flows::drops(rig.node, "malformed");
    // A whole packet, and a first fragment.
    for length in [1472, 2000] {
        let frontend = rig.tuned.node_port(&SERVICES.direct, family);
        let request = Packet::new(Protocol::Udp, outsider(family), frontend).carrying(length);
        let (id, before) = (fresh_port(), drops());
        let head =
            rig.tuned.expect(Verdict::Redirect, Hook::Arriving, &request.fragment(id, 0, 1480));
        assert_encapsulates(&rig, &head, &request.fragment(id, 0, 1024));
        // Only the tail is really sent, and means nothing to the backend's node without the head.
        wait_until("the tail to arrive", || drops() > before);
    }
}

#[test]
fn the_driver_passes_on_vlans_several_buffers_and_frames_for_others() {
    let rig = take_rig();
    let request =
        Packet::new(Protocol::Udp, outsider(Family::V4), SERVICES.direct.load_balancer(Family::V4));
    encapsulate(&rig, &request.bytes());
    let frame = rig.tuned.frame_ip(&request.bytes());
    wait_until("the driver to take the flow", || {
        encapsulate(&rig, &request.bytes());
        rig.tuned.run_in_driver(&frame).0 == Verdict::Redirect
    });
    let tagged = rig.tuned.frame(0x8100, &[&[0, 7, 8, 0], &request.bytes()[..]].concat());
    let jumbo = rig.tuned.frame_ip(&request.clone().carrying(8000).bytes());
    for frame in [tagged, jumbo, rig.frame_ip(&request.bytes())] {
        assert_eq!(rig.tuned.run_in_driver(&frame), (Verdict::Pass, frame));
    }
}

/// Repeats a frame, since one a second is left to TC, for the neighbour table.
fn take_in_driver(rig: &Rig, frame: &[u8]) -> (Verdict, Vec<u8>) {
    eventually("the driver to take the packet", || {
        Some(rig.tuned.run_in_driver(frame)).filter(|it| it.0 != Verdict::Pass).ok_or("it has not")
    })
}

fn flows_opened(rig: &Rig) -> u64 {
    metric(rig.tuned.node, "kube_ebpf_proxy_engine_flows_opened_total{engine=\"bpf\"}")
}

#[test]
fn the_driver_opens_flows_of_direct_return_and_no_others() {
    let rig = take_rig();
    for (family, protocol) in Family::BOTH.into_iter().flat_map(|it| PROTOCOLS.map(|p| (it, p))) {
        let frame = |from, to| rig.tuned.frame_ip(&Packet::new(protocol, from, to).bytes());
        for service in [&SERVICES.direct, &SERVICES.spread] {
            let (first, before) =
                (frame(outsider(family), service.load_balancer(family)), flows_opened(&rig));
            let by_driver = take_in_driver(&rig, &first);
            assert_eq!((by_driver.0, flows_opened(&rig)), (Verdict::Redirect, before + 1));
            assert_encapsulates(&rig, &by_driver.1[ETHERNET..], &first[ETHERNET..]);
            assert_eq!(rig.tuned.run_frame(Hook::Arriving, &first), by_driver);
            assert_eq!(flows_opened(&rig), before + 1, "TC has found the flow");
        }
        for other in [
            frame(pod(family), SERVICES.direct.load_balancer(family)),
            frame(outsider(family), SERVICES.direct.cluster_ip(family)),
            frame(outsider(family), SERVICES.web.load_balancer(family)),
        ] {
            assert_eq!(rig.tuned.run_in_driver(&other), (Verdict::Pass, other));
        }
    }
}

/// A Service of direct return whose backends take turns, so that every new choice shows.
fn apply_rotating(rig: &Rig, number: u16, places: Range<u32>) -> Service {
    let endpoints = places.map(|place| Endpoint::new(backend_ips(place)).on("node-a"));
    let service = Service::new(&format!("rotating-{number}"), number, &PROTOCOLS);
    let service = service.exposed().direct_return().algorithm("round-robin").endpoints(endpoints);
    LAB.apply(&service);
    wait_for_direct_return(rig, &service);
    service
}

/// The backend that an encapsulated packet names.
fn named_backend(outer: &[u8]) -> Vec<u8> {
    let (ip, overhead) = lengths(outer);
    outer[ip + 8 + ENCAP_HEADER..overhead].to_vec()
}

fn backend_by_tc(rig: &Rig, packet: &Packet) -> Vec<u8> {
    named_backend(&encapsulate(rig, &packet.bytes()))
}

fn backend_by_driver(rig: &Rig, packet: &Packet) -> Vec<u8> {
    let frame = rig.tuned.frame_ip(&packet.bytes());
    let (verdict, outer) = take_in_driver(rig, &frame);
    assert_eq!(verdict, Verdict::Redirect);
    assert_encapsulates(rig, &outer[ETHERNET..], &frame[ETHERNET..]);
    named_backend(&outer[ETHERNET..])
}

#[test]
fn the_drivers_cache_follows_a_tuple_from_one_connection_to_the_next() {
    let rig = take_rig();
    let service = apply_rotating(&rig, 30, 0..2);
    for family in Family::BOTH {
        let syn = Packet::new(Protocol::Tcp, outsider(family), service.load_balancer(family));
        let (ack, mut earlier) = (syn.segment(ACK, 101, 501), Vec::new());
        for _ in 0..4 {
            assert_eq!(rig.tuned.run_in_driver(&rig.tuned.frame_ip(&syn.bytes())).0, Verdict::Pass);
            let chosen = backend_by_tc(&rig, &syn);
            assert_ne!(chosen, earlier, "the reset has closed the flow");
            let (data, reset) = (ack.clone().carrying(9), syn.segment(RST, 110, 0));
            for packet in [&ack, &ack, &ack, &data, &reset] {
                assert_eq!(backend_by_driver(&rig, packet), chosen);
            }
            earlier = chosen;
        }
    }
}

#[test]
fn a_cached_udp_flow_stays_alive_and_leaves_its_backend_as_soon_as_tc_does() {
    let rig = take_rig();
    for (family, number) in Family::BOTH.into_iter().zip(31..) {
        let service = apply_rotating(&rig, number, 0..1);
        let request = Packet::new(Protocol::Udp, outsider(family), service.load_balancer(family));
        let first = backend_by_tc(&rig, &request);
        wait_until("the flow to have lasted", || {
            assert_eq!([(); 2].map(|()| backend_by_driver(&rig, &request)), [&first[..]; 2]);
            let flows = flows::of(rig.tuned.node, Protocol::Udp);
            flows.iter().any(|it| it.client == request.src && it.state == "Established")
        });
        LAB.apply(&service.endpoints([Endpoint::new(backend_ips(1)).on("node-a")]));
        let frame = rig.tuned.frame_ip(&request.bytes());
        wait_until("TC to move the flow", || {
            rig.tuned.run_in_driver(&frame);
            backend_by_tc(&rig, &request) != first
        });
        assert_ne!(backend_by_driver(&rig, &request), first);
    }
}

/// A valid packet of one of a few flows, or about one.
fn generate(rng: &mut Rng, flows: &[Packet]) -> Vec<u8> {
    let mut packet = flows[rng.usize(..flows.len())].clone().carrying(rng.usize(..200));
    packet.flags = [ACK, ACK, ACK, ACK, SYN, FIN | ACK][rng.usize(..6)];
    packet.options = usize::from(rng.u8(..8) == 0);
    packet.has_checksum = packet.protocol == Protocol::Tcp || rng.u8(..8) != 0;
    match rng.u8(..12) {
        0 => icmp(TOO_BIG, (packet.src.ip(), packet.dst.ip()), &packet.answer().bytes()),
        1 => packet.carrying(64).fragment(rng.u16(..2), 24 * rng.usize(..3), 24),
        _ => packet.bytes(),
    }
}

#[test]
fn the_driver_does_what_tc_would_and_any_encapsulated_packet_reaches_its_backend_or_nothing() {
    let rig = take_rig();
    let mut flows = Vec::new();
    for (family, protocol) in Family::BOTH.into_iter().flat_map(|it| PROTOCOLS.map(|p| (it, p))) {
        let request = |service: &Service| {
            Packet::new(protocol, outsider(family), service.load_balancer(family))
        };
        let [direct, passing] = [&SERVICES.direct, &SERVICES.passing].map(request);
        flows.extend([rig.tuned.exchange(&passing).answer(), passing, direct.clone(), direct]);
    }
    let ((mut rng, rounds), mut outcomes) = (rounds(), BTreeMap::<_, u32>::new());
    for _ in rounds {
        let packet = generate(&mut rng, &flows);
        let frame = [&rig.tuned.frame_ip(&packet)[..ETHERNET], &mutate(&mut rng, packet)].concat();
        let (by_driver, by_tc) =
            (rig.tuned.run_in_driver(&frame), rig.tuned.run_frame(Hook::Arriving, &frame));
        let is_encapsulated = by_tc.0 == Verdict::Redirect
            && by_tc.1.len() == frame.len() + lengths(&frame[ETHERNET..]).1;
        let outcome = if by_driver.0 == Verdict::Pass {
            assert_eq!(by_driver.1, frame);
            "passed on"
        } else {
            assert_eq!(by_driver, by_tc, "{frame:02x?}");
            if is_encapsulated { "encapsulated in the driver" } else { "masqueraded in the driver" }
        };
        *outcomes.entry(outcome).or_default() += 1;
        if !is_encapsulated {
            continue;
        }
        assert_encapsulates(&rig, &by_tc.1[ETHERNET..], &frame[ETHERNET..]);
        let outer = [
            &rig.frame_ip(&by_tc.1[ETHERNET..])[..ETHERNET],
            &mutate(&mut rng, by_tc.1[ETHERNET..].to_vec()),
        ]
        .concat();
        let (verdict, output) = rig.run_frame(Hook::Arriving, &outer);
        let (before, after) = (&outer[ETHERNET..], &output[ETHERNET..]);
        let outcome = panic::catch_unwind(|| classify_decap(verdict, before, after));
        *outcomes
            .entry(outcome.unwrap_or_else(|_| panic!("{before:02x?}\n{after:02x?}")))
            .or_default() += 1;
    }
    println!("{outcomes:?}");
    assert_eq!(outcomes.len(), 6, "some outcome never came up: {outcomes:?}");
}

fn classify_decap(verdict: Verdict, before: &[u8], after: &[u8]) -> &'static str {
    if verdict == Verdict::Drop {
        return "dropped";
    }
    if before == after {
        return "left alone";
    }
    assert_faithful(&before[lengths(before).1..], after, false);
    let to = addresses(after).1;
    assert_eq!(to, direct_backend(Family::of(to)).ip());
    "decapsulated"
}
