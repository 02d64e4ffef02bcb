//! From a packet to its flow. The table itself, and the state machine, are `proxy_common`'s.

mod conntrack;
mod direct;
#[allow(unsafe_code, reason = "a global function needs a symbol, and takes pointers")]
mod global;
mod need;
mod open;
mod table;

use core::time::Duration;

pub use global::masquerade;
use proxy_common::{
    base::{
        drop::DropReason,
        net::Protocol,
        platform::{Platform, Shared},
    },
    choose::Target,
    features::offload::Tracker,
    flow::{
        Flow, FlowKind, Hook, Signal, Step, Succession, Tenure,
        table::{self as flows, FlowTable, SourcePort, Sweep, Translation},
    },
    node::{Epoch, nat::Path},
};

use crate::{
    choose::is_local,
    kernel::{Clock, Handle, Kernel, Single, Skb, Tick, Timer},
    maps::{COLLECTOR, FLOW_CENSUS, SETTINGS},
    parse::{Content, Packet},
    report::{self, Dropped},
};

pub type Record = Handle<Flow>;

/// The flow that a packet belongs to, after opening one if it needs that. Conntrack's flows are
/// `None`, like any packet that we leave alone.
pub fn find_or_open(
    skb: Skb,
    hook: Hook,
    packet: &Packet,
    translation: &mut Translation,
) -> Result<Option<Record>, Dropped> {
    let found = translation.find(Kernel, &packet.key);
    // Conntrack knows no flow of the fast path, so its NAT may give another the same tuple.
    let found = found.filter(|_| !(translation.is_fast_request_at_egress() && skb.has_nat()));
    // Mid-stream packets without a flow may belong to one that netfilter translates.
    let is_first = matches!(packet.segment.signal, Signal::Syn | Signal::Datagram);
    if !is_first && (found.is_some() || !direct::may_resume(hook, packet)) {
        return Ok(found);
    }
    let port = match found {
        None => SourcePort::Kept,
        Some(record) if may_be_outdated(packet, record, translation) => {
            match global::supersede(packet, translation).map_err(|why| dropped(record, why))? {
                Some(port) => port,
                None => return Ok(found),
            }
        }
        Some(_) => return Ok(found),
    };
    let is_open = match hook == Hook::Ingress && (packet.was_wrapped || !is_first) {
        true => direct::open(skb, packet, port)?,
        false => open::open(skb, hook, packet, port)?,
    };
    Ok(if is_open { translation.find_rarely(Kernel, &packet.key) } else { None })
}

/// Reports a drop by the client and the frontend of its flow, whichever way the packet went.
pub fn dropped(record: Record, reason: DropReason) -> Dropped {
    record.read(|flow| report::dropped(&flow.original, flow.service, Path::Packet, reason))
}

/// Whether this is a SYN, or the first datagram since the agent changed anything.
pub fn may_be_outdated(packet: &Packet, record: Record, found: &Translation) -> bool {
    found.step == Step::Dnat
        && packet.content == Content::Transport
        && (packet.segment.signal == Signal::Syn
            || record.read(|flow| flow.epoch) != epoch()
            || has_moved(packet, found))
}

/// Whether another first node has taken over a client that came through this one.
fn has_moved(packet: &Packet, found: &Translation) -> bool {
    packet.was_wrapped && found.kind != FlowKind::Direct
}

pub fn epoch() -> Epoch {
    SETTINGS.value().map_or(Epoch::default(), |settings| settings.view().epoch)
}

/// The work of [`global::supersede`].
fn reconsider(
    packet: &Packet,
    found: &Translation,
    target: &mut Target,
) -> Result<Option<SourcePort>, DropReason> {
    let (epoch, now) = (epoch(), Kernel.now());
    if let Some(record) = Kernel.record(found.owner.flow) {
        let succession = match packet.segment.signal {
            _ if has_moved(packet, found) => Succession::Ends,
            Signal::Syn => record.read(|flow| flow.succession(&packet.segment, now)),
            _ => Succession::StaysIfServed,
        };
        if succession == Succession::Stays
            || (succession == Succession::StaysIfServed && is_served(record, packet, target))
        {
            found.update(record, |flow| flow.epoch = epoch);
            return Ok(None);
        }
    }
    if flows::supersede(Kernel, found.owner)? && packet.key.protocol == Protocol::Udp {
        report::stale(packet.family);
    }
    Ok(Some(if found.tenure == Tenure::Collided { SourcePort::Replaced } else { SourcePort::Kept }))
}

/// Whether the flow's backend still serves its frontend, and its SNAT address is still the node's.
#[inline(never)]
fn is_served(record: Record, packet: &Packet, target: &mut Target) -> bool {
    record.read(|flow| {
        let Flow { original, translated, .. } = flow;
        if packet.was_wrapped {
            return direct::has_backend(flow);
        }
        flow.kind == FlowKind::NullBinding
            || (target.find(Kernel, &original.dst, original.dst_port, original.protocol).is_ok()
                && target.still_serves(Kernel, flow.service, translated.destination())
                && flow.snat_address().is_none_or(is_local)
                && (flow.kind != FlowKind::Wrapped || direct::has_home(flow)))
    })
}

/// Notes a packet in its flow's state.
pub fn track(packet: &Packet, record: Record, translation: &Translation, clock: &mut Clock) {
    if matches!(translation.step, Step::Dnat | Step::ReverseDnat) {
        global::observe(record, translation, &packet.segment, clock.now());
    }
}

/// The same for a packet whose translation has the steps of both hooks.
pub fn track_through(
    packet: &Packet,
    record: Record,
    translation: &Translation,
    clock: &mut Clock,
) {
    let (is_request, now) = (translation.step != Step::ReverseDnat, clock.now());
    translation.update(record, |flow| global::note(flow, is_request, &packet.segment, now));
}

/// The same for a packet that skips the other stages. Returns false if its flow has ended.
pub fn follow(packet: &Packet, tracker: &Tracker, clock: &mut Clock) -> bool {
    let (Tracker { owner, sees_requests, .. }, now) = (*tracker, clock.now());
    Kernel.record(owner.flow).is_some_and(|record| {
        record.write(|flow| {
            let is_same = flow.token.unlocked() == owner.token;
            if is_same {
                global::note(flow, sees_requests, &packet.segment, now);
            }
            is_same
        })
    })
}

/// Takes the egress hook's step too, for a packet that it will leave alone. Returns whether it could.
#[inline(never)]
pub fn skip_egress(
    packet: &Packet,
    record: Record,
    translation: &mut Translation,
    clock: &mut Clock,
) -> Result<bool, DropReason> {
    let is_taken = translation.take_egress_step(record)?;
    if is_taken && translation.step == Step::ReverseDnat {
        global::observe(record, translation, &packet.segment, clock.now());
    }
    Ok(is_taken)
}

pub fn start_collector() -> Option<()> {
    Timer::start(&COLLECTOR)
}

impl Tick for Sweep {
    fn tick(&mut self) -> Duration {
        FLOW_CENSUS.value().map_or(Duration::from_secs(1), |census| self.run(Kernel, census))
    }
}
