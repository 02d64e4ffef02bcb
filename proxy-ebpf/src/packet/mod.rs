//! The packet path: parse, look up, open a flow if need be, rewrite, verdict.
//!
//! Destinations change before routing and sources after it, so the host's stack and netfilter see
//! both directions of a flow between the client and the backend.

mod collect;
mod fast;
mod flows;
mod frontends;
mod icmp;
mod open;
mod parse;
mod refuse;
mod rewrite;
mod route;
mod wire;

pub use collect::collect;
use parse::{Content, Packet};
use proxy_common::{
    event::{DropReason, Path},
    flow::{Direction, Flow, FlowKey, FlowKind, Hook, Progress, Signal},
    net::Family,
    node::LOOPBACK,
    service::ServiceId,
};

use crate::{
    kernel::{Clock, RouteQuery, Single, Skb, Tracked, Verdict},
    maps::{FLOWS, WORK},
    report,
    select::{Selection, local_address},
};

/// What precedes the IP header on a device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Ethernet = 14,
    Ip = 0,
}

/// A program's working memory, one for each CPU. It would not fit the stack, and since the verifier
/// does not track values in maps, its paths merge again after each step.
#[repr(C)]
pub struct Work {
    packet: Packet,
    clock: Clock,
    /// The packet inside an ICMP error.
    quote: Packet,
    selection: Selection,
    /// A flow that is being opened.
    request: Flow,
    reply: Flow,
    /// A key that is being looked up, other than the packet's.
    other: FlowKey,
    route: RouteQuery,
    refusals: refuse::State,
    /// Whether the flow that is being opened must not keep the client's port.
    needs_new_port: bool,
    misses: frontends::Misses,
}

#[inline(always)]
pub fn handle(skb: Skb, hook: Hook, link: Link) -> Verdict {
    if skb.is_marked_translated() {
        // From the loopback device the stack may forward it, to one more hook.
        if skb.device() != LOOPBACK {
            skb.unmark();
        }
        return Verdict::Pass;
    }
    if skb.is_in_vlan() {
        return Verdict::Pass;
    }
    let family = match skb.ether_type() {
        wire::ETHER_IPV4 => Family::V4,
        wire::ETHER_IPV6 => Family::V6,
        _ => return Verdict::Pass,
    };
    let Some(work) = WORK.value() else { return Verdict::Pass };
    work.packet.key.hook = hook;
    if !work.packet.parse(skb, link as u32, family) {
        return Verdict::Pass;
    }
    work.selection.frontend.service = ServiceId::default();
    translate(skb, work, hook).unwrap_or_else(|reason| {
        report::dropped(&work.packet.key, work.selection.frontend.service, Path::Packet, reason);
        if reason == DropReason::NoEndpoints { refuse::refuse(skb, work) } else { Verdict::Drop }
    })
}

#[inline(always)]
fn translate(skb: Skb, work: &mut Work, hook: Hook) -> Result<Verdict, DropReason> {
    if work.packet.content == Content::Opaque {
        // The stack would find its ports, and a listener on a frontend's address would answer.
        let is_for_node = local_address(&work.packet.key.dst).is_some();
        return if is_for_node { Err(DropReason::Malformed) } else { Ok(Verdict::Pass) };
    }
    let flow = if work.packet.is_icmp() {
        let Some(flow) = icmp::flow_of_quote(skb, work) else { return Ok(Verdict::Pass) };
        if work.packet.content == Content::IcmpRedirect {
            // It names a backend or a client that its receiver knows by another address.
            return Ok(Verdict::Drop);
        }
        icmp::rewrite(skb, work, &flow.to)?;
        Some(&*flow)
    } else if let Some(flow) = find_or_open(skb, work, hook)? {
        if !apply(skb, work, flow)? {
            return Ok(Verdict::Pass);
        }
        Some(&*flow)
    } else {
        None
    };
    match (flow.filter(|flow| flow.kind == FlowKind::FromNode), hook) {
        (Some(own), Hook::Egress) => route::to_backend(skb, work, &own.to),
        (Some(own), Hook::Ingress) => route::to_node_client(skb, work, own.origin),
        (None, Hook::Ingress) => Ok(fast::forward(skb, work, flow)),
        (None, Hook::Egress) => Ok(Verdict::Pass),
    }
}

#[inline(always)]
fn find_or_open<'a>(
    skb: Skb,
    work: &mut Work,
    hook: Hook,
) -> Result<Option<&'a mut Flow>, DropReason> {
    let signal = work.packet.segment.signal;
    let found = flows::find(&work.packet.key);
    // Mid-stream packets without a flow may belong to one that netfilter translates.
    if signal != Signal::Syn && signal != Signal::Datagram {
        return Ok(found);
    }
    work.needs_new_port = false;
    if let Some(flow) = found {
        if flow.direction == Direction::Reply || !flows::is_outdated(work, flow) {
            return Ok(Some(flow));
        }
        flows::make_way(work, flow)?;
    }
    let opened = match hook {
        Hook::Ingress => open::arriving(skb, work)?,
        Hook::Egress => open::leaving(skb, work)?,
    };
    Ok(if opened { FLOWS.entry(&work.packet.key) } else { None })
}

/// Tracks and rewrites a packet of a flow. Returns false if it turns out to be another's.
#[inline(always)]
fn apply(skb: Skb, work: &mut Work, flow: &mut Flow) -> Result<bool, DropReason> {
    let segment = &work.packet.segment;
    match (flow.progress, flow.direction) {
        (Progress::Clashed, Direction::Reply) => return Ok(false),
        // This is the client's reset, which would end the other connection.
        (Progress::Clashed, Direction::Request) => return Err(DropReason::TupleInUse),
        (Progress::Silent, Direction::Reply) if flows::is_clash(flow, segment) => {
            flows::clash(flow)
        }
        (Progress::Opening, Direction::Request) if flows::is_blind(flow, segment) => {}
        _ => flow.observe(segment, work.clock.now()),
    }
    rewrite::rewrite(skb, &work.packet, &flow.to)?;
    Ok(true)
}
