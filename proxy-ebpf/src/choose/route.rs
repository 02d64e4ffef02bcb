//! Asks the kernel's routes how a flow crosses the node.

use proxy_common::{
    base::net::IfIndex,
    choose::{Route, Tables},
    flow::{FlowKey, Hook},
    node::LOOPBACK,
};

use super::is_local;
use crate::{
    kernel::{Frame, Kernel, RouteQuery, Single, Skb},
    maps::SETTINGS,
};

/// Notes the device of the packet's hook as the route's entry.
pub fn find_entry(skb: Skb, route: &mut Route) {
    let device = skb.device();
    route.entry = Kernel.device(device, |device| device.routed).unwrap_or(device);
    route.is_switched = route.entry != device;
}

/// Completes the route at a flow's first hook, for a packet that is to be addressed as `request`.
#[inline(never)]
pub fn find_route(skb: Skb, request: &FlowKey, query: &mut RouteQuery, route: &mut Route) {
    (route.exit, route.next_hop) = (route.entry, request.dst);
    let from = if request.hook == Hook::Egress { LOOPBACK } else { route.entry };
    if is_local(&request.dst) {
        route.exit = LOOPBACK;
    } else if let Some(exit) = look_up(skb, request, from, query) {
        (route.exit, route.next_hop) = (exit, query.next_hop());
    }
}

/// Completes the route for a forwarded packet at egress. Firewall marks may have routed the packet,
/// so its own device is the exit.
#[inline(never)]
pub fn find_exit(skb: Skb, request: &FlowKey, query: &mut RouteQuery, route: &mut Route) {
    route.exit = route.entry;
    let agrees = look_up(skb, request, skb.arrival(), query) == Some(route.exit);
    route.next_hop = if agrees { query.next_hop() } else { request.dst };
}

/// The device by which the node reaches a packet's source.
#[inline(never)]
pub fn find_way_back(skb: Skb, packet: &FlowKey, query: &mut RouteQuery) -> Option<IfIndex> {
    look_up(skb, &packet.answer(), LOOPBACK, query)
}

/// Whether a packet is for the node or for one of its pods, by the routes alone.
#[inline(never)]
pub fn is_on_node(skb: Skb, request: &FlowKey, query: &mut RouteQuery) -> bool {
    let to = &request.dst;
    if is_local(to) {
        return !to.is_loopback();
    }
    let is_pods =
        || SETTINGS.value().is_some_and(|it| it.view().node.pod_test(to.family()).covers(*to));
    let is_behind_veth =
        |exit| exit != skb.device() && Kernel.device(exit, |it| it.has_peer) == Some(true);
    look_up(skb, request, LOOPBACK, query)
        .is_some_and(|exit| query.next_hop() == *to && (is_pods() || is_behind_veth(exit)))
}

fn look_up(skb: Skb, request: &FlowKey, from: IfIndex, query: &mut RouteQuery) -> Option<IfIndex> {
    let is_routed = skb.route(query, request, from, 1).found_next_hop();
    is_routed.then(|| Kernel.device(query.device, |_| query.device)).flatten()
}
