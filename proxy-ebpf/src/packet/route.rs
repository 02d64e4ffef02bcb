//! Delivers the node's own flows, which are translated after the stack has routed them.

use core::mem::offset_of;

use proxy_common::{
    checksum::Sum,
    event::DropReason,
    flow::FlowKey,
    net::{Family, IfIndex, Protocol},
    node::{LOOPBACK, Mac},
};

use super::{
    Link, Work,
    parse::{Fragment, Packet},
    wire::{Ethernet, IPV4_CHECKSUM, Ipv4, Tcp, Udp, size},
};
use crate::{
    kernel::{Lookup, Routing, Skb, Verdict},
    maps::DEVICES,
    select::local_address,
};

/// The device by which the flow that is being opened will leave.
#[inline(always)]
pub fn device_towards_backend(skb: Skb, work: &mut Work) -> IfIndex {
    if local_address(&work.request.to.dst).is_some() {
        return LOOPBACK;
    }
    let routing = skb.route(&mut work.route, &work.request.to, LOOPBACK, 1);
    if routing.found_next_hop() { work.route.device } else { work.request.origin }
}

/// Sends a request, now addressed as `to`, on its new way.
#[inline(always)]
pub fn to_backend(skb: Skb, work: &mut Work, to: &FlowKey) -> Result<Verdict, DropReason> {
    let origin = DEVICES.find(&skb.device()).ok_or(DropReason::Changing)?;
    let size = size_on_wire(skb, &work.packet, origin.mtu);
    let routing = skb.route(&mut work.route, to, LOOPBACK, size);
    let unrouted = routing == Routing::ForwardingOff && local_address(&to.dst).is_none();
    if !routing.found_next_hop() && !unrouted {
        // The stack delivers it locally, fragments it, or answers with an error.
        if skb.device() == LOOPBACK && local_address(&to.dst).is_none() {
            // Unlike a redirect, this keeps the socket's consent to fragmenting. No "too big"
            // could help here, because the kernel learns no path MTU for its own addresses.
            skb.forget_route()?;
            skb.mark_translated();
            return Ok(Verdict::Pass);
        }
        allow_fragmenting(skb, &work.packet)?;
        return receive_on(skb, &work.packet, LOOPBACK);
    }
    if work.packet.network == Link::Ip as u32 {
        address_frame(skb, &work.packet, Mac::default(), Mac::default())?;
    }
    skb.mark_translated();
    Ok(if unrouted { skb.route_out_of(origin.routed) } else { skb.send_to_next_hop(&work.route) })
}

/// The socket sized its datagram for the route to the frontend, and would have fragmented it for
/// the route to the backend. In IPv6 only a sender can, so there it gets a "too big" once.
#[inline(never)]
fn allow_fragmenting(skb: Skb, packet: &Packet) -> Result<(), DropReason> {
    const DONT_FRAGMENT: [u8; 2] = [0x40, 0];
    let at = packet.network + offset_of!(Ipv4, fragment) as u32;
    let is_datagram =
        packet.family == Family::V4 && !packet.is_icmp() && packet.key.protocol == Protocol::Udp;
    if is_datagram && skb.load(at) == Some(u16::from_ne_bytes(DONT_FRAGMENT)) {
        skb.store(at, &0u16)?;
        skb.adjust_ip_checksum(packet.network + IPV4_CHECKSUM, -Sum::of_field(DONT_FRAGMENT))?;
    }
    Ok(())
}

/// Hands a reply to the stack on the device by which the request first tried to leave: the only
/// one on which a strict reverse-path filter expects the frontend's address.
#[inline(always)]
pub fn to_node_client(skb: Skb, work: &Work, origin: IfIndex) -> Result<Verdict, DropReason> {
    if skb.device() == origin && origin != LOOPBACK {
        return Ok(Verdict::Pass);
    }
    receive_on(skb, &work.packet, origin)
}

/// Makes a translated packet arrive on a device.
#[inline(always)]
pub fn receive_on(skb: Skb, packet: &Packet, index: IfIndex) -> Result<Verdict, DropReason> {
    // If the device has gone, the packet's own is the best that is left.
    let Some(device) = DEVICES.find(&index) else { return Ok(Verdict::Pass) };
    if device.ethernet {
        address_frame(skb, packet, device.mac, Mac::default())?;
    }
    skb.mark_translated();
    Ok(skb.receive_on(index))
}

/// Writes the Ethernet header, adding one if the packet came without.
#[inline(always)]
pub fn address_frame(skb: Skb, packet: &Packet, dst: Mac, src: Mac) -> Result<(), DropReason> {
    if packet.network == Link::Ip as u32 {
        skb.prepend(size::<Ethernet>())?;
    }
    skb.store(0, &Ethernet::new(dst.octets, src.octets, packet.family))
}

/// The size that a route's MTU must allow.
#[inline(always)]
pub fn size_on_wire(skb: Skb, packet: &Packet, mtu_so_far: u32) -> u16 {
    let size = if packet.fragment != Fragment::Whole {
        // All fragments must take one way, or a reassembly on it waits for ever.
        mtu_so_far
    } else if let Some(segment) = skb.segment_size() {
        let header =
            if packet.key.protocol == Protocol::Udp { size::<Udp>() } else { size::<Tcp>() };
        packet.transport - packet.network + header + segment
    } else {
        packet.end - packet.network
    };
    size.min(u16::MAX.into()) as u16
}
