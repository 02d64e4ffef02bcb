//! Changes a packet's addresses and ports, and keeps its checksums right.

mod header;
mod icmp;

use core::{mem::offset_of, ops::ControlFlow};

pub use header::{allow_fragmenting, count_hop};
pub use icmp::icmp_error;
use proxy_common::{
    base::{
        checksum::{CrcChange, Sum},
        drop::DropReason,
        net::{Family, Protocol},
        platform::Platform,
    },
    flow::FlowKey,
};

use crate::{
    kernel::{Both, Checksum, Frame, Kernel},
    parse::{
        Fragment, Packet,
        wire::{
            self, Ethernet, IPV4_CHECKSUM, IpHeader, Ipv4, Ipv6, Ports, Tcp, TransportHeader, Udp,
            size,
        },
    },
};

pub fn packet(frame: impl Frame, packet: &Packet, to: &FlowKey) -> Result<(), DropReason> {
    match packet.key.protocol {
        Protocol::Sctp => sctp(frame, packet, to),
        _ => tcp_or_udp(frame, packet, to),
    }
}

pub fn tcp_or_udp(frame: impl Frame, packet: &Packet, to: &FlowKey) -> Result<(), DropReason> {
    if packet.is_plain && packet.has_checksum && plain(frame, packet, to)? {
        return Ok(());
    }
    let change = addresses(frame, packet, to)?;
    let (old, new) = (Ports::of(&packet.key), Ports::of(to));
    match packet.has_checksum {
        _ if packet.fragment == Fragment::Later => Ok(()),
        true => with_internet_checksum(frame, packet, change, old, new),
        false => frame.store_summed(packet.transport, &new),
    }
}

/// Swaps the addresses and the ports, which changes no checksum.
pub fn swap_ends(frame: impl Frame, packet: &Packet) -> Result<(), DropReason> {
    let answer = packet.key.answer();
    addresses(frame, packet, &answer)?;
    frame.store(packet.transport, &Ports::of(&answer))
}

/// Returns false, and does nothing, if the checksum would stay the same.
fn plain(frame: impl Frame, packet: &Packet, to: &FlowKey) -> Result<bool, DropReason> {
    let sum = |key: &FlowKey| Sum::of_addr(key.src) + Sum::of_addr(key.dst);
    let addresses = sum(to) - sum(&packet.key);
    let change = addresses + port_change(Ports::of(&packet.key), Ports::of(to));
    if change.is_zero() {
        return Ok(false);
    }
    match packet.family {
        Family::V4 => of_family::<Ipv4>(frame, packet, to, addresses, change),
        Family::V6 => of_family::<Ipv6>(frame, packet, to, addresses, change),
    }
    .map(|()| true)
}

/// Not inlined, because its copies of the headers would take stack that the deepest calls need.
#[inline(never)]
fn of_family<I: IpHeader>(
    frame: impl Frame,
    packet: &Packet,
    to: &FlowKey,
    addresses: Sum,
    change: Sum,
) -> Result<(), DropReason> {
    // The offset is one of two constants, which the verifier can follow.
    let network = if packet.has_link_header() { size::<Ethernet>() } else { 0 };
    match packet.key.protocol {
        Protocol::Tcp => at_once::<I, Tcp>(frame, network, to, addresses, change),
        _ => at_once::<I, Udp>(frame, network, to, addresses, change),
    }
}

