//! What happens to a packet at a device.
//!
//! On a node with netfilter, ingress chooses a backend and tags the packet, netfilter translates it,
//! and egress notes that it has passed. [`table`] is for the flows that we translate ourselves.

mod table;

use core::hint::black_box;

use proxy_common::{
    base::{drop::DropReason, net::Protocol},
    catalog::Link,
    choose::Target,
    flow::{Hook, Signal},
    node::nat::Engine,
};
use table::Found;

use crate::{
    deliver::{self, Refusals},
    features::{
        dead_connections, dsr, early_fragments, handshake, least_connections,
        offload::{self, Arrival},
        tag, udp_answers,
    },
    kernel::{Clock, Kernel, Single, Skb, Verdict, global},
    maps::{SETTINGS, scratch},
    marks::Marks,
    open::{self, Opened},
    parse::{Content, Packet, wire},
    report,
};

/// The TC programs' locals, of which each stage borrows its part. Only `clock` and `refusals` last
/// from one packet to the next.
#[repr(C)]
struct Locals {
    packet: Packet,
    clock: Clock,
    refusals: Refusals,
    table: table::Locals,
    /// In a register, this would have the compiler copy the stages between, once for each value.
    wants_sample: bool,
}

scratch!(LOCALS, "locals", Locals);

pub fn ingress(skb: Skb, link: Link) -> Verdict {
    let marks = Marks::take_at_ingress(skb);
    if marks.is_translated() {
        return Verdict::Pass;
    }
    if !restore_clone(skb, marks, wire::link_header_len(link)) {
        report::count(|counters| &mut counters.drops[DropReason::RewriteFailed as usize]);
        return Verdict::Drop;
    }
    tag::remove(skb);
    parse(skb, Hook::Ingress, link, |locals| {
        let Locals { packet, clock, refusals, .. } = locals;
        if dsr::is_encapsulated(packet) {
            match dsr::decap_packet(skb, packet) {
                Verdict::Pass => {}
                verdict => return verdict,
            }
        }
        observe(packet);
        if let Some(verdict) = dead_connections::reset(skb, packet, refusals) {
            return verdict;
        }
        let arrival =
            if link == Link::Ip { Arrival::Stack } else { offload::arrive(skb, packet, clock) };
        if let Arrival::Forwarded(verdict) = arrival {
            return verdict;
        }
        locals.wants_sample = matches!(arrival, Arrival::Sample);
        let verdict = serve(skb, Hook::Ingress, black_box(&mut *locals));
        // A packet has room for one slot's number, and a pending choice comes first.
        let has_room = || Marks::of(skb).pending().is_none();
        if locals.wants_sample && verdict == Verdict::Pass && has_room() {
            offload::take_sample(skb, &locals.packet, locals.table.flow());
        }
        verdict
    })
}

pub fn egress(skb: Skb, link: Link) -> Verdict {
    let marks = Marks::take(skb);
    tag::remove(skb);
    if marks.is_translated() {
        return Verdict::Pass;
    }
    parse(skb, Hook::Egress, link, |locals| {
        let Locals { packet, refusals, .. } = locals;
        observe(packet);
        if let Some(verdict) = dead_connections::reset(skb, packet, refusals) {
            return verdict;
        }
        if packet.content == Content::Transport {
            if packet.key.protocol == Protocol::Sctp && is_refused_init(packet) {
                return deliver::refuse(skb, packet, refusals);
            }
            match (marks.pending(), packet.segment.signal) {
                (Some(slot), _) => tag::note_passed(packet, slot),
                _ if !skb.is_from_node() => {}
                (None, Signal::SynAck | Signal::Reset) => tag::note_answered(packet),
                (None, Signal::Syn | Signal::Datagram) => tag::note_sent(skb, packet),
                _ => {}
            }
        }
        let verdict = serve(skb, Hook::Egress, locals);
        let Locals { packet, clock, table, .. } = locals;
        let is_plain = verdict == Verdict::Pass && link == Link::Ethernet && packet.is_plain;
        if let Some(slot) = marks.sample().filter(|_| is_plain) {
            offload::check_sample(skb, packet, table.flow(), slot, clock.moment().units);
        }
        verdict
    })
}

/// Restores the tag at the veth by which the node reaches a switch. The program on the switch's
/// port has done the rest.
pub fn gateway(skb: Skb) -> Verdict {
    parse(skb, Hook::Ingress, Link::Ethernet, |locals| {
        tag::restore(skb, &locals.packet);
        Verdict::Pass
    })
}

/// Gives a clone that has arrived anew the bytes that it was made for. Returns whether it could.
fn restore_clone(skb: Skb, marks: Marks, network: u32) -> bool {
    match marks.early_fragment() {
        Some(slot) => early_fragments::restore_fragment(skb, network, slot),
        None => !marks.is_tail() || dsr::keep_tail(skb, network).is_ok(),
    }
}

/// Parses a packet for `work`, and passes on whatever cannot belong to a flow.
fn parse(skb: Skb, hook: Hook, link: Link, work: impl FnOnce(&mut Locals) -> Verdict) -> Verdict {
    let Some(family) = skb.family() else { return Verdict::Pass };
    LOCALS.with(|locals| {
        let packet = &mut locals.packet;
        let is_parsed = packet.parse(skb, hook, link, family)
            || ((hook, packet.content) == (Hook::Ingress, Content::EarlyFragment)
                && early_fragments::keep_fragment(skb, packet));
        if is_parsed { work(locals) } else { Verdict::Pass }
    })
}

/// Shows a packet to the features that follow how connections begin and end.
fn observe(packet: &Packet) {
    if packet.content == Content::Transport {
        handshake::observe(&packet.key, &packet.segment);
        udp_answers::observe(&packet.key);
        least_connections::observe(packet);
    }
}

fn serve(skb: Skb, hook: Hook, locals: &mut Locals) -> Verdict {
    let Locals { packet, clock, refusals, table, .. } = locals;
    let outcome = table.find(skb, packet).and_then(|found| {
        let record = match found {
            Found::Flow(record) => Some(record),
            Found::Nothing => None,
            Found::Unknown(port) => match open::open(skb, hook, (packet, clock), port)? {
                Opened::Tagged => return Ok(Verdict::Pass),
                Opened::InTable => table.find_opened(packet),
                Opened::Nothing => None,
            },
        };
        table.apply_flow(skb, hook, record, (packet, clock, refusals))
    });
    match outcome {
        Ok(verdict) => verdict,
        Err(dropped) if dropped.reason() == DropReason::NoEndpoints => {
            deliver::refuse(skb, packet, refusals)
        }
        Err(_) => Verdict::Drop,
    }
}

global! {
    /// SCTP ignores netfilter's ICMP error. So our rules let an INIT for a Service without endpoints
    /// pass untranslated, and it is aborted as it leaves.
    fn is_refused_init(packet: &Packet) -> bool {
        let (key, mut target) = (&packet.key, Target::default());
        packet.segment.signal == Signal::Syn
            && SETTINGS.value().is_some_and(|it| it.view().nat.engine == Engine::Conntrack)
            && target
                .find(
                    Kernel,
                    &key.destination().addr,
                    key.dst_port,
                    key.protocol,
                    Engine::Conntrack,
                )
                .is_ok()
            && target.frontend.admit(|| true).is_err()
    }
}
