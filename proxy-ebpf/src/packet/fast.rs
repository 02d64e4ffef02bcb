//! The fast path: forwards Service traffic without the host's stack, and so without netfilter.

use core::mem::offset_of;

use proxy_common::{
    checksum::Sum,
    event::DropReason,
    flow::{Flow, Hook, Signal},
    net::Family,
};

use super::{
    Link, Work, apply, flows,
    parse::Packet,
    route::{address_frame, size_on_wire},
    wire::{IPV4_CHECKSUM, Ipv4, Ipv6},
};
use crate::{
    kernel::{Lookup, Routing, Skb, Verdict},
    maps::{DEVICES, FAST_PATH},
};

/// A constant to the verifier, which removes the fast path when it is off.
#[inline(always)]
pub fn is_enabled() -> bool {
    FAST_PATH.load() != 0
}

/// At ingress, for a packet that `translated` has just rewritten. One that has no flow there may be
/// a reply that only egress rewrites.
///
/// A frame of its own would overflow the stack of Linux 6.12 and earlier.
#[inline(always)]
pub fn forward(skb: Skb, work: &mut Work, translated: Option<&Flow>) -> Verdict {
    if !is_enabled() || work.packet.is_icmp() {
        return Verdict::Pass;
    }
    match translated {
        Some(flow) if flow.fast => work.packet.key = flow.to,
        Some(_) => return Verdict::Pass,
        None => {}
    }
    work.packet.key.hook = Hook::Egress;
    let at_egress = flows::find(&work.packet.key);
    if translated.is_none() && !at_egress.as_ref().is_some_and(|flow| flow.fast) {
        return Verdict::Pass;
    }
    try_forward(skb, work, at_egress).unwrap_or(Verdict::Drop)
}

#[inline(always)]
fn try_forward(
    skb: Skb,
    work: &mut Work,
    at_egress: Option<&mut Flow>,
) -> Result<Verdict, DropReason> {
    let Some(arrival) = DEVICES.find(&skb.device()).filter(|_| work.packet.hop_limit > 1) else {
        return Ok(Verdict::Pass);
    };
    let size = size_on_wire(skb, &work.packet, arrival.mtu);
    let routing = skb.route(&mut work.route, &work.packet.key, arrival.routed, size);
    if !routing.found_next_hop() {
        return Ok(Verdict::Pass);
    }
    let Some(exit) = DEVICES.find(&work.route.device) else { return Ok(Verdict::Pass) };
    count_hop(skb, &work.packet)?;

    // Entering a pod directly skips its device's egress hook, so that hook's work is done here,
    // provided that it is no more than a rewrite.
    let signal = work.packet.segment.signal;
    let may_open = signal == Signal::Syn || (signal == Signal::Datagram && at_egress.is_none());
    let direct = routing == Routing::Resolved
        && exit.has_peer
        && !may_open
        && skb.is_for_device()
        && work.packet.network == Link::Ethernet as u32;
    if direct && let Some(flow) = at_egress {
        apply(skb, work, flow)?;
    }
    address_frame(skb, &work.packet, work.route.dst_mac, work.route.src_mac)?;
    Ok(match routing {
        _ if direct => skb.receive_on_peer_of(work.route.device),
        Routing::Resolved if exit.ethernet => skb.send_out_of(work.route.device),
        _ => skb.send_to_next_hop(&work.route),
    })
}

#[inline(always)]
fn count_hop(skb: Skb, packet: &Packet) -> Result<(), DropReason> {
    let left = packet.hop_limit - 1;
    match packet.family {
        Family::V4 => {
            skb.store(packet.network + offset_of!(Ipv4, ttl) as u32, &left)?;
            skb.adjust_ip_checksum(packet.network + IPV4_CHECKSUM, -Sum::of_field([1, 0]))
        }
        Family::V6 => {
            // Two bytes, because the sum of the packet is kept in aligned pairs.
            let at = packet.network + offset_of!(Ipv6, next_header) as u32;
            let [next_header, _]: [u8; 2] = skb.load(at).ok_or(DropReason::Malformed)?;
            skb.store_summed(at, &[next_header, left])
        }
    }
}
