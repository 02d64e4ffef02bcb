//! Turns a packet into its own refusal: it has no backend, or it is too big.

use core::num::NonZero;

use proxy_common::{
    base::{
        checksum::{Sum, crc32c},
        drop::DropReason,
        net::{Family, Protocol, Seconds},
        platform::Platform,
    },
    flow::Hook,
    node::Mac,
};

use super::{address_frame, receive_on};
use crate::{
    kernel::{self, Checksum, Frame, Kernel, Lookup, Skb, Verdict},
    maps::DEVICES,
    marks,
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

/// Answers a packet with a reset, an abort or an ICMP error. The packet has been counted as
/// dropped, and is dropped if it cannot be answered.
#[inline(never)]
pub fn refuse(skb: Skb, packet: &Packet, state: &mut Refusals) -> Verdict {
    let simple = packet.is_simple();
    // Linux's TCP ignores an ICMP error that arrives during `connect`, as one from the same node
    // does, and its SCTP ignores them all.
    let built = match packet.key.protocol {
        Protocol::Tcp if simple => reset(skb, packet),
        Protocol::Sctp if simple => abort(skb, packet),
        _ => icmp_error(skb, packet, state, None),
    };
    built.and_then(|()| send_back(skb, packet)).unwrap_or(Verdict::Drop)
}

/// Answers a packet that is larger than `mtu` with an ICMP error, or else drops it.
#[inline(never)]
pub fn refuse_size(skb: Skb, packet: &Packet, state: &mut Refusals, mtu: u32) -> Verdict {
    if packet.is_icmp() || packet.fragment == Fragment::Later {
        return Verdict::Drop;
    }
    let built = icmp_error(skb, packet, state, NonZero::new(mtu));
    built.and_then(|()| send_back(skb, packet)).unwrap_or(Verdict::Drop)
}

#[inline(never)]
fn reset(skb: Skb, packet: &Packet) -> Result<(), DropReason> {
    let at = packet.transport + wire::checksum_offset(Protocol::Tcp);
    // Linux shortens no packet that has come encapsulated over a veth. A reset may carry data.
    let is_cut = skb.truncate(packet.transport + size::<Tcp>()).is_ok();
    let length = if is_cut { size::<Tcp>() } else { packet.end - packet.transport };
    let pseudo = pseudo_header(packet, Protocol::Tcp as u8, length);
    let old: [u32; 5] = skb.load(packet.transport).ok_or(DropReason::Malformed)?;
    let data = if is_cut { Sum::default() } else { -(pseudo + Sum::of_words(&old)) };
    let mut tcp = Tcp {
        ports: Ports::of(&packet.key.answer()),
        seq: Be32::new(packet.segment.ack.number),
        ack: Be32::new(packet.segment.next.number),
        data_offset: 5 << 4,
        flags: Tcp::RST | Tcp::ACK,
        ..Tcp::default()
    };
    tcp.checksum = if is_offloaded(skb, at) {
        pseudo.fold()
    } else {
        (pseudo + Sum::of_words(&bytemuck::cast::<_, [u32; 5]>(tcp)) + data).checksum()
    };
    skb.store(packet.transport, &tcp)?;
    store_ip_header(skb, packet, Protocol::Tcp as u8, length)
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

/// Turns the packet into an ICMP error: "too big" with an MTU, and "port unreachable" without.
#[inline(never)]
fn icmp_error(
    skb: Skb,
    packet: &Packet,
    state: &mut Refusals,
    mtu: Option<NonZero<u32>>,
) -> Result<(), DropReason> {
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
    let (protocol, pseudo) = match packet.family {
        Family::V4 => (wire::ICMP, Sum::default()),
        Family::V6 => (wire::ICMPV6, pseudo_header(packet, wire::ICMPV6, length)),
    };
    let [kind, code] = match (packet.family, mtu) {
        (Family::V4, None) => [3, 3],
        (Family::V4, Some(_)) => [3, 4],
        (Family::V6, None) => [1, 4],
        (Family::V6, Some(_)) => [2, 0],
    };
    let mtu = mtu.map_or(0, NonZero::get).to_be();
    let sum = pseudo
        + Sum::of_field([kind, code])
        + Sum::of_words(&[mtu])
        + kernel::sum(&state.quote)
        + rest;
    let header = wire::ip_header_len(packet.family);
    skb.insert_before_ip(header + size::<Icmp>())?;
    skb.store(packet.network + header, &Icmp { kind, code, checksum: sum.checksum(), rest: mtu })?;
    store_ip_header(skb, packet, protocol, length)
}

/// Whether a device will compute the checksum at this offset. No helper tells, but the one that
/// accounts for changed payload leaves such a checksum alone.
#[inline(never)]
pub fn is_offloaded(skb: Skb, at: u32) -> bool {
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
    let ends = (&packet.key.dst, &packet.key.src);
    match packet.family {
        Family::V4 => skb.store(packet.network, &Ipv4::new(ends, protocol, payload, 0)),
        Family::V6 => skb.store(packet.network, &Ipv6::new(ends, protocol, payload, 0)),
    }
}

pub fn send_back(skb: Skb, packet: &Packet) -> Result<Verdict, DropReason> {
    if packet.key.hook == Hook::Egress {
        let device = DEVICES.find(&skb.device()).ok_or(DropReason::Changing)?;
        return receive_on(skb, packet, device.view().routed);
    }
    if packet.has_link_header() {
        let frame: Ethernet = skb.load(0).ok_or(DropReason::Malformed)?;
        address_frame(skb, packet, Mac { octets: frame.src }, Mac { octets: frame.dst })?;
    }
    marks::set_translated(skb);
    skb.send_out_of(skb.device())
}
