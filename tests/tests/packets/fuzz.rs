//! For any packet, the programs leave it alone, drop it, refuse it or rewrite it faithfully.
//!
//! `FUZZ_SECONDS` runs this for a time instead of a count, and `FUZZ_SEED` varies it.

use std::{
    collections::BTreeMap,
    env,
    net::SocketAddr,
    ops::Range,
    panic,
    time::{Duration, Instant},
};

use fastrand::Rng;
use tests::{
    Family, Protocol,
    addresses::{LAN, POD_RANGE},
};

use crate::{
    connection::Connection,
    rig::{ETHERNET, Hook, PROTOCOLS, Rig, SERVICES, backend, outsider},
    test_run::Verdict,
    wire::*,
};

const ROUNDS: u32 = 3000;

pub fn rounds() -> (Rng, impl Iterator) {
    let setting = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let end = setting("FUZZ_SECONDS").map(|time| Instant::now() + Duration::from_secs(time));
    let goes_on = move |&round: &u32| end.map_or(round < ROUNDS, |end| Instant::now() < end);
    (Rng::with_seed(setting("FUZZ_SEED").unwrap_or(1)), (0..).take_while(goes_on))
}

#[test]
fn any_packet_is_left_alone_dropped_or_rewritten_faithfully() {
    let rig = Rig::take();
    let bystanders =
        Family::BOTH.map(|it| Connection::open(&rig, outsider(it), SERVICES.web.cluster_ip(it)));
    let (mut rng, rounds) = rounds();
    let mut outcomes = BTreeMap::<_, u32>::new();
    for _ in rounds {
        let (mut packet, hooks) = generate(&mut rng, &rig);
        for &hook in hooks {
            let frame = rig.frame_ip(&packet);
            let frame = [&frame[..ETHERNET], &mutate(&mut rng, packet)].concat();
            let (verdict, output) = rig.run_frame(hook, &frame);
            let (before, after) = (&frame[ETHERNET..], &output[ETHERNET..]);
            let outcome = panic::catch_unwind(|| classify(verdict, before, after))
                .unwrap_or_else(|_| panic!("{hook:?}, {verdict:?}:\n{before:02x?}\n{after:02x?}"));
            *outcomes.entry(outcome).or_default() += 1;
            if verdict != Verdict::Pass || before[0] >> 4 != if frame[12] == 8 { 4 } else { 6 } {
                break;
            }
            packet = after.to_vec();
        }
    }
    println!("{outcomes:?}");
    assert_eq!(outcomes.len(), 6, "some outcome never came up: {outcomes:?}");
    bystanders.iter().for_each(Connection::assert_carries_on);
}

/// A valid packet. There are few clients, so that packets meet the flows of earlier ones.
fn generate(rng: &mut Rng, rig: &Rig) -> (Vec<u8>, &'static [Hook]) {
    let family = Family::BOTH[rng.usize(..2)];
    let service = [&SERVICES.web, &SERVICES.twin, &SERVICES.pods_only, &SERVICES.empty];
    let service = service[rng.usize(..4)];
    let frontend = [service.load_balancer(family), service.cluster_ip(family)][rng.usize(..2)];
    let client = [POD_RANGE.nth(0xd000), LAN.nth(203), rig.node.ips()][rng.usize(..3)];
    let client: SocketAddr = client.at(family, rng.u16(5000..5002));
    let hooks: &[_] =
        if rig.node.owns(client.ip()) { &[Hook::Sent] } else { &[Hook::Arriving, Hook::Forwarded] };

    let mut packet = Packet::new(PROTOCOLS[rng.usize(..3)], client, frontend);
    packet.payload = (0..rng.usize(..200)).map(|_| rng.u8(..)).collect();
    packet.flags = [SYN, SYN, ACK, RST, FIN | ACK, rng.u8(..)][rng.usize(..6)];
    packet.options = [0, 0, 1, rng.usize(..10)][rng.usize(..4)];
    packet.has_checksum = packet.protocol == Protocol::Tcp || rng.u8(..8) != 0;
    let error_about = |about: &Packet, rng: &mut Rng| {
        let quote = about.bytes();
        let quote = &quote[..rng.usize(about.header_length()..=quote.len())];
        icmp(TOO_BIG, (about.dst.ip(), about.src.ip()), quote)
    };
    let direct = Packet { dst: backend(family), ..packet.clone() };
    let bytes = match rng.u8(..10) {
        0 => error_about(&packet.answer(), rng),
        1 => error_about(&direct, rng),
        2 => direct.answer().bytes(),
        3 | 4 => packet.carrying(64).fragment(rng.u16(..2), 24 * rng.usize(..3), 24),
        _ => packet.bytes(),
    };
    (bytes, hooks)
}

pub fn mutate(rng: &mut Rng, mut packet: Vec<u8>) -> Vec<u8> {
    // Recent kernels refuse to run a program on less than an IP header.
    let least = if is_v6(&packet) { 40 } else { 20 };
    for _ in 0..rng.usize(..6).saturating_sub(2) {
        let reach = [12, 64, 128][rng.usize(..3)];
        let at = rng.usize(..packet.len().min(reach));
        let telling = [0, 0xff, ICMP, TCP, UDP, SCTP, ICMPV6, ROUTING, FRAGMENT, DESTINATION];
        match rng.u8(..8) {
            0 => packet.truncate(rng.usize(least..=packet.len())),
            1 => packet.extend((0..rng.usize(..20)).map(|_| rng.u8(..))),
            2 | 3 => packet[at] ^= 1 << rng.u8(..8),
            4 | 5 => packet[at] = telling[rng.usize(..telling.len())],
            _ => packet[at] = rng.u8(..),
        }
    }
    packet
}

