//! The flows of our own table: find, rewrite, deliver.
//!
//! The DNAT comes before routing and the SNAT after it, so the host's stack and netfilter see both
//! directions of a flow between the client and the backend.

use proxy_common::{
    base::drop::DropReason,
    flow::{
        FlowKind, Hook, Signal, Step, TupleState,
        table::{SourcePort, Translation},
    },
    node::nat::Path,
};

use crate::{
    choose::is_local,
    deliver::{self, Exit, Refusals},
    features::{dsr, early_fragments, fast_path, least_connections, udp_answers},
    flow::{self, Record},
    kernel::{Clock, Kernel, RouteQuery, Skb, Verdict},
    marks, open,
    parse::{Content, Fragment, Packet, Quote},
    report::{self, Dropped},
    rewrite,
};

pub enum Found {
    Flow(Record),
    /// The packet may need a new flow, which would treat its source port as this says.
    Unknown(SourcePort),
    /// The packet has no flow, and can open none.
    Nothing,
}

#[repr(C)]
pub struct Locals {
    translation: Translation,
    route: RouteQuery,
    quote: Quote,
    /// Whether `translation` is this packet's.
    has_flow: bool,
}

impl Locals {
    pub fn flow(&self) -> Option<&Translation> {
        self.has_flow.then_some(&self.translation)
    }

    pub fn find(&mut self, skb: Skb, packet: &Packet) -> Result<Found, Dropped> {
        let Self { translation, quote, has_flow, .. } = self;
        *has_flow = false;
        let record = match packet.content {
            // The stack would find the packet's ports, and a listener on a frontend's address would
            // answer.
            Content::Opaque if is_local(&packet.key.dst) => {
                return Err(report::dropped_opaque(&packet.key));
            }
            Content::Opaque => return Ok(Found::Nothing),
            // An error travels as an answer to the quoted packet would.
            Content::IcmpError | Content::IcmpRedirect => {
                let quoted = quote.parse(skb, packet);
                let record = quoted.and_then(|()| translation.find_cold(Kernel, &quote.answer));
                return Ok(record.map_or(Found::Nothing, Found::Flow));
            }
            _ if !flow::has_any() => None,
            _ => flow::find(skb, packet, translation),
        };
        let Some(record) = record else { return Ok(Found::Unknown(SourcePort::Kept)) };
        if !flow::may_be_outdated(packet, record, translation) {
            return Ok(Found::Flow(record));
        }
        let port =
            open::supersede_flow(packet, translation).map_err(|why| flow::dropped(record, why))?;
        Ok(port.map_or(Found::Flow(record), Found::Unknown))
    }

    pub fn find_opened(&mut self, packet: &Packet) -> Option<Record> {
        self.translation.find_cold(Kernel, &packet.key)
    }

    /// Rewrites and delivers a packet that has a flow, and passes any other on.
    pub fn apply_flow(
        &mut self,
        skb: Skb,
        hook: Hook,
        record: Option<Record>,
        (packet, clock, refusals): (&Packet, &mut Clock, &mut Refusals),
    ) -> Result<Verdict, Dropped> {
        // A decapsulated packet may reach the stack only as a request for a backend on this node.
        let Translation { kind, step, .. } = &self.translation;
        let is_request = || (*kind, *step) == (FlowKind::Direct, Step::Dnat);
        if hook == Hook::Ingress && packet.was_decapsulated && !(record.is_some() && is_request()) {
            let service = Default::default();
            return Err(report::dropped(
                &packet.key,
                service,
                Path::Packet,
                DropReason::Misdirected,
            ));
        }
        let Some(record) = record else { return Ok(Verdict::Pass) };
        self.has_flow = true;
        if packet.content == Content::Transport && least_connections::is_end(packet) {
            least_connections::uncount_connection(&record.view().original, false);
        }
        let is_first_fragment = hook == Hook::Ingress && packet.fragment == Fragment::First;
        if is_first_fragment && self.translation.kind != FlowKind::NullBinding {
            early_fragments::repeat_fragments(skb, packet);
        }
        if hook == Hook::Ingress && self.translation.kind == FlowKind::Encapsulated {
            return dsr::send_encapsulated(
                skb,
                record,
                &self.translation,
                (packet, clock, refusals),
            );
        }
        translate(skb, hook, record, self, (packet, clock))
            .map_err(|reason| flow::dropped(record, reason))
    }
}

/// Rewrites and delivers a packet of a flow.
fn translate(
    skb: Skb,
    hook: Hook,
    record: Record,
    Locals { translation, route, quote, .. }: &mut Locals,
    (packet, clock): (&Packet, &mut Clock),
) -> Result<Verdict, DropReason> {
    if translation.tuple_state == TupleState::Collided {
        // From the client, this is the reset that would end the backend's other connection.
        let is_reset = translation.step == Step::Dnat && !packet.is_icmp();
        return if is_reset { Err(DropReason::TupleInUse) } else { Ok(Verdict::Pass) };
    }
    if packet.content == Content::Transport {
        flow::track(packet, record, translation, clock);
        let (mut exit, mut needs_policy) = (None, false);
        if hook == Hook::Egress && !translation.is_complete {
            open::masquerade_flow(skb, translation)?;
        } else if hook == Hook::Ingress && deliver::needs_policy(packet, translation) {
            needs_policy = true;
        } else if hook == Hook::Ingress && translation.fast {
            exit = fast_path::find_exit(skb, packet, &translation.to, route);
        }
        // At egress the packet's tuple could be that of another flow, which netfilter has
        // translated.
        if (needs_policy || exit.is_some())
            && flow::skip_egress(packet, record, translation, clock)?
        {
            if exit.is_some_and(|exit| exit != Exit::IntoPod) {
                marks::set_translated(skb);
            }
        } else if needs_policy {
            open::masquerade_flow(skb, translation)?;
        } else {
            exit = exit.map(Exit::through_device);
        }
        let is_direct = hook == Hook::Egress && translation.kind == FlowKind::Direct;
        if is_direct && packet.segment.signal == Signal::SynAck {
            dsr::limit_segments(skb, packet);
        }
        if translation.step.rewrites() {
            rewrite::packet(skb, packet, &translation.to)?;
            udp_answers::observe(&translation.to);
        }
        if needs_policy {
            return deliver::through_stack(skb, packet);
        } else if let Some(exit) = exit {
            return fast_path::forward(skb, packet, exit, route);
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
        Hook::Ingress if packet.was_decapsulated => {
            deliver::to_stack_at(skb, packet, translation.origin)
        }
        _ if translation.kind != FlowKind::FromNode => Ok(Verdict::Pass),
        Hook::Egress => deliver::to_backend(skb, packet, &translation.to, route),
        Hook::Ingress => deliver::to_stack_at(skb, packet, translation.origin),
    }
}
