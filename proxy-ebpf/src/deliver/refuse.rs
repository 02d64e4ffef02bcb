//! Turns a packet for a Service without endpoints into its own refusal.

use proxy_common::{
    checksum::{Sum, crc32c},
    event::DropReason,
    flow::Hook,
    net::{Family, Protocol, Seconds},
    node::Mac,
    platform::Platform,
};

use super::{address_frame, receive_on};
use crate::{
    kernel::{self, Checksum, Frame, Kernel, Lookup, Skb, Verdict},
    maps::DEVICES,
    parse::{
        Fragment, Packet,
        wire::{self, Be16, Be32, Ethernet, Icmp, Ipv4, Ipv6, Ports, Sctp, Tcp, size},
    },
};

/// How much of a packet an ICMP error quotes.
const QUOTE_WORDS: usize = 32;

/// An ICMP error is larger than its cause, so each CPU sends only so many in a second.
const ERRORS_PER_SECOND: u32 = 1000;

/// One processor's rate limit, and its room for a quote.
#[repr(C)]
pub struct Refusals {
    quote: [u32; QUOTE_WORDS],
    second: Seconds,
    errors: u32,
}

/// For a packet that has been counted as dropped, and is if it cannot be answered.
#[inline(never)]
pub fn refuse(skb: Skb, packet: &Packet, state: &mut Refusals) -> Verdict {
    let plain_ip = packet.transport - packet.network == wire::ip_header_len(packet.family);
    let simple = plain_ip && packet.fragment == Fragment::Whole;
    // Linux's TCP ignores an ICMP error that arrives during `connect`, as one from the same node
    // does, and its SCTP ignores them all.
    let built = match packet.key.protocol {
        Protocol::Tcp if simple => reset(skb, packet),
        Protocol::Sctp if simple => abort(skb, packet),
        _ => port_unreachable(skb, packet, state),
    };
    built.and_then(|()| send_back(skb, packet)).unwrap_or(Verdict::Drop)
}

#[inline(never)]
fn reset(skb: Skb, packet: &Packet) -> Result<(), DropReason> {
    let at = packet.transport + wire::checksum_offset(Protocol::Tcp);
    skb.truncate(packet.transport + size::<Tcp>())?;
    let mut tcp = Tcp {
        ports: Ports::of(&packet.key.answer()),
        ack: Be32::new(packet.segment.next.number),
        data_offset: 5 << 4,
        flags: Tcp::RST | Tcp::ACK,
        ..Tcp::default()
    };
    let pseudo = pseudo_header(packet, Protocol::Tcp as u8, size::<Tcp>());
    tcp.checksum = if is_offloaded(skb, at) {
        pseudo.fold()
    } else {
        (pseudo + Sum::of_words(&bytemuck::cast::<_, [u32; 5]>(tcp))).checksum()
    };
    skb.store(packet.transport, &tcp)?;
    store_ip_header(skb, packet, Protocol::Tcp as u8, size::<Tcp>())
}

#[inline(never)]
fn abort(skb: Skb, packet: &Packet) -> Result<(), DropReason> {
    skb.truncate(packet.transport + size::<Sctp>())?;
    let mut sctp = Sctp {
        ports: Ports::of(&packet.key.answer()),
        tag: Be32::new(packet.segment.seq.number),
        crc: [0; 4],
        chunk_type: Sctp::ABORT,
        chunk_flags: 0,
        chunk_length: Be16::new(4),
    };
    if packet.has_checksum {
        sctp.crc = crc32c::<4>(bytemuck::cast(sctp));
    }
    skb.store(packet.transport, &sctp)?;
    store_ip_header(skb, packet, Protocol::Sctp as u8, size::<Sctp>())
}

