//! TCP sockets.

use proxy_common::{
    base::{
        net::{Peer, Protocol},
        platform::{Platform, Shared},
    },
    features::{
        handshake::Handshake,
        socket::{Binding, Connected, SocketState},
        tag::{Tag, Verdict},
    },
    flow::{FlowKey, Seq},
    node::nat::{Engine, Path},
    service::ServiceId,
};

use super::{Call, Outcome, slots::Slot};
use crate::{
    features::{
        handshake,
        least_connections::{self, uncount_connection},
    },
    kernel::{Handle, Kernel, Lookup, Permission, Single, Socket, SocketEvent, Stage, Update},
    maps::{CONNECTED, SETTINGS, TCP_SOCKETS},
    report::Served,
};

pub(super) fn connect(socket: Socket) -> Outcome {
    // A socket may connect again after a failure.
    if let Some(earlier) = Slot::of(socket.cookie()) {
        earlier.free();
    } else if let Some(earlier) = socket.stored(&TCP_SOCKETS) {
        earlier.write(|binding| binding.in_use = false);
    }
    let mut call = Call::to(socket, Protocol::Tcp);
    let Some(settings) = call.find().then(|| SETTINGS.value()).flatten() else {
        return Outcome::NoFrontend;
    };
    let outcome = call.choose(socket, &settings.view().node);
    if outcome == Outcome::Chosen {
        let Some(()) = remember(socket, &call) else { return Outcome::PacketPath };
        socket.set_address(&call.choice.backend);
        call.report_served(Served::Socket);
    }
    outcome
}

fn remember(socket: Socket, call: &Call) -> Option<()> {
    match Slot::claim(socket.cookie()) {
        Some(slot) => slot.connection.write(|it| {
            (it.frontend, it.backend) = (call.to, call.choice.backend);
            it.service = call.target.frontend.service;
        }),
        None => socket.store(&TCP_SOCKETS)?.write(|binding| call.record(binding)),
    }
    Some(())
}

/// What [`remember`] has left, in either place.
#[derive(Clone, Copy)]
struct Translated {
    frontend: Handle<Peer>,
    backend: Handle<Peer>,
    service: ServiceId,
}

impl Translated {
    fn find(slot: Option<Slot>, stored: impl Fn() -> Option<Handle<Binding>>) -> Option<Self> {
        let (frontend, backend, service) = match slot {
            Some(Slot { connection: it, .. }) => {
                (it.field(|it| &it.frontend), it.field(|it| &it.backend), it.view().service)
            }
            None => {
                let it = stored().filter(|it| it.view().in_use)?;
                (it.field(|it| &it.frontend), it.field(|it| &it.backend), it.view().service)
            }
        };
        Some(Self { frontend, backend, service })
    }
}

pub fn peer_name(socket: Socket) -> Permission {
    let slot = Slot::of(socket.cookie());
    if let Some(translated) = Translated::find(slot, || socket.stored(&TCP_SOCKETS)) {
        socket.set_address(translated.frontend.view());
    }
    Permission::Allow
}

/// Follows a translated socket's handshake and state. The packet programs cannot, since a SYN for a
/// dead neighbour never reaches a device.
pub fn follow(event: SocketEvent) -> Option<()> {
    let stage = event.stage()?;
    let slot = Slot::of(event.cookie());
    let translated = || Translated::find(slot, || event.stored(&TCP_SOCKETS));
    match stage {
        Stage::Connecting(seq) => {
            let translated = translated()?;
            if least_connections::is_on() {
                count_load(event, translated.backend.view(), translated.service);
            }
            begin(event, translated, slot, seq)?;
        }
        // For an answer that has met no hook on its way, as a pod's to itself.
        Stage::Connected(seq) => handshake::answered(&translated()?.backend.view().addr, seq),
        Stage::Entering(state) => {
            if !state.phase().is_open()
                && least_connections::is_on()
                && let Some(translated) = translated()
            {
                uncount_load(event, translated.backend.view());
            }
            match (slot, state) {
                (Some(slot), SocketState::CLOSE) => slot.free(),
                (None, SocketState::CLOSE) => _ = CONNECTED.delete(&event.cookie()),
                // A socket that connects again says so before it has its source.
                (_, SocketState::SYN_SENT) => {}
                (Some(slot), _) => slot.connection.write(|it| it.state = state),
                (None, _) => CONNECTED.find(&event.cookie())?.write(|it| it.state = state),
            }
        }
    }
    Some(())
}

/// The socket's own tuple. Sockets to one frontend may share a port if their backends differ.
fn request(event: SocketEvent, backend: &Peer) -> FlowKey {
    let Peer { addr: src, port: src_port, .. } = event.local(backend.addr.family());
    let Peer { addr: dst, port: dst_port, .. } = event.remote(backend.addr.family());
    FlowKey { src, src_port, dst, dst_port, ..FlowKey::default() }
}

#[inline(never)]
fn count_load(event: SocketEvent, backend: &Peer, service: ServiceId) {
    if least_connections::count(&request(event, backend), service, backend) {
        event.announce_states();
    }
}

#[inline(never)]
fn uncount_load(event: SocketEvent, backend: &Peer) {
    uncount_connection(&request(event, backend), false);
}

fn begin(event: SocketEvent, translated: Translated, slot: Option<Slot>, seq: Seq) -> Option<()> {
    let Translated { frontend, backend, service } = translated;
    let (frontend, backend) = (frontend.view(), backend.view());
    let client = event.local(backend.addr.family());
    // Conntrack lists a tagged socket's connection.
    let priority = event.priority();
    let is_tagged = slot.is_none() && Tag::is_in(priority);
    if !is_tagged && event.announce_states() {
        let state = SocketState::SYN_SENT;
        if let Some(slot) = slot {
            slot.connection.write(|it| (it.client, it.state) = (client, state));
        } else {
            let (frontend, backend, created) = (*frontend, *backend, Kernel.now());
            let connected = Connected { client, frontend, backend, service, created, state };
            let _ = CONNECTED.add(&event.cookie(), &connected);
        }
    }
    handshake::begin(seq, |it| {
        *it = Handshake { client, service, last: seq, ..Handshake::default() };
        (it.frontend, it.backend) = (*frontend, *backend);
        if is_tagged {
            (it.path, it.engine) = (Path::Packet, Engine::Conntrack);
            it.masquerade = priority & Tag::VERDICT_MASK == Verdict::Masquerade.bits();
        }
    })
}
