//! Counters and trace events.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{
    event::{Counters, DropReason, Event, Path},
    flow::FlowKey,
    node::Settings,
    service::ServiceId,
};

use crate::{
    kernel::{self, Lookup, Single},
    log,
    maps::{CONNECTIONS, COUNTERS, EVENTS, TRACE_UNTIL},
    select::Selection,
};

#[inline(always)]
pub fn count(counter: impl FnOnce(&mut Counters) -> &mut u64) {
    if let Some(counters) = COUNTERS.value() {
        *counter(counters) += 1;
    }
}

/// Reports that the client of `key` was given a backend.
#[inline(always)]
pub fn served(key: &FlowKey, selection: &Selection, path: Path, settings: &Settings) {
    let service = selection.frontend.service;
    if settings.count_connections {
        match CONNECTIONS.find(&service) {
            Some(connections) => _ = kernel::increment(connections),
            None => _ = CONNECTIONS.insert(service, 1, BPF_NOEXIST.into()),
        }
    }
    if log::is_on() {
        log::log_served(key.dst_port.number, selection.backend.port.number);
    }
    trace(key, service, path, |event| {
        (event.backend, event.masquerade) = (selection.backend, selection.masquerade);
    });
}

#[inline(always)]
pub fn dropped(key: &FlowKey, service: ServiceId, path: Path, reason: DropReason) {
    count(|counters| &mut counters.drops[core::hint::black_box(reason as usize) % 16]);
    if log::is_on() {
        log::log_dropped(key.dst_port.number, reason as u8);
    }
    trace(key, service, path, |event| (event.dropped, event.reason) = (true, reason));
}

#[inline(always)]
fn trace(key: &FlowKey, service: ServiceId, path: Path, describe: impl FnOnce(&mut Event)) {
    if !TRACE_UNTIL.value().is_some_and(|until| until.seconds != 0 && *until > kernel::now()) {
        return;
    }
    let Some(mut entry) = EVENTS.reserve(0) else {
        return count(|counters| &mut counters.events_lost);
    };
    let event = entry.write(Event::default());
    (event.client, event.frontend) = (key.source(), key.destination());
    (event.service, event.protocol, event.path) = (service, key.protocol, path);
    describe(event);
    entry.submit(0);
}
