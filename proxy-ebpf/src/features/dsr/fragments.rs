//! Fragments an IPv4 packet that is too big to encapsulate, where its sender allows that.
//!
//! The outer datagram cannot be fragmented instead, since no program can reassemble it. A program
//! sees one packet, so a marked copy arrives anew for the tail. The head leaves at once: it has the
//! ports, and the backend's node would drop a fragment that overtook it.

use proxy_common::base::{drop::DropReason, net::Family};

use crate::{
    deliver::is_offloaded,
    kernel::{Frame, Skb},
    marks::{self, Marks},
    parse::{
        Fragment, Packet,
        wire::{self, Be16, Ipv4, size},
    },
};

/// The payload of the head.
const HEAD: u16 = 1024;
pub(super) const HEAD_SIZE: u32 = size::<Ipv4>() + HEAD as u32;

/// Cuts a packet of more than `room` bytes down to its head. The steps are separate functions, to
/// save BPF stack.
pub(super) fn split(skb: Skb, packet: &Packet, room: u32) -> Result<(), DropReason> {
    (packet.end <= skb.len()).then_some(()).ok_or(DropReason::Malformed)?;
    (room >= HEAD_SIZE && may_split(skb, packet)).then_some(()).ok_or(DropReason::TooBig)?;
    if packet.fragment == Fragment::Whole {
        packet.remember_ports();
    }
    keep_head(skb, packet.network)
}

#[inline(never)]
fn may_split(skb: Skb, packet: &Packet) -> bool {
    let checksum = packet.transport + wire::checksum_offset(packet.key.protocol);
    skb.load::<Ipv4>(packet.network).is_some_and(|ip| {
        packet.family == Family::V4
            && ip.version_and_length == 0x45
            && ip.fragment.get() & Ipv4::DONT_FRAGMENT == 0
            && !packet.is_icmp()
            && skb.segment_size().is_none()
            // With checksum offload, a device would sum each fragment by itself.
            && !(packet.fragment == Fragment::Whole && is_offloaded(skb, checksum))
    })
}

#[inline(never)]
fn keep_head(skb: Skb, network: u32) -> Result<(), DropReason> {
    let mut ip: Ipv4 = skb.load(network).ok_or(DropReason::Malformed)?;
    marks::set_tail(skb);
    let repeated = skb.repeat_arrival();
    Marks::take(skb);
    repeated?;
    ip.total_length = Be16::new(HEAD_SIZE as u16);
    ip.fragment = Be16::new(ip.fragment.get() | Ipv4::MORE_FRAGMENTS);
    skb.truncate(network + HEAD_SIZE)?;
    skb.store(network, &ip.summed())
}

/// Takes the head off the marked copy.
#[inline(never)]
pub fn keep_tail(skb: Skb, network: u32) -> Result<(), DropReason> {
    let mut ip: Ipv4 = skb.load(network).ok_or(DropReason::Malformed)?;
    ip.total_length = Be16::new(ip.total_length.get().wrapping_sub(HEAD));
    ip.fragment = Be16::new(ip.fragment.get().wrapping_add(HEAD / 8));
    skb.remove_after_ip(HEAD.into())?;
    skb.store(network, &ip.summed())
}
