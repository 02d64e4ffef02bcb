//! Changes a packet's addresses and ports, and keeps its checksums right.

use core::{mem::offset_of, ops::ControlFlow};

use proxy_common::{
    checksum::{CrcChange, Sum},
    event::DropReason,
    flow::FlowKey,
    net::{Family, Protocol},
};

use super::{
    Link,
    parse::{Content, Fragment, Packet},
    wire::{self, IPV4_CHECKSUM, IpHeader, Ipv4, Ipv6, Ports, Tcp, TransportHeader, Udp, size},
};
use crate::kernel::{self, Checksum, Skb};

#[inline(always)]
pub fn rewrite(skb: Skb, packet: &Packet, to: &FlowKey) -> Result<(), DropReason> {
    let sum = |key: &FlowKey| Sum::of_addr(key.src) + Sum::of_addr(key.dst);
    let addresses = sum(to) - sum(&packet.key);
    let change = addresses + port_change(Ports::of(&packet.key), Ports::of(to));
    if !packet.is_plain || !packet.has_checksum || change.is_zero() {
        return field_by_field(skb, packet, to);
    }
    let at = if packet.network == Link::Ip as u32 { Link::Ip } else { Link::Ethernet } as u32;
    match (packet.family, packet.key.protocol) {
        (Family::V4, Protocol::Tcp) => at_once::<Ipv4, Tcp>(skb, at, to, addresses, change),
        (Family::V4, _) => at_once::<Ipv4, Udp>(skb, at, to, addresses, change),
        (Family::V6, Protocol::Tcp) => at_once::<Ipv6, Tcp>(skb, at, to, addresses, change),
        (Family::V6, _) => at_once::<Ipv6, Udp>(skb, at, to, addresses, change),
    }
}

/// Takes two helper calls instead of five. `change` is that of `addresses` and ports together.
#[inline(always)]
fn at_once<I: IpHeader, T: TransportHeader>(
    skb: Skb,
    network: u32,
    to: &FlowKey,
    addresses: Sum,
    change: Sum,
) -> Result<(), DropReason> {
    let start = network + size::<I>();
    let at = start + wire::checksum_offset(T::PROTOCOL);
    let kind = if T::PROTOCOL == Protocol::Udp { Checksum::Optional } else { Checksum::Plain };
    let before = Sum::of_field(skb.peek(at).ok_or(DropReason::RewriteFailed)?);
    skb.adjust_for_addresses(at, change, kind)?;

    let mut ip: I = skb.peek(network).ok_or(DropReason::RewriteFailed)?;
    let mut transport: T = skb.peek(start).ok_or(DropReason::RewriteFailed)?;
    let (ports, checksum) = transport.ports_and_checksum();
    // The helper takes a change from a finished checksum, but adds it to the seed of an offloaded
    // one. That shows which this is, and a seed must not count the ports.
    if (before + change - Sum::of_field(*checksum)).is_zero() {
        *checksum = (before + addresses).fold();
    }
    *ports = Ports::of(to);
    ip.set_addresses(to, addresses);
    skb.store_both_summed(network, ip, transport)
}

#[inline(never)]
fn field_by_field(skb: Skb, packet: &Packet, to: &FlowKey) -> Result<(), DropReason> {
    if packet.content == Content::Truncated {
        return Err(DropReason::Malformed);
    }
    let addresses = addresses(skb, packet, to)?;
    if packet.fragment == Fragment::Later {
        return Ok(());
    }
    let (old, new) = (Ports::of(&packet.key), Ports::of(to));
    let at = packet.transport + wire::checksum_offset(packet.key.protocol);
    let kind = match packet.key.protocol {
        Protocol::Tcp => Checksum::Plain,
        Protocol::Udp if packet.has_checksum => Checksum::Optional,
        _ => return without_internet_checksum(skb, packet, old, new),
    };
    skb.adjust_for_addresses(at, addresses, kind)?;
    if old.word() != new.word() {
        skb.store(packet.transport, &new)?;
        skb.adjust_for_payload(at, port_change(old, new), kind)?;
    }
    Ok(())
}

/// Writes the addresses of `to` into an IP header, and returns by how much their sum changed.
#[inline(always)]
pub fn addresses(skb: Skb, packet: &Packet, to: &FlowKey) -> Result<Sum, DropReason> {
    let from = &packet.key;
    let change;
    match packet.family {
        Family::V4 => {
            let words = |key: &FlowKey| [key.src.words()[3], key.dst.words()[3]];
            change = Sum::of_words(&words(to)) - Sum::of_words(&words(from));
            skb.store(packet.network + offset_of!(Ipv4, src) as u32, &words(to))?;
            skb.adjust_ip_checksum(packet.network + IPV4_CHECKSUM, change)?;
        }
        Family::V6 => {
            let sum = |key: &FlowKey| Sum::of_addr(key.src) + Sum::of_addr(key.dst);
            change = sum(to) - sum(from);
            // No header checksum cancels this change, yet the helper that adjusts a transport
            // checksum assumes that one does.
            skb.store_summed(packet.network + offset_of!(Ipv6, src) as u32, &[to.src, to.dst])?;
        }
    }
    Ok(change)
}

#[inline(always)]
pub fn port_change(old: Ports, new: Ports) -> Sum {
    Sum::of_words(&[new.word()]) - Sum::of_words(&[old.word()])
}

/// Changes the ports of SCTP, whose CRC leaves out the addresses, and of UDP without a checksum.
#[inline(never)]
fn without_internet_checksum(
    skb: Skb,
    packet: &Packet,
    old: Ports,
    new: Ports,
) -> Result<(), DropReason> {
    if old.word() == new.word() {
        return Ok(());
    }
    skb.store_summed(packet.transport, &new)?;
    if !packet.has_checksum {
        return Ok(());
    }
    if packet.fragment != Fragment::Whole {
        // The new CRC depends on the length of the whole, which a fragment does not tell.
        return Err(DropReason::RewriteFailed);
    }
    let length = (packet.end - packet.transport) as u16;
    let mut change = CrcChange::new(bytemuck::cast(old), bytemuck::cast(new), length);
    kernel::repeat(CrcChange::STEPS, |_| {
        change.step();
        ControlFlow::Continue(())
    });
    let at = packet.transport + wire::checksum_offset(Protocol::Sctp);
    skb.store_summed(at, &change.applied_to(skb.load(at).ok_or(DropReason::Malformed)?))
}
