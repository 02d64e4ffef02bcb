//! The fast path: forwards Service traffic without the host's stack, and so without netfilter.

use proxy_common::{base::drop::DropReason, flow::FlowKey};

use super::{address_frame, ipsec};
use crate::{
    choose::is_ipsec_peer,
    kernel::{Lookup, RouteQuery, Routing, Skb, Verdict},
    maps::DEVICES,
    marks,
    parse::Packet,
    rewrite,
};

/// How a packet at ingress gets past the stack.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shortcut {
    None,
    /// Straight to the other end of a veth, past its egress hook.
    IntoPod,
    OutOfDevice,
    /// The kernel resolves the neighbour, or a tunnel needs the route.
    ToNextHop,
    /// Not past it, but into it anew, and already translated in full.
    ThroughIpsec,
}

impl Shortcut {
    /// Routes a packet that is to be addressed as `to`. The answer stays in `route`.
    #[inline(never)]
    pub fn find(skb: Skb, packet: &Packet, to: &FlowKey, route: &mut RouteQuery) -> Self {
        let Some(arrival) = DEVICES.find(&skb.device()).filter(|_| packet.hop_limit > 1) else {
            return Self::None;
        };
        if is_ipsec_peer(&to.dst) || is_ipsec_peer(&packet.key.src) {
            return Self::None;
        }
        let size = packet.size_on_wire(skb.segment_size(), arrival.view().mtu);
        let routing = skb.route(route, to, arrival.view().routed, size);
        let exit = routing.found_next_hop().then(|| DEVICES.find(&route.device)).flatten();
        match exit.as_ref().map(|exit| exit.view()) {
            None => Self::None,
            Some(exit) if routing != Routing::Resolved || !exit.ethernet => Self::ToNextHop,
            // A gateway is no pod, though a node in a container has it behind a veth.
            Some(_) if route.next_hop() != to.dst => Self::OutOfDevice,
            Some(exit) if exit.has_peer && skb.is_for_device() && packet.has_link_header() => {
                Self::IntoPod
            }
            Some(_) => Self::OutOfDevice,
        }
    }

    /// Has the egress hook leave the packet alone, if it meets one.
    pub fn mark_translated(self, skb: Skb) {
        if self == Self::OutOfDevice || self == Self::ToNextHop {
            marks::set_translated(skb);
        }
    }

    pub fn take(
        self,
        skb: Skb,
        packet: &Packet,
        route: &RouteQuery,
    ) -> Result<Verdict, DropReason> {
        if self == Self::ThroughIpsec {
            return ipsec::through_stack(skb, packet);
        }
        rewrite::count_hop(skb, packet)?;
        address_frame(skb, packet, route.dst_mac, route.src_mac)?;
        match self {
            Self::IntoPod => skb.receive_on_peer_of(route.device),
            Self::OutOfDevice => skb.send_out_of(route.device),
            _ => skb.route_out_of(route.device),
        }
    }
}
