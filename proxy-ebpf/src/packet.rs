//! The packet path: parse, choose, record, rewrite, deliver.
//!
//! The DNAT comes before routing and the SNAT after it, so the host's stack and netfilter see both
//! directions of a flow between the client and the backend. A flow that conntrack records ends at
//! the third stage, and netfilter rewrites its packets. A flow that is offloaded ends at the first.

use proxy_common::{
    base::drop::DropReason,
    catalog::Link,
    flow::{FlowKind, Hook, Signal, Step, Tenure, table::Translation},
    node::{LOOPBACK, nat::Path},
};

use crate::{
    choose::is_local,
    deliver::{self, Refusals, Shortcut},
    dsr, handshake,
    kernel::{Clock, Kernel, RouteQuery, Scratch, Skb, Ticket, Verdict},
    maps::scratch,
    offload::{self, Arrival},
    parse::{Content, Packet, Quote, wire},
    record::{self, Record},
    report::{self, Dropped},
    rewrite,
};

/// Each stage is lent its part. Only `clock` and `refusals` last from one packet to the next.
#[repr(C)]
struct Locals {
    packet: Packet,
    clock: Clock,
    translation: Translation,
    route: RouteQuery,
    quote: Quote,
    refusals: Refusals,
    /// The one that a witness has brought to egress.
    ticket: Option<Ticket>,
    is_witness: bool,
    /// Whether `translation` is this packet's.
    has_flow: bool,
}

scratch!(LOCALS, "locals", Locals);

pub fn handle(skb: Skb, hook: Hook, link: Link) -> Verdict {
    let ticket = skb.take_ticket();
    if skb.is_marked_translated() {
        // From the loopback device the stack may forward it, to one more hook.
        if skb.device() != LOOPBACK {
            skb.unmark();
        }
        return Verdict::Pass;
    }
    if hook == Hook::Ingress
        && skb.take_tail_mark()
        && dsr::keep_tail(skb, wire::link_header_len(link)).is_err()
    {
        return Verdict::Drop;
    }
    let Some(family) = skb.family() else { return Verdict::Pass };
    let Some(mut locals) = Scratch::take(&LOCALS) else { return Verdict::Pass };
    let locals = locals.get();
    if !locals.packet.parse(skb, hook, link, family) {
        return Verdict::Pass;
    }
    if hook == Hook::Ingress && dsr::is_wrapped(&locals.packet) {
        match dsr::unwrap(skb, &mut locals.packet) {
            Verdict::Pass => {}
            verdict => return verdict,
        }
    }
    if locals.packet.content == Content::Transport {
        handshake::observe(&locals.packet.key, &locals.packet.segment);
    }
    match (hook, link) {
        (Hook::Ingress, Link::Ethernet) => {
            match offload::arrive(skb, &locals.packet, &mut locals.clock) {
                Arrival::Forwarded(verdict) => return verdict,
                arrival => locals.is_witness = matches!(arrival, Arrival::Witness),
            }
        }
        (Hook::Egress, Link::Ethernet) => locals.ticket = ticket.filter(|_| locals.packet.is_plain),
        (_, Link::Ip) => {}
    }
    match serve(skb, hook, locals) {
        Ok(Verdict::Pass) if link == Link::Ethernet => pass(skb, hook, locals),
        Ok(verdict) => verdict,
        Err(dropped) if dropped.reason() == DropReason::NoEndpoints => {
            deliver::refuse(skb, &locals.packet, &mut locals.refusals)
        }
        Err(_) => Verdict::Drop,
    }
}

/// Shows the offload a witness on its way into the stack, or out of it.
fn pass(skb: Skb, hook: Hook, locals: &mut Locals) -> Verdict {
    let Locals { packet, clock, translation, ticket, is_witness, has_flow, .. } = locals;
    let flow = || has_flow.then_some(&*translation);
    match (hook, *ticket) {
        (Hook::Ingress, _) if *is_witness => offload::witness(skb, packet, flow()),
        (Hook::Egress, Some(ticket)) => offload::judge(skb, ticket, packet, flow(), clock.moment()),
        _ => {}
    }
    Verdict::Pass
}

