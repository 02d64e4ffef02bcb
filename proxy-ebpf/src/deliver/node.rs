//! Delivers the node's own flows, which are translated after the stack has routed them.

use proxy_common::{
    base::{drop::DropReason, net::IfIndex},
    flow::FlowKey,
    node::{LOOPBACK, Mac},
};

use super::{address_frame, ipsec, receive_on};
use crate::{
    choose::{is_ipsec_peer, is_local},
    kernel::{Frame, Lookup, RouteQuery, Routing, Skb, Verdict},
    maps::DEVICES,
    marks,
    parse::Packet,
    rewrite,
};

/// Sends a request, now addressed as `to`, on its new way.
#[inline(never)]
pub fn to_backend(
    skb: Skb,
    packet: &Packet,
    to: &FlowKey,
    route: &mut RouteQuery,
) -> Result<Verdict, DropReason> {
    if is_ipsec_peer(&to.dst) && !is_local(&to.dst) {
        rewrite::allow_fragmenting(skb, packet)?;
        return ipsec::through_stack(skb, packet);
    }
    let origin = DEVICES.find(&skb.device()).ok_or(DropReason::Changing)?;
    let size = packet.size_on_wire(skb.segment_size(), origin.view().mtu);
    let routing = skb.route(route, to, LOOPBACK, size);
    let unrouted = routing == Routing::ForwardingOff && !is_local(&to.dst);
    if !routing.found_next_hop() && !unrouted {
        // The stack delivers the packet locally, fragments it, or answers with an error.
        if skb.device() == LOOPBACK && !is_local(&to.dst) {
            // Unlike a redirect, this keeps the socket's consent to fragmenting. No "too big"
            // could help here, because the kernel learns no path MTU for its own addresses.
            skb.forget_route()?;
            marks::set_translated(skb);
            return Ok(Verdict::Pass);
        }
        // The socket sized its datagram for the route to the frontend, and would have fragmented it
        // for the route to the backend. In IPv6 only a sender can, so it gets a "too big" once.
        rewrite::allow_fragmenting(skb, packet)?;
        return receive_on(skb, packet, LOOPBACK);
    }
    if !packet.has_link_header() {
        address_frame(skb, packet, Mac::default(), Mac::default())?;
    }
    marks::set_translated(skb);
    skb.route_out_of(if unrouted { origin.view().routed } else { route.device })
}

/// Hands a packet to the stack on the one device on which a strict reverse-path filter expects its
/// source. For a reply to the node, that is where the request first tried to leave.
pub fn to_stack_at(skb: Skb, packet: &Packet, origin: IfIndex) -> Result<Verdict, DropReason> {
    // A redirect also clears the packet's IPsec state, which no policy for the frontend allows.
    if skb.device() == origin && origin != LOOPBACK && !is_ipsec_peer(&packet.key.src) {
        return Ok(Verdict::Pass);
    }
    receive_on(skb, packet, origin)
}
