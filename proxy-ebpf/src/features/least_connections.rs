//! Counts the open connections of the backends that have a [`LOADS`] entry.

use core::hint::black_box;

use proxy_common::{
    base::net::{Peer, Protocol},
    flow::{Connection, FlowKey, Hook, Signal},
    service::{EndpointKey, ServiceId},
};

use crate::{
    kernel::{Lookup, Single, Update, global},
    maps::{COUNTED, LOADS, SETTINGS},
    parse::Packet,
};

pub fn is_on() -> bool {
    SETTINGS.value().is_some_and(|it| it.view().switches.counts_load)
}

/// Counts a new connection of the packet path.
pub fn opened(request: &FlowKey, service: ServiceId, backend: &Peer) {
    // The node's own sockets have no port yet when they are tagged, and are counted as they connect.
    if is_on() && request.src_port.number != 0 {
        count(request, service, backend);
    }
}

/// Returns whether the connection is counted.
pub fn count(request: &FlowKey, service: ServiceId, backend: &Peer) -> bool {
    let add = || count_connection(request, service.id, backend);
    add().is_some_and(|is_new| {
        is_new || {
            // An earlier connection with this tuple has ended unseen.
            uncount_connection(request, false);
            add() == Some(true)
        }
    })
}

global! {
    /// `None` if the backend's connections are not counted, and false if this one has a record.
    fn count_connection(request: &FlowKey, service: u64, backend: &Peer) -> Option<bool> {
        let key = EndpointKey { service: ServiceId { id: service }, backend: *backend };
        let load = LOADS.find(&key)?;
        let added = COUNTED.current()?.add(&Connection::of(request), &key);
        Some(added.map(|()| load.field(|it| &it.opened).fetch_add(1)).is_ok())
    }
}

/// Whether a packet may end a counted connection. As in IPVS, the first FIN does.
pub fn is_end(packet: &Packet) -> bool {
    matches!(packet.segment.signal, Signal::Fin | Signal::Reset)
        && packet.key.protocol == Protocol::Tcp
        && is_on()
}

/// A client's packet has the frontend's address as it arrives, and a backend's as it leaves.
pub fn observe(packet: &Packet) {
    if is_end(packet) {
        uncount_connection(&packet.key, packet.key.hook == Hook::Egress);
    }
}

global! {
    pub fn uncount_connection(packet: &FlowKey, is_answer: bool) {
        let connection = match black_box(is_answer) {
            true => Connection { client: packet.destination(), server: packet.source() },
            false => Connection::of(packet),
        };
        let Some(counted) = COUNTED.current() else { return };
        let Some(key) = counted.find(&connection) else { return };
        // Of two processors, only the one that deletes the record counts.
        if let Some(load) = LOADS.find(key.view()).filter(|_| counted.delete(&connection)) {
            load.field(|it| &it.closed).fetch_add(1);
        }
    }
}