fn serve(skb: Skb, hook: Hook, locals: &mut Locals) -> Result<Verdict, Dropped> {
    let Locals { packet, translation, quote, .. } = locals;
    let record = match packet.content {
        Content::Transport | Content::Truncated => {
            record::find_or_open(skb, hook, packet, translation)?
        }
        // An error travels as an answer to the quoted packet would.
        Content::IcmpError | Content::IcmpRedirect => {
            quote.parse(skb, packet).and_then(|()| translation.find_rarely(Kernel, &quote.answer))
        }
        // The stack would find its ports, and a listener on a frontend's address would answer.
        Content::Opaque if is_local(&packet.key.dst) => {
            return Err(report::dropped_opaque(&packet.key));
        }
        Content::Opaque => None,
    };
    // Nothing that was wrapped may reach the stack but as a request for a backend here.
    let is_request = || (translation.kind, translation.step) == (FlowKind::Direct, Step::Dnat);
    if hook == Hook::Ingress && packet.was_wrapped && !(record.is_some() && is_request()) {
        let service = Default::default();
        return Err(report::dropped(&packet.key, service, Path::Packet, DropReason::Misdirected));
    }
    locals.has_flow = record.is_some();
    let Some(record) = record else { return Ok(Verdict::Pass) };
    if hook == Hook::Ingress && locals.translation.kind == FlowKind::Wrapped {
        return wrap(skb, record, locals);
    }
    carry(skb, hook, record, locals).map_err(|reason| record::dropped(record, reason))
}

/// Sends a request, or an ICMP error about a reply, to the backend's node as it is.
fn wrap(skb: Skb, record: Record, locals: &mut Locals) -> Result<Verdict, Dropped> {
    let Locals { packet, clock, translation, refusals, .. } = locals;
    match packet.content {
        _ if translation.step != Step::Dnat => return Ok(Verdict::Pass),
        Content::Transport => record::track(packet, record, translation, clock),
        Content::IcmpError => {}
        Content::IcmpRedirect => return Err(record::dropped(record, DropReason::IcmpRedirect)),
        _ => return Err(record::dropped(record, DropReason::Malformed)),
    }
    let dsr::Sent { outcome, room } = dsr::send(skb, packet, translation);
    match outcome.map_err(|reason| record::dropped(record, reason)) {
        Err(dropped) if dropped.reason() == DropReason::TooBig => {
            Ok(deliver::refuse_size(skb, packet, refusals, room))
        }
        outcome => outcome,
    }
}

/// Rewrites and delivers a packet of a flow.
fn carry(skb: Skb, hook: Hook, record: Record, locals: &mut Locals) -> Result<Verdict, DropReason> {
    let Locals { packet, clock, translation, route, quote, .. } = locals;
    if translation.tenure == Tenure::Collided {
        // From the client, this is the reset that would end the backend's other connection.
        let is_reset = translation.step == Step::Dnat && !packet.is_icmp();
        return if is_reset { Err(DropReason::TupleInUse) } else { Ok(Verdict::Pass) };
    }
    if packet.content == Content::Transport {
        record::track(packet, record, translation, clock);
        let mut shortcut = Shortcut::None;
        if hook == Hook::Egress && !translation.is_complete {
            record::masquerade(skb, translation)?;
        } else if hook == Hook::Ingress && deliver::needs_policy(packet, translation) {
            shortcut = Shortcut::ThroughIpsec;
        } else if hook == Hook::Ingress && translation.fast {
            shortcut = Shortcut::find(skb, packet, &translation.to, route);
        }
        // At egress its tuple could be that of another flow, which netfilter has translated.
        if shortcut != Shortcut::None && record::skip_egress(packet, record, translation, clock)? {
            shortcut.mark_translated(skb);
        } else if shortcut == Shortcut::ThroughIpsec {
            record::masquerade(skb, translation)?;
        } else if shortcut == Shortcut::IntoPod {
            shortcut = Shortcut::OutOfDevice;
        }
        let is_direct = hook == Hook::Egress && translation.kind == FlowKind::Direct;
        if is_direct && packet.segment.signal == Signal::SynAck {
            dsr::limit_segments(skb, packet);
        }
        if translation.step.rewrites() {
            rewrite::packet(skb, packet, &translation.to)?;
        }
        if shortcut != Shortcut::None {
            return shortcut.take(skb, packet, route);
        }
    } else if packet.content == Content::Truncated {
        return Err(DropReason::Malformed);
    } else if translation.step.rewrites() && translation.is_complete {
        rewrite::icmp_error(skb, packet, quote, &translation.to)?;
    }
    match hook {
        Hook::Ingress if translation.step == Step::PassReply && translation.origin.index != 0 => {
            deliver::to_gateway(skb, translation.origin)
        }
        Hook::Ingress if packet.was_wrapped => {
            deliver::to_stack_at(skb, packet, translation.origin)
        }
        _ if translation.kind != FlowKind::FromNode => Ok(Verdict::Pass),
        Hook::Egress => deliver::to_backend(skb, packet, &translation.to, route),
        Hook::Ingress => deliver::to_stack_at(skb, packet, translation.origin),
    }
}