/// Takes two helper calls instead of five. `change` is that of `addresses` and ports together.
fn at_once<I: IpHeader, T: TransportHeader>(
    frame: impl Frame,
    network: u32,
    to: &FlowKey,
    addresses: Sum,
    change: Sum,
) -> Result<(), DropReason> {
    let start = network + size::<I>();
    let at = start + wire::checksum_offset(T::PROTOCOL);
    let is_optional = T::PROTOCOL == Protocol::Udp;
    let before = Sum::of_field(frame.peek(at).ok_or(DropReason::RewriteFailed)?);
    frame.adjust_checksum(at, change, Checksum::PseudoHeader { is_optional })?;

    let mut ip: I = frame.peek(network).ok_or(DropReason::RewriteFailed)?;
    let mut transport: T = frame.peek(start).ok_or(DropReason::RewriteFailed)?;
    let (ports, checksum) = transport.ports_and_checksum();
    // The helper takes a change from a finished checksum, but adds it to the seed of an offloaded
    // one. The result shows which kind this packet has, and a seed must not count the ports.
    if (before + change - Sum::of_field(*checksum)).is_zero() {
        *checksum = (before + addresses).fold();
    }
    *ports = Ports::of(to);
    ip.set_addresses(to, addresses);
    frame.store_summed(network, &Both::new(ip, transport))
}

/// Changes the ports of TCP or UDP, whose addresses have changed by `addresses`.
fn with_internet_checksum(
    frame: impl Frame,
    packet: &Packet,
    addresses: Sum,
    old: Ports,
    new: Ports,
) -> Result<(), DropReason> {
    let at = packet.transport + wire::checksum_offset(packet.key.protocol);
    let is_optional = packet.key.protocol == Protocol::Udp;
    frame.adjust_checksum(at, addresses, Checksum::PseudoHeader { is_optional })?;
    if old.word() != new.word() {
        frame.store(packet.transport, &new)?;
        frame.adjust_checksum(at, port_change(old, new), Checksum::Transport { is_optional })?;
    }
    Ok(())
}

/// Writes the addresses of `to` into an IP header, and returns by how much their sum changed.
#[inline(never)]
fn addresses(frame: impl Frame, packet: &Packet, to: &FlowKey) -> Result<Sum, DropReason> {
    let sum = |key: &FlowKey| Sum::of_addr(key.src) + Sum::of_addr(key.dst);
    match packet.family {
        Family::V4 => {
            let words = |key: &FlowKey| [key.src.words()[3], key.dst.words()[3]];
            let change = Sum::of_words(&words(to)) - Sum::of_words(&words(&packet.key));
            frame.store(packet.network + offset_of!(Ipv4, src) as u32, &words(to))?;
            frame.adjust_checksum(packet.network + IPV4_CHECKSUM, change, Checksum::Ip)?;
            Ok(change)
        }
        Family::V6 => {
            // No header checksum cancels this change, yet the helper that adjusts a transport
            // checksum assumes that one does.
            frame.store_summed(packet.network + offset_of!(Ipv6, src) as u32, &to.src)?;
            frame.store_summed(packet.network + offset_of!(Ipv6, dst) as u32, &to.dst)?;
            Ok(sum(to) - sum(&packet.key))
        }
    }
}

fn port_change(old: Ports, new: Ports) -> Sum {
    Sum::of_words(&[new.word()]) - Sum::of_words(&[old.word()])
}

/// Rewrites an SCTP packet, whose CRC covers the ports but not the addresses.
#[inline(never)]
fn sctp(frame: impl Frame, packet: &Packet, to: &FlowKey) -> Result<(), DropReason> {
    addresses(frame, packet, to)?;
    let (old, new) = (Ports::of(&packet.key), Ports::of(to));
    if packet.fragment == Fragment::Later || old.word() == new.word() {
        return Ok(());
    }
    frame.store_summed(packet.transport, &new)?;
    if !packet.has_checksum {
        return Ok(());
    }
    if packet.fragment != Fragment::Whole {
        // The new CRC depends on the length of the whole, which a fragment does not tell.
        return Err(DropReason::RewriteFailed);
    }
    let length = (packet.end - packet.transport) as u16;
    let mut change = CrcChange::new(bytemuck::cast(old), bytemuck::cast(new), length);
    Kernel.repeat(CrcChange::STEPS, |_| {
        change.step();
        ControlFlow::Continue(())
    });
    let at = packet.transport + wire::checksum_offset(Protocol::Sctp);
    frame.store_summed(at, &change.applied_to(frame.load(at).ok_or(DropReason::Malformed)?))
}
