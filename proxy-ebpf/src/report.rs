//! Counters and trace events.

use proxy_common::{
    base::{
        drop::DropReason,
        net::{Family, Peer, Protocol},
        platform::{Platform, Shared},
    },
    event::{Counters, EVENT_SLOTS, Event, EventCount, EventScope},
    features::{
        handshake::{Handshake, Micros, Outcome},
        offload::DeclineReason,
    },
    flow::FlowKey,
    node::nat::{Engine, Path},
    service::ServiceId,
};

use crate::{
    kernel::{Kernel, Lookup, Single, Update, precise_time},
    log,
    maps::{CONNECTIONS, COUNTERS, EVENT_COUNTS, EVENTS, SETTINGS, TRACE_UNTIL},
};

/// A drop that has been counted and traced.
#[derive(Clone, Copy)]
pub struct Dropped(DropReason);

impl Dropped {
    pub fn reason(self) -> DropReason {
        self.0
    }
}

pub fn count(counter: impl FnOnce(&mut Counters) -> &mut u64) {
    if let Some(counters) = COUNTERS.value() {
        counters.write(|counters| *counter(counters) += 1);
    }
}

#[derive(Clone, Copy)]
pub enum Served {
    Socket,
    Packet { engine: Engine, masquerade: bool },
}

/// Reports that the client of `key` was given a backend.
#[inline(never)]
pub fn served(key: &FlowKey, service: ServiceId, backend: &Peer, how: Served) {
    if SETTINGS.value().is_some_and(|settings| settings.view().node.count_connections) {
        match CONNECTIONS.find(&service) {
            Some(connections) => _ = connections.fetch_add(1),
            None => _ = CONNECTIONS.current().map(|it| it.add(&service, &1)),
        }
    }
    if log::is_on() {
        log::log_served(key.dst_port.number, backend.port.number);
    }
    trace(EventScope::All, key, service, Path::Socket, |event| {
        event.backend = *backend;
        if let Served::Packet { engine, masquerade } = how {
            (event.path, event.engine, event.masquerade) = (Path::Packet, engine, masquerade);
        }
    });
}

#[inline(never)]
pub fn concluded(handshake: &Handshake, outcome: Outcome, waited: Micros) {
    count(|counters| {
        if outcome == Outcome::Answered {
            counters.handshake_micros += u64::from(waited.micros);
        }
        &mut counters.handshakes[core::hint::black_box(outcome as usize) % 4]
    });
    let scope = if outcome.is_failure() { EventScope::Failures } else { EventScope::All };
    emit(scope, |event| {
        (event.client, event.frontend) = (handshake.client, handshake.frontend);
        (event.backend, event.service) = (handshake.backend, handshake.service);
        (event.path, event.engine) = (handshake.path, handshake.engine);
        (event.masquerade, event.protocol) = (handshake.masquerade, Protocol::Tcp);
        (event.outcome, event.waited) = (outcome, waited);
    });
}

pub fn opened(engine: Engine) {
    count(|counters| &mut counters.flows_opened[engine as usize]);
}

/// Counts a UDP flow that has ended because its backend had gone.
pub fn stale(family: Family) {
    let family = usize::from(family == Family::V6);
    count(|counters| &mut counters.stale_flows[core::hint::black_box(family) % 2]);
}

/// Counts a lease that was not granted.
pub fn declined(decline_reason: DeclineReason) {
    count(|counters| {
        &mut counters.leases_refused
            [core::hint::black_box(decline_reason as usize) % DeclineReason::ALL.len()]
    });
}

pub fn dropped(key: &FlowKey, service: ServiceId, path: Path, reason: DropReason) -> Dropped {
    note_drop(key, service, path, reason, false);
    Dropped(reason)
}

/// Reports the drop of a packet of which only the addresses are known.
pub fn dropped_opaque(key: &FlowKey) -> Dropped {
    note_drop(key, ServiceId::default(), Path::Packet, DropReason::Malformed, true);
    Dropped(DropReason::Malformed)
}

#[inline(never)]
fn note_drop(key: &FlowKey, service: ServiceId, path: Path, reason: DropReason, is_opaque: bool) {
    count(|counters| &mut counters.drops[core::hint::black_box(reason as usize) % 16]);
    if log::is_on() {
        log::log_dropped(key.dst_port.number, reason as u16);
    }
    trace(EventScope::Failures, key, service, path, |event| {
        (event.dropped, event.reason, event.is_opaque) = (true, reason, is_opaque);
    });
}

fn trace(
    scope: EventScope,
    key: &FlowKey,
    service: ServiceId,
    path: Path,
    describe: impl FnOnce(&mut Event),
) {
    emit(scope, |event| {
        (event.client, event.frontend) = (key.source(), key.destination());
        (event.service, event.protocol, event.path) = (service, key.protocol, path);
        describe(event);
    });
}

/// Writes an event while someone wants those of `scope`.
fn emit(scope: EventScope, describe: impl FnOnce(&mut Event)) -> Option<()> {
    let until = *TRACE_UNTIL.find(&(scope as u32))?.view();
    if until.seconds == 0 || until <= Kernel.now() {
        return None;
    }
    let number = EVENT_COUNTS.find(&(EventCount::Written as u32))?.fetch_add(1) + 1;
    let slot = EVENTS.find(&((number % EVENT_SLOTS) as u32))?;
    slot.write(|slot| {
        slot.event = Event::default();
        slot.event.time = precise_time().0;
        describe(&mut slot.event);
    });
    slot.fence();
    slot.write(|slot| slot.number = number);
    Some(())
}
