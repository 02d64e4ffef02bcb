//! The other changes that a router makes to an IP header.

use core::mem::offset_of;

use proxy_common::base::{
    checksum::Sum,
    drop::DropReason,
    net::{Family, Protocol},
};

use crate::{
    kernel::{Checksum, Frame},
    parse::{
        Packet,
        wire::{IPV4_CHECKSUM, Ipv4, Ipv6},
    },
};

pub fn count_hop(frame: impl Frame, packet: &Packet) -> Result<(), DropReason> {
    let left = packet.hop_limit - 1;
    match packet.family {
        Family::V4 => {
            frame.store(packet.network + offset_of!(Ipv4, ttl) as u32, &left)?;
            take_from_checksum(frame, packet, [1, 0])
        }
        Family::V6 => {
            // Two bytes, because the sum of the packet is kept in aligned pairs.
            let at = packet.network + offset_of!(Ipv6, next_header) as u32;
            let [next_header, _]: [u8; 2] = frame.load(at).ok_or(DropReason::Malformed)?;
            frame.store_summed(at, &[next_header, left])
        }
    }
}

/// Clears "don't fragment" in an IPv4 datagram.
#[inline(never)]
pub fn allow_fragmenting(frame: impl Frame, packet: &Packet) -> Result<(), DropReason> {
    const DONT_FRAGMENT: [u8; 2] = [0x40, 0];
    let at = packet.network + offset_of!(Ipv4, fragment) as u32;
    let is_datagram =
        packet.family == Family::V4 && !packet.is_icmp() && packet.key.protocol == Protocol::Udp;
    if is_datagram && frame.load(at) == Some(u16::from_ne_bytes(DONT_FRAGMENT)) {
        frame.store(at, &0u16)?;
        take_from_checksum(frame, packet, DONT_FRAGMENT)?;
    }
    Ok(())
}

fn take_from_checksum(
    frame: impl Frame,
    packet: &Packet,
    bytes: [u8; 2],
) -> Result<(), DropReason> {
    frame.adjust_checksum(packet.network + IPV4_CHECKSUM, -Sum::of_field(bytes), Checksum::Ip)
}
