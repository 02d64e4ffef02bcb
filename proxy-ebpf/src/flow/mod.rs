//! Finds and tracks the flows of our own table. The table itself, and the state machine, are
//! `proxy_common`'s.

mod table;

use core::time::Duration;

use proxy_common::{
    base::{drop::DropReason, net::Seconds, platform::Shared},
    features::offload::Tracker,
    flow::{
        Flow, FlowKind, Segment, Signal, Step,
        table::{FlowTable, Sweep, Translation},
    },
    node::{Epoch, nat::Path},
};

use crate::{
    kernel::{Clock, Handle, Kernel, Single, Skb, Tick, Timer, global},
    maps::{COLLECTOR, FLOW_CENSUS, SETTINGS},
    parse::{Content, Packet},
    report::{self, Dropped},
};

pub type Record = Handle<Flow>;

/// Beside conntrack the table is mostly empty, and then packets need not look into it.
pub fn has_any() -> bool {
    FLOW_CENSUS.value().is_some_and(|table_stats| table_stats.read(|it| it.flows != 0))
}

pub fn find(skb: Skb, packet: &Packet, translation: &mut Translation) -> Option<Record> {
    let found = translation.find(Kernel, &packet.key);
    // Conntrack knows no flow of the fast path, so its NAT may give another the same tuple.
    found.filter(|_| !(translation.is_fast_request_at_egress() && skb.has_nat()))
}

/// Reports a drop by the client and the frontend of its flow, whichever way the packet went.
pub fn dropped(record: Record, reason: DropReason) -> Dropped {
    record.read(|flow| report::dropped(&flow.original, flow.service, Path::Packet, reason))
}

/// Whether this is a SYN, or the first datagram since the agent changed anything.
pub fn may_be_outdated(packet: &Packet, record: Record, found: &Translation) -> bool {
    packet.may_open_flow()
        && found.step == Step::Dnat
        && packet.content == Content::Transport
        && (packet.segment.signal == Signal::Syn
            || record.read(|flow| flow.epoch) != epoch()
            || has_moved(packet, found))
}

/// Whether another first node has taken over a client that came through this one.
pub fn has_moved(packet: &Packet, found: &Translation) -> bool {
    packet.was_decapsulated && found.kind != FlowKind::Direct
}

pub fn epoch() -> Epoch {
    SETTINGS.value().map_or(Epoch::default(), |settings| settings.view().node.epoch)
}

/// Notes a packet in its flow's state.
pub fn track(packet: &Packet, record: Record, translation: &Translation, clock: &mut Clock) {
    if matches!(translation.step, Step::Dnat | Step::ReverseDnat) {
        observe(record, translation, &packet.segment, clock.now());
    }
}

/// As [`track`], for a packet whose translation has the steps of both hooks.
pub fn track_through(
    packet: &Packet,
    record: Record,
    translation: &Translation,
    clock: &mut Clock,
) {
    let (is_request, now) = (translation.step != Step::ReverseDnat, clock.now());
    translation.update(record, |flow| note(flow, is_request, &packet.segment, now));
}

/// As [`track`], for an offloaded packet, which skips the other stages. Returns false if its flow
/// has ended.
pub fn follow(packet: &Packet, tracker: &Tracker, clock: &mut Clock) -> bool {
    let (Tracker { owner, sees_requests, .. }, now) = (*tracker, clock.now());
    Kernel.record(owner.flow).is_some_and(|record| {
        record.write(|flow| {
            let is_same = flow.token.unlocked() == owner.token;
            if is_same {
                note(flow, sees_requests, &packet.segment, now);
            }
            is_same
        })
    })
}

/// Takes the egress hook's step too, for a packet that egress will leave alone. Returns whether it
/// could.
#[inline(never)]
pub fn skip_egress(
    packet: &Packet,
    record: Record,
    translation: &mut Translation,
    clock: &mut Clock,
) -> Result<bool, DropReason> {
    let is_taken = translation.take_egress_step(record)?;
    if is_taken && translation.step == Step::ReverseDnat {
        observe(record, translation, &packet.segment, clock.now());
    }
    Ok(is_taken)
}

fn observe(record: Record, translation: &Translation, segment: &Segment, now: Seconds) {
    translation.update(record, |flow| note(flow, translation.step == Step::Dnat, segment, now));
}

/// Notes a segment in a flow's state.
pub fn note(flow: &mut Flow, is_request: bool, segment: &Segment, now: Seconds) {
    if !flow.track_usual(step(is_request), segment, now) {
        track_flow(flow, segment, is_request, now.seconds);
    }
}

fn step(is_request: bool) -> Step {
    if is_request { Step::Dnat } else { Step::ReverseDnat }
}

global! {
    fn track_flow(flow: &mut Flow, segment: &Segment, is_request: bool, seconds: u32) {
        flow.track(step(is_request), segment, Seconds::new(seconds));
    }
}

pub fn start_collector() -> Option<()> {
    Timer::start(&COLLECTOR)
}

impl Tick for Sweep {
    fn tick(&mut self) -> Duration {
        FLOW_CENSUS
            .value()
            .map_or(Duration::from_secs(1), |table_stats| self.run(Kernel, table_stats))
    }
}
