//! Decides whether a packet without a flow needs one, and of which kind.

use proxy_common::{
    event::{DropReason, Path},
    flow::{Direction, Flow, FlowKind},
    net::Protocol,
    node::{Device, LOOPBACK, Settings},
    service::Client,
};

use super::{
    Work, fast, flows,
    frontends::{self, End},
    parse::Content,
    route,
};
use crate::{
    kernel::{Lookup, Single, Skb},
    maps::{DEVICES, SETTINGS},
    report,
    select::local_address,
};

/// At ingress. Returns whether a flow was opened.
#[inline(always)]
pub fn arriving(skb: Skb, work: &mut Work) -> Result<bool, DropReason> {
    // The loopback device's egress has seen the packet already.
    if skb.device() == LOOPBACK {
        return Ok(false);
    }
    let Some(settings) = SETTINGS.value() else { return Ok(false) };
    if frontends::find(work, End::Destination, settings)
        && !work.packet.key.dst.is_loopback()
        && let Some(device) = DEVICES.find(&skb.device())
        && is_for_node(skb, device)
    {
        let client = settings.pod_test(work.packet.family).client(work.packet.key.src, device);
        choose(work, FlowKind::Service, client, settings)?;
        // Masqueraded, it would take over a direct connection with the client's port, and the
        // backend could not object.
        work.needs_new_port |= work.request.masquerade;
        work.request.fast = fast::is_enabled() && local_address(&work.request.to.dst).is_none();
    } else if would_lose_answers(work) {
        begin(work, FlowKind::Guard);
    } else {
        return Ok(false);
    }
    finish(skb, work, settings)
}

/// At egress. Returns whether a flow was opened.
#[inline(always)]
pub fn leaving(skb: Skb, work: &mut Work) -> Result<bool, DropReason> {
    let Some(settings) = SETTINGS.value() else { return Ok(false) };
    let key = &work.packet.key;
    work.other.set_to_answer(key);
    work.other.hook = key.hook;
    if let Some(first_leg) = flows::find(&work.other).filter(|it| it.direction == Direction::Reply)
    {
        if !first_leg.masquerade {
            return Ok(false);
        }
        let Some(device) = DEVICES.find(&skb.device()) else { return Ok(false) };
        begin(work, FlowKind::Masquerade);
        (work.request.service, work.request.fast) = (first_leg.service, first_leg.fast);
        work.request.to.src = *device.source(work.packet.family);
        work.needs_new_port = true;
    } else if skb.is_from_node() && frontends::find(work, End::Destination, settings) {
        choose(work, FlowKind::FromNode, Client::Node, settings)?;
        prepare_from_node(skb, work).ok_or(DropReason::Changing)?;
    } else if skb.device() != LOOPBACK && could_lose_answers(work, settings) {
        begin(work, FlowKind::Guard);
    } else {
        return Ok(false);
    }
    finish(skb, work, settings)
}

/// A bridge port, or a device that macvlans share, also sees frames for other hosts.
#[inline(always)]
fn is_for_node(skb: Skb, device: &Device) -> bool {
    let same = |mac: [u16; 3]| mac == bytemuck::cast::<_, [u16; 3]>(device.mac.octets);
    !device.ethernet || skb.is_for_device() || skb.load(0).is_some_and(same)
}

/// Whether a flow already claims the answers to this packet, which goes straight to a backend.
#[inline(always)]
fn would_lose_answers(work: &mut Work) -> bool {
    work.other.set_to_answer(&work.packet.key);
    flows::find(&work.other)
        .is_some_and(|holder| holder.direction == Direction::Reply && !flows::reclaim(holder))
}

/// Whether answers to the node could be taken for a masqueraded flow's, or for a new client of a
/// frontend. Netfilter's masquerade and host sockets pick ports with no regard for either.
#[inline(always)]
fn could_lose_answers(work: &mut Work, settings: &Settings) -> bool {
    let key = &work.packet.key;
    (settings.snat_ports.contains(key.src_port) && local_address(&key.src).is_some())
        || (key.protocol == Protocol::Udp && frontends::find(work, End::Source, settings))
}

/// Starts a flow that changes nothing.
#[inline(never)]
fn begin(work: &mut Work, kind: FlowKind) {
    work.request = Flow::default();
    work.request.to = work.packet.key;
    work.request.kind = kind;
}

/// Starts a flow to a backend of the frontend that was found.
#[inline(always)]
fn choose(
    work: &mut Work,
    kind: FlowKind,
    client: Client,
    settings: &Settings,
) -> Result<(), DropReason> {
    if work.packet.content == Content::Truncated {
        return Err(DropReason::Malformed);
    }
    begin(work, kind);
    // Read before choosing, so that a change in between is noticed by the next packet.
    work.request.epoch = settings.epoch;
    work.selection.client = work.packet.key.source();
    work.selection.choose(client, settings)?;
    let Work { request, selection, .. } = work;
    (request.to.dst, request.to.dst_port) = (selection.backend.addr, selection.backend.port);
    (request.service, request.masquerade) = (selection.frontend.service, selection.masquerade);
    Ok(())
}

/// The node's packet was routed to the frontend, so its source may not suit the backend.
#[inline(never)]
fn prepare_from_node(skb: Skb, work: &mut Work) -> Option<()> {
    let origin = DEVICES.find(&skb.device())?;
    work.request.origin = origin.routed;
    let key = &work.packet.key;
    if work.request.masquerade || key.src == key.dst || key.src.is_loopback() {
        let way_out = DEVICES.find(&route::device_towards_backend(skb, work)).unwrap_or(origin);
        work.request.to.src = *way_out.source(work.packet.family);
    }
    // Out of the way of the node's direct connections to the same backend.
    work.needs_new_port = true;
    Some(())
}

#[inline(always)]
fn finish(skb: Skb, work: &mut Work, settings: &Settings) -> Result<bool, DropReason> {
    let is_guard = work.request.kind == FlowKind::Guard;
    if work.packet.content == Content::Truncated {
        return Ok(false);
    }
    match flows::claim(skb, work, settings) {
        // A full table must not stop traffic that is not for a Service.
        Err(_) if is_guard => return Ok(false),
        result => result?,
    }
    if matches!(work.request.kind, FlowKind::Service | FlowKind::FromNode) {
        report::served(&work.packet.key, &work.selection, Path::Packet, settings);
    }
    Ok(true)
}