#[inline(never)]
fn port_unreachable(skb: Skb, packet: &Packet, state: &mut Refusals) -> Result<(), DropReason> {
    let now = Kernel.now();
    state.errors = if state.second == now { state.errors + 1 } else { 1 };
    state.second = now;
    if state.errors > ERRORS_PER_SECOND {
        return Err(DropReason::NoEndpoints);
    }

    let quoted = (packet.end - packet.network).min(size::<[u32; QUOTE_WORDS]>());
    skb.truncate(packet.network + quoted)?;
    // A device will yet complete an offloaded checksum in the quote. The transport bytes then sum
    // to the inverse of what that field holds now.
    let at = packet.transport + wire::checksum_offset(packet.key.protocol);
    let (summed, rest) = match skb.load(at) {
        Some(seed) if is_offloaded(skb, at) => {
            (packet.transport - packet.network, -Sum::of_field(seed))
        }
        _ => (quoted, Sum::default()),
    };
    state.quote = [0; QUOTE_WORDS];
    skb.load_prefix(packet.network, summed, &mut state.quote).ok_or(DropReason::Malformed)?;

    let length = size::<Icmp>() + quoted;
    let (protocol, kind, code, pseudo) = match packet.family {
        Family::V4 => (wire::ICMP, 3, 3, Sum::default()),
        Family::V6 => (wire::ICMPV6, 1, 4, pseudo_header(packet, wire::ICMPV6, length)),
    };
    let sum = pseudo + Sum::of_field([kind, code]) + kernel::sum(&state.quote) + rest;
    let header = wire::ip_header_len(packet.family);
    skb.insert_before_ip(header + size::<Icmp>())?;
    skb.store(packet.network + header, &Icmp { kind, code, checksum: sum.checksum(), rest: 0 })?;
    store_ip_header(skb, packet, protocol, length)
}

/// Whether a device will compute the checksum at this offset. No helper tells, but the one that
/// accounts for changed payload leaves such a checksum alone.
#[inline(never)]
fn is_offloaded(skb: Skb, at: u32) -> bool {
    let before = skb.load::<u16>(at);
    let _ =
        skb.adjust_checksum(at, Sum::of_field([1, 1]), Checksum::Transport { is_optional: false });
    let after = skb.load::<u16>(at);
    before.is_some_and(|before| skb.store(at, &before).is_ok()) && before == after
}

fn pseudo_header(packet: &Packet, protocol: u8, length: u32) -> Sum {
    let rest = Sum::of_field([0, protocol]) + Sum::of_field((length as u16).to_be_bytes());
    Sum::of_addr(packet.key.src) + Sum::of_addr(packet.key.dst) + rest
}

/// Writes the IP header of an answer from the frontend.
#[inline(never)]
fn store_ip_header(
    skb: Skb,
    packet: &Packet,
    protocol: u8,
    payload: u32,
) -> Result<(), DropReason> {
    const HOP_LIMIT: u8 = 64;
    const DONT_FRAGMENT: u16 = 0x4000;
    let (src, dst) = (packet.key.dst.words(), packet.key.src.words());
    if packet.family == Family::V6 {
        let ip = Ipv6 {
            version_and_label: Be32::new(6 << 28),
            payload_length: Be16::new(payload as u16),
            next_header: protocol,
            hop_limit: HOP_LIMIT,
            src,
            dst,
        };
        return skb.store(packet.network, &ip);
    }
    let mut ip = Ipv4 {
        version_and_length: 0x45,
        total_length: Be16::new((size::<Ipv4>() + payload) as u16),
        fragment: Be16::new(DONT_FRAGMENT),
        ttl: HOP_LIMIT,
        protocol,
        src: src[3],
        dst: dst[3],
        ..Ipv4::default()
    };
    ip.checksum = Sum::of_words(&bytemuck::cast::<_, [u32; 5]>(ip)).checksum();
    skb.store(packet.network, &ip)
}

fn send_back(skb: Skb, packet: &Packet) -> Result<Verdict, DropReason> {
    if packet.key.hook == Hook::Egress {
        let device = DEVICES.find(&skb.device()).ok_or(DropReason::Changing)?;
        return receive_on(skb, packet, device.view().routed);
    }
    if packet.has_link_header() {
        let frame: Ethernet = skb.load(0).ok_or(DropReason::Malformed)?;
        address_frame(skb, packet, Mac { octets: frame.src }, Mac { octets: frame.dst })?;
    }
    skb.mark_translated();
    skb.send_out_of(skb.device())
}
