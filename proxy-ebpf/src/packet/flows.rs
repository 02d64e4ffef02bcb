//! The life of a flow: claiming its tuples, giving way to a new one, and removal.

use core::ops::ControlFlow;

use proxy_common::{
    event::DropReason,
    flow::{
        Direction, Flow, FlowKey, FlowKind, Hook, Phase, Progress, SHORTEST_TIMEOUT, Segment,
        Signal, Token,
    },
    net::{Family, Protocol, Seconds},
    node::Settings,
};

use super::{Work, parse::Content};
use crate::{
    kernel::{self, InsertError, Single, Skb, Tracked},
    maps::{FLOW_FILTER, FLOWS, SETTINGS},
    report,
};

/// The entry for a key. Without one, as for most packets, this mostly makes no call.
#[inline(always)]
pub fn find<'a>(key: &FlowKey) -> Option<&'a mut Flow> {
    if FLOW_FILTER.value()?.may_hold(key) { FLOWS.entry(key) } else { None }
}

#[inline(always)]
fn add(key: &FlowKey, flow: &Flow) -> Result<(), InsertError> {
    FLOW_FILTER.value().ok_or(InsertError::Full)?.mark(key);
    FLOWS.add(key, flow)
}

/// The entry for the other direction.
#[inline(never)]
pub fn partner<'a>(flow: &Flow) -> Option<&'a mut Flow> {
    FLOWS.entry(&flow.to.answer()).filter(|partner| partner.token == flow.token)
}

/// Removes a flow, unless someone else is doing so. The caller read `token` before it judged the
/// flow, so a newer flow that took the same memory is safe.
#[inline(never)]
pub fn retire(key: &FlowKey, flow: &mut Flow, token: Token) -> bool {
    if token.token == 0 || !kernel::take_token(&mut flow.token, token) {
        return false;
    }
    let partner = flow.to.answer();
    if FLOWS.entry(&partner).is_some_and(|partner| partner.token == token) {
        FLOWS.delete(&partner);
    }
    FLOWS.delete(key);
    true
}

/// Frees the tuple that `reply` holds, if its flow is over. Ports are then reused at once, without
/// waiting for the collector.
#[inline(never)]
pub fn reclaim(reply: &Flow) -> bool {
    let (token, key) = (reply.token, reply.to.answer());
    reply.direction == Direction::Reply
        && FLOWS.entry(&key).is_some_and(|request| {
            request.token == token
                && Phase::of(request, reply) == Phase::Closed
                && retire(&key, request, token)
        })
}

/// Whether the packet, which could open a flow, should do so in place of `request`.
#[inline(always)]
pub fn is_outdated(work: &mut Work, request: &mut Flow) -> bool {
    work.request.token = request.token;
    if work.packet.segment.signal == Signal::Syn {
        return work.packet.content == Content::Transport && is_superseded(work, request);
    }
    let Some(epoch) = SETTINGS.value().map(|settings| settings.epoch) else { return false };
    if request.epoch == epoch {
        return false;
    }
    let served = has_backend(work, request);
    if served {
        request.epoch = epoch;
    }
    !served
}

#[inline(never)]
fn is_superseded(work: &mut Work, request: &Flow) -> bool {
    /// Longer than any client keeps retransmitting to a backend that has gone.
    const ABANDONED: Seconds = Seconds::new(120);
    let Some(reply) = partner(request) else { return true };
    let given_up = match Phase::of(request, reply) {
        Phase::Closed => return true,
        Phase::Opening if !request.is_repeated_by(&work.packet.segment) => return true,
        Phase::Opening => true,
        // Anyone can forge a SYN, but a live backend answers it, and sorts it out with the client.
        _ => {
            let unanswered = request.last_seen.since(reply.last_seen) > ABANDONED
                && kernel::now().since(request.last_seen) >= SHORTEST_TIMEOUT;
            request.has_plausibly_ended(reply) || unanswered
        }
    };
    given_up && !has_backend(work, request)
}

/// Whether the flow's frontend still exists, and its backend still serves it.
#[inline(never)]
fn has_backend(work: &mut Work, request: &Flow) -> bool {
    let (key, selection) = (&work.packet.key, &mut work.selection);
    matches!(request.kind, FlowKind::Masquerade | FlowKind::Guard)
        || (selection.find(&key.dst, key.dst_port, key.protocol)
            && selection.still_serves(request.service, &request.to.destination()))
}

