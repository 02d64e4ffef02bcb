//! The routing and redirecting past the stack that the fast path, direct return and XDP share.

use proxy_common::{
    base::{drop::DropReason, net::IfIndex},
    flow::FlowKey,
};

use super::{address_frame, neighbours};
use crate::{
    kernel::{Frame, Lookup, RouteQuery, Routing, Skb, Verdict},
    maps::DEVICES,
    parse::Packet,
};

/// How a routed packet leaves.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// Straight to the other end of a veth, past its egress hook.
    IntoPod,
    OutOfDevice,
    /// The kernel resolves or checks the neighbour, or a tunnel needs the route.
    ToNextHop,
}

impl Exit {
    /// Routes a packet of this size that arrives by `from`. The device and the link addresses stay
    /// in `route`.
    pub fn find<F: Frame>(
        frame: F,
        route: &mut RouteQuery,
        to: &FlowKey,
        from: IfIndex,
        size: u16,
    ) -> Result<Self, Routing> {
        let routing = frame.route(route, to, from, size);
        let device = routing.found_next_hop().then(|| DEVICES.find(&route.device)).flatten();
        Ok(match device.ok_or(routing)?.view() {
            device if routing != Routing::Resolved || !device.ethernet => Self::ToNextHop,
            // A gateway is no pod, though a node in a container has it behind a veth.
            device if device.has_peer && route.next_hop() == to.dst => Self::IntoPod,
            _ if neighbours::is_due(&route.next_hop(), F::IS_IN_DRIVER) => Self::ToNextHop,
            _ => Self::OutOfDevice,
        })
    }

    /// The exit for a packet that must pass the device's egress hook.
    pub fn through_device(self) -> Self {
        if self == Self::IntoPod { Self::OutOfDevice } else { self }
    }

    pub fn send(
        self,
        skb: Skb,
        packet: &Packet,
        route: &RouteQuery,
    ) -> Result<Verdict, DropReason> {
        address_frame(skb, packet, route.dst_mac, route.src_mac)?;
        match self {
            Self::IntoPod => skb.receive_on_peer_of(route.device),
            Self::OutOfDevice => skb.send_out_of(route.device),
            Self::ToNextHop => skb.route_out_of(route.device),
        }
    }
}
