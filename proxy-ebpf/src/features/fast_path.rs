//! The fast path: forwards Service traffic without the host's stack, and so without netfilter.

use proxy_common::{base::drop::DropReason, flow::FlowKey};

use crate::{
    choose::is_ipsec_peer,
    deliver::Exit,
    kernel::{Lookup, RouteQuery, Skb, Verdict},
    maps::DEVICES,
    parse::Packet,
    rewrite,
};

/// Routes a packet at ingress that is to be addressed as `to`. `None` leaves it to the stack.
#[inline(never)]
pub fn find_exit(skb: Skb, packet: &Packet, to: &FlowKey, route: &mut RouteQuery) -> Option<Exit> {
    let arrival = DEVICES.find(&skb.device()).filter(|_| packet.hop_limit > 1)?;
    if is_ipsec_peer(&to.dst) || is_ipsec_peer(&packet.key.src) {
        return None;
    }
    let size = packet.size_on_wire(skb.segment_size(), arrival.view().mtu);
    let exit = Exit::find(skb, route, to, arrival.view().routed, size).ok()?;
    Some(if skb.is_for_device() && packet.has_link_header() { exit } else { exit.through_device() })
}

pub fn forward(
    skb: Skb,
    packet: &Packet,
    exit: Exit,
    route: &RouteQuery,
) -> Result<Verdict, DropReason> {
    rewrite::count_hop(skb, packet)?;
    exit.send(skb, packet, route)
}