/// Removes a flow that [`is_outdated`].
#[inline(never)]
pub fn make_way(work: &mut Work, request: &mut Flow) -> Result<(), DropReason> {
    work.needs_new_port = request.progress == Progress::Clashed;
    work.other = request.to;
    work.other.hook = Hook::Egress;
    let masqueraded = request.kind == FlowKind::Service && request.masquerade;
    if !retire(&work.packet.key, request, work.request.token) {
        return Err(DropReason::Changing);
    }
    if work.packet.key.protocol == Protocol::Udp {
        // The verifier does not know that an enum in a map holds one of its variants.
        let family = core::hint::black_box(work.packet.family as usize) % Family::ALL.len();
        report::count(|counters| &mut counters.stale_flows[family]);
    }
    if masqueraded
        && let Some(leg) = FLOWS.entry(&work.other).filter(|leg| leg.kind == FlowKind::Masquerade)
    {
        retire(&work.other, leg, leg.token);
    }
    Ok(())
}

/// Whether the first answer to a SYN comes from a connection that the backend already has: one
/// that went to it directly, or one in TIME-WAIT.
#[inline(always)]
pub fn is_clash(reply: &Flow, segment: &Segment) -> bool {
    matches!(segment.signal, Signal::Ack | Signal::Fin)
        && reply.to.protocol == Protocol::Tcp
        && reply.kind != FlowKind::Guard
}

/// Whether a client's packet pretends to complete a handshake whose answer it has not seen. Such
/// flows must not count as established, or a spoofed flood would hold the table for a day.
#[inline(never)]
pub fn is_blind(request: &Flow, segment: &Segment) -> bool {
    matches!(segment.signal, Signal::SynAck | Signal::Ack | Signal::Fin)
        && request.to.protocol == Protocol::Tcp
        && !partner(request).is_some_and(|reply| reply.is_acknowledged_by(segment))
}

/// Gives the tuple back. The client sees that one answer, and promptly sends its SYN again.
#[inline(never)]
pub fn clash(reply: &mut Flow) {
    reply.progress = Progress::Clashed;
    if let Some(request) = partner(reply) {
        request.progress = Progress::Clashed;
    }
}

/// Only egress gives a flow the node's address, to which a host socket's answers come too.
#[inline(always)]
fn may_meet_socket(work: &Work) -> bool {
    work.packet.key.hook == Hook::Egress
}

/// Adds `work.request` as the flow of the packet, with a source port whose answers nothing else
/// expects. The client's own is tried first, unless `work.needs_new_port`.
#[inline(never)]
pub fn claim(skb: Skb, work: &mut Work, settings: &Settings) -> Result<(), DropReason> {
    /// With nine ports in ten taken, one flow in a million finds none.
    const ATTEMPTS: u32 = 128;
    let now = work.clock.now();
    work.request.token = Token { token: kernel::random() | 1 };
    (work.request.created, work.request.last_seen) = (now, now);
    work.reply = work.request;
    work.reply.to.set_to_answer(&work.packet.key);
    work.reply.direction = Direction::Reply;

    let mut result = Err(DropReason::SourcePortsExhausted);
    kernel::repeat(ATTEMPTS, |_| {
        if work.needs_new_port {
            work.request.to.src_port = settings.snat_ports.pick(kernel::random());
        }
        work.other.set_to_answer(&work.request.to);
        let taken = find(&work.other).is_some_and(|holder| !reclaim(holder))
            || (work.needs_new_port && may_meet_socket(work) && skb.has_socket_for(&work.other));
        result = match if taken { Err(InsertError::Exists) } else { add(&work.other, &work.reply) }
        {
            Ok(()) => Ok(()),
            Err(InsertError::Full) => Err(DropReason::FlowTableFull),
            Err(InsertError::Exists) => {
                report::count(|counters| &mut counters.port_collisions);
                work.needs_new_port = true;
                return ControlFlow::Continue(());
            }
        };
        ControlFlow::Break(())
    });
    result?;

    if let Err(error) = add(&work.packet.key, &work.request) {
        FLOWS.delete(&work.other);
        // If it exists, another CPU has just opened the same flow, and this packet joins that.
        return if let InsertError::Full = error { Err(DropReason::FlowTableFull) } else { Ok(()) };
    }
    report::count(|counters| &mut counters.flows_opened);
    if work.needs_new_port {
        report::count(|counters| &mut counters.ports_allocated);
    }
    Ok(())
}
