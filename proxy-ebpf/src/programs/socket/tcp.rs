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
};

use super::{Call, Outcome};
use crate::{
    features::{
        handshake,
        least_connections::{self, uncount_connection},
    },
    kernel::{Kernel, Lookup, Permission, Single, Socket, SocketEvent, Stage, Update},
    maps::{CONNECTED, SETTINGS, TCP_SOCKETS},
    report::Served,
};

pub(super) fn connect(socket: Socket) -> Outcome {
    // A socket may connect again after a failure.
    if let Some(earlier) = socket.stored(&TCP_SOCKETS) {
        earlier.write(|binding| binding.in_use = false);
    }
    let mut call = Call::to(socket, Protocol::Tcp);
    let Some(settings) = call.find().then(|| SETTINGS.value()).flatten() else {
        return Outcome::NoFrontend;
    };
    let outcome = call.choose(socket, &settings.view().node);
    if outcome == Outcome::Chosen {
        let Some(binding) = socket.store(&TCP_SOCKETS) else { return Outcome::PacketPath };
        binding.write(|binding| call.bind(socket, binding));
        call.report_served(Served::Socket);
    }
    outcome
}

pub fn peer_name(socket: Socket) -> Permission {
    if let Some(binding) = socket.stored(&TCP_SOCKETS) {
        binding.read(|binding| binding.in_use.then(|| socket.set_address(&binding.frontend)));
    }
    Permission::Allow
}

/// Follows a translated socket's handshake and state. The packet programs cannot, since a SYN for a
/// dead neighbour never reaches a device.
pub fn follow(event: SocketEvent) -> Option<()> {
    let binding = || event.stored(&TCP_SOCKETS).filter(|binding| binding.view().in_use);
    match event.stage()? {
        Stage::Connecting(seq) => {
            let binding = binding()?;
            if least_connections::is_on() {
                count_load(event, binding.view());
            }
            begin(event, binding.view(), seq)?;
        }
        // For an answer that has met no hook on its way, as a pod's to itself.
        Stage::Connected(seq) => handshake::answered(&binding()?.view().backend.addr, seq),
        Stage::Entering(state) => {
            if !state.phase().is_open()
                && least_connections::is_on()
                && let Some(binding) = binding()
            {
                uncount_connection(&request(event, binding.view()), false);
            }
            match state {
                SocketState::CLOSE => _ = CONNECTED.delete(&event.cookie()),
                _ => CONNECTED.find(&event.cookie())?.write(|it| it.state = state),
            }
        }
    }
    Some(())
}

fn request(event: SocketEvent, Binding { frontend, .. }: &Binding) -> FlowKey {
    let Peer { addr: src, port: src_port, .. } = event.local(frontend.addr.family());
    FlowKey { src, src_port, dst: frontend.addr, dst_port: frontend.port, ..FlowKey::default() }
}

#[inline(never)]
fn count_load(event: SocketEvent, binding: &Binding) {
    if least_connections::count(&request(event, binding), binding.service, &binding.backend) {
        event.announce_states();
    }
}

fn begin(event: SocketEvent, binding: &Binding, seq: Seq) -> Option<()> {
    let Binding { frontend, backend, service, .. } = *binding;
    let client = event.local(backend.addr.family());
    // Conntrack lists a tagged socket's connection.
    let priority = event.priority();
    let is_tagged = Tag::is_in(priority);
    if !is_tagged && handshake::is_counting() && event.announce_states() {
        let (created, state) = (Kernel.now(), SocketState::SYN_SENT);
        let connected = Connected { client, frontend, backend, service, created, state };
        let _ = CONNECTED.add(&event.cookie(), &connected);
    }
    handshake::begin(seq, |it| {
        *it = Handshake { client, frontend, backend, service, last: seq, ..Handshake::default() };
        if is_tagged {
            (it.path, it.engine) = (Path::Packet, Engine::Conntrack);
            it.masquerade = priority & Tag::VERDICT_MASK == Verdict::Masquerade.bits();
        }
    })
}
