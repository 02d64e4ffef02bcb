//! Direct return at the backend's node: decapsulation, keepalive replies and MSS clamping.

use core::{hint::black_box, mem::offset_of};

use proxy_common::{
    base::{
        checksum::Sum,
        drop::DropReason,
        net::{Addr, Family, Port, Protocol},
        platform::Platform,
    },
    catalog::Link,
    features::dsr::{self, EncapHeader, MessageType, PORT},
    flow::Hook,
    node::nat::Path,
};

use crate::{
    deliver::send_back,
    kernel::{Checksum, Frame, Kernel, Lookup, Single, Skb, Verdict, global},
    maps::{DEVICES, HEARTBEAT, PEERS},
    parse::{
        Content, Packet,
        wire::{self, Be16, Tcp, Udp, size},
    },
    report, rewrite,
};

/// Whether [`decap_packet`] need look at a packet.
pub fn is_encapsulated(packet: &Packet) -> bool {
    packet.key.dst_port == PORT
        && packet.content == Content::Transport
        && packet.key.protocol == Protocol::Udp
}

global! {
    /// Decapsulates a packet from a peer. On [`Verdict::Pass`] it goes on to the other stages.
    pub fn decap_packet(skb: Skb, packet: &mut Packet) -> Verdict {
        open(skb, packet).unwrap_or_else(|reason| {
            report::dropped(&packet.key, Default::default(), Path::Packet, reason);
            Verdict::Drop
        })
    }
}

/// Replaces `packet` with the inner packet. Without a peer's key it stays an ordinary datagram,
/// which it may be: netfilter can give any flow this port.
fn open(skb: Skb, packet: &mut Packet) -> Result<Verdict, DropReason> {
    let at = packet.transport + size::<Udp>();
    // Linux 6.1 takes no map key from a global function's argument, so the address is copied.
    let sender = black_box(packet.key.src);
    let has_key = |header: &EncapHeader| {
        PEERS.find(&sender).is_some_and(|it| it.view().inbound_key == header.encap_key)
    };
    let Some(header) = skb.load(at).filter(|it| packet.is_simple() && has_key(it)) else {
        return Ok(Verdict::Pass);
    };
    match header.message_type {
        MessageType::PACKET => {}
        // An agent that still waits for the API server has no socket yet.
        MessageType::KEEPALIVE if has_no_agent() || !skb.finds_socket(&packet.key) => {
            return echo(skb, packet);
        }
        _ => return Ok(Verdict::Pass),
    }
    let (at, family) = (at + size::<EncapHeader>(), packet.family);
    let backend = match family {
        Family::V4 => skb.load(at).map(Addr::from_v4_word),
        Family::V6 => skb.load(at).map(Addr::from_words),
    };
    packet.named_backend.addr = backend.ok_or(DropReason::Malformed)?;
    packet.named_backend.port = Port::new(u16::from_be_bytes(header.port));
    skb.remove_outer(dsr::overhead(family)).map_err(|_| DropReason::Malformed)?;
    let is_parsed = match packet.has_link_header() {
        true => packet.parse(skb, Hook::Ingress, Link::Ethernet, family),
        false => packet.parse(skb, Hook::Ingress, Link::Ip, family),
    };
    packet.was_decapsulated = true;
    report::count(|counters| &mut counters.packets_decapsulated);
    if is_parsed { Ok(Verdict::Pass) } else { Err(DropReason::Malformed) }
}

fn has_no_agent() -> bool {
    HEARTBEAT.value().is_some_and(|heartbeat| heartbeat.view().has_stopped(Kernel.now()))
}

/// Answers a keepalive for the agent, so that the first node keeps its flows.
#[inline(never)]
fn echo(skb: Skb, packet: &Packet) -> Result<Verdict, DropReason> {
    let [old, new] = [MessageType::KEEPALIVE, MessageType::ECHO].map(MessageType::octets);
    rewrite::swap_ends(skb, packet)?;
    skb.store(
        packet.transport + size::<Udp>() + offset_of!(EncapHeader, message_type) as u32,
        &new,
    )?;
    let (at, kind) = (
        packet.transport + wire::checksum_offset(Protocol::Udp),
        Checksum::Transport { is_optional: true },
    );
    skb.adjust_checksum(at, Sum::of_field(new) - Sum::of_field(old), kind)?;
    send_back(skb, packet)
}

/// Lowers a SYN-ACK's maximum segment size, so that TCP needs no ICMP error to leave room for the
/// outer header. Every common stack puts that option first.
#[inline(never)]
pub fn limit_segments(skb: Skb, packet: &Packet) -> Option<()> {
    const MSS: u16 = 0x0204;
    let at = packet.transport + size::<Tcp>();
    let [kind, old]: [Be16; 2] = skb.load(at).filter(|_| packet.has_tcp_options())?;
    let headers = dsr::overhead(packet.family) + wire::ip_header_len(packet.family) + size::<Tcp>();
    let limit = DEVICES.find(&skb.device())?.view().mtu.checked_sub(headers)?;
    (kind.get() == MSS && u32::from(old.get()) > limit).then_some(())?;
    let [old, new] = [old.get(), limit as u16].map(u16::to_be_bytes);
    skb.store(at + size::<Be16>(), &new).ok()?;
    let (at, kind) = (
        packet.transport + wire::checksum_offset(Protocol::Tcp),
        Checksum::Transport { is_optional: false },
    );
    skb.adjust_checksum(at, Sum::of_field(new) - Sum::of_field(old), kind).ok()
}