fn classify(verdict: Verdict, before: &[u8], after: &[u8]) -> &'static str {
    if verdict == Verdict::Drop {
        return "dropped";
    }
    if before == after {
        return "left alone";
    }
    let ((src, dst), layout) = (addresses(before), Layout::of(after));
    if verdict == Verdict::Redirect
        && addresses(after) == (dst, src)
        && !Layout::of(before).is_icmp()
    {
        assert_eq!(layout.end, after.len());
        let [header, transport] = layout.sums(after);
        assert_eq!(header, [0; 2], "the IP checksum of a refusal");
        if layout.protocol == SCTP {
            let is_offloaded = after[layout.transport + 8..][..4] == [0; 4];
            assert!(is_offloaded || crc_error(&after[layout.transport..]) == 0, "an abort's CRC");
        } else {
            assert_eq!(transport, [0; 2], "the checksum of a refusal");
        }
        return "refused";
    }
    assert_faithful(before, after, false);
    match layout {
        Layout { is_later_fragment: true, .. } => "rewritten fragment",
        _ if layout.is_icmp() => "rewritten error",
        _ => "rewritten",
    }
}

/// Zero if an SCTP packet's CRC is right.
fn crc_error(sctp: &[u8]) -> u32 {
    let mut content = sctp.to_vec();
    let stored = content.splice(8..12, [0; 4]).collect::<Vec<_>>();
    crc32c(&content) ^ u32::from_le_bytes(stored.try_into().unwrap())
}

/// Only addresses, ports and checksums differ, and each checksum is as right or wrong as it was.
pub fn assert_faithful(before: &[u8], after: &[u8], is_quote: bool) {
    assert_eq!(before.len(), after.len());
    let layout = Layout::of(before);
    let Layout { protocol, transport: at, end, .. } = layout;
    let [old, new] = [before, after].map(|packet| layout.sums(packet));
    assert_eq!(old[0], new[0], "the IP header's checksum");

    let mut free: Vec<Range<usize>> = vec![if is_v6(before) { 8..40 } else { 10..20 }];
    let (field, size) = match protocol {
        TCP => (at + 16, 2),
        UDP => (at + 6, 2),
        SCTP => (at + 8, 4),
        _ => (at + 2, 2),
    };
    let field = field..field + size;
    let is_set = |packet: &[u8]| packet.get(field.clone()).is_some_and(|it| it != &[0; 4][..size]);
    if layout.is_later_fragment {
        // A later fragment has only addresses.
    } else if layout.is_icmp() {
        assert_eq!(old[1], new[1], "the ICMP checksum");
        let quote = at + 8..end.min(before.len());
        assert_faithful(&before[quote.clone()], &after[quote.clone()], true);
        free.extend([field, quote]);
    } else if protocol == SCTP {
        free.push(at..at + 4);
        if is_set(before) && !is_quote {
            let error = |packet: &[u8]| packet.get(at..end).map(crc_error);
            assert_eq!(error(before), error(after), "the CRC");
            free.push(field);
        }
    } else {
        free.push(at..at + 4);
        if is_set(before) || (protocol == TCP && !is_quote) {
            assert_eq!(old[1], new[1], "the transport checksum");
            assert!(protocol == TCP || is_quote || is_set(after), "the UDP checksum is gone");
            free.push(field);
        }
    }
    let is_kept = |at: &usize| !free.iter().any(|range| range.contains(at));
    let changed = (0..before.len()).filter(is_kept).find(|&at| before[at] != after[at]);
    // The node's own datagram may lose "don't fragment" on its way to a narrower route.
    let allowed = protocol == UDP && !is_v6(before) && before[6] == 0x40 && after[6] == 0;
    assert!(changed.is_none_or(|at| at == 6 && allowed), "byte {changed:?} has changed");
}

/// Where the parts of a packet lie. It panics on one that no program should have touched.
#[derive(Clone, Copy)]
struct Layout {
    protocol: u8,
    transport: usize,
    end: usize,
    is_later_fragment: bool,
}

impl Layout {
    fn of(packet: &[u8]) -> Self {
        let end = |start, at| match word(packet, at) {
            0 => packet.len(),
            length => start + usize::from(length),
        };
        if !is_v6(packet) {
            let transport = usize::from(packet[0] & 0xf) * 4;
            let is_later_fragment = word(packet, 6) & 0x1fff != 0;
            return Self { protocol: packet[9], transport, end: end(0, 2), is_later_fragment };
        }
        let (mut protocol, mut transport, mut is_later_fragment) = (packet[6], 40, false);
        while !is_later_fragment && [HOP_BY_HOP, ROUTING, FRAGMENT, DESTINATION].contains(&protocol)
        {
            let header = &packet[transport..];
            is_later_fragment = protocol == FRAGMENT && word(header, 2) >> 3 != 0;
            transport += if protocol == FRAGMENT { 8 } else { 8 + 8 * usize::from(header[1]) };
            protocol = header[0];
        }
        Self { protocol, transport, end: end(40, 4), is_later_fragment }
    }

    fn is_icmp(self) -> bool {
        [ICMP, ICMPV6].contains(&self.protocol)
    }

    /// By how much the IP header's checksum and the transport's are off.
    fn sums(self, packet: &[u8]) -> [[u8; 2]; 2] {
        let (header, content) = packet.split_at(self.transport.min(packet.len()));
        let pseudo = pseudo_header(addresses(packet), self.protocol, content.len());
        [
            if is_v6(packet) { [0; 2] } else { checksum(&[header]) },
            checksum(&[if self.protocol == ICMP { &[] } else { &pseudo }, content]),
        ]
    }
}
