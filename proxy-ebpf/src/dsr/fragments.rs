//! Fragments an IPv4 packet that is too big to wrap, where its sender allows that.
//!
//! The envelope cannot be fragmented instead, since no program can put it together again. A program
//! sees one packet, so both parts arrive anew: a marked copy for the head, and then the rest.

use proxy_common::{event::DropReason, net::Family};

use crate::{
    deliver::is_offloaded,
    kernel::{Frame, Skb, Verdict},
    parse::{
        Fragment, Packet,
        wire::{self, Be16, Ipv4, size},
    },
};

/// The payload of the head.
const HEAD: u16 = 1024;
const HEAD_SIZE: u32 = size::<Ipv4>() + HEAD as u32;

/// For a packet of more than `room` bytes.
#[inline(never)]
pub(super) fn split(skb: Skb, packet: &Packet, room: u32) -> Result<Verdict, DropReason> {
    let ip = skb.load::<Ipv4>(packet.network).filter(|ip| {
        packet.family == Family::V4
            && ip.version_and_length == 0x45
            && ip.fragment.get() & Ipv4::DONT_FRAGMENT == 0
            && room >= HEAD_SIZE
            && !packet.is_icmp()
            && skb.segment_size().is_none()
    });
    let mut ip = ip.ok_or(DropReason::TooBig)?;
    // A device would sum each part by itself.
    let checksum = packet.transport + wire::checksum_offset(packet.key.protocol);
    if packet.fragment == Fragment::Whole && is_offloaded(skb, checksum) {
        return Err(DropReason::TooBig);
    }
    skb.mark_head();
    let repeated = skb.repeat_arrival();
    skb.take_head_mark();
    repeated?;
    ip.total_length = Be16::new(ip.total_length.get().wrapping_sub(HEAD));
    ip.fragment = Be16::new(ip.fragment.get().wrapping_add(HEAD / 8));
    skb.remove_after_ip(HEAD.into())?;
    skb.store(packet.network, &ip.summed())?;
    skb.receive_on(skb.device())
}

/// Cuts the marked copy down to its head.
#[inline(never)]
pub fn keep_head(skb: Skb, network: u32) -> Result<(), DropReason> {
    let mut ip: Ipv4 = skb.load(network).ok_or(DropReason::Malformed)?;
    ip.total_length = Be16::new(HEAD_SIZE as u16);
    ip.fragment = Be16::new(ip.fragment.get() | Ipv4::MORE_FRAGMENTS);
    skb.truncate(network + HEAD_SIZE)?;
    skb.store(network, &ip.summed())
}
