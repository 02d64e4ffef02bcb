//! UDP sockets. Only unconnected ones are translated: a connected one could not follow a change of
//! backend without an error. The exception is a pod that has no packet programs.

use proxy_common::{
    base::{
        net::{Peer, Protocol},
        platform::Shared,
    },
    features::socket::{Binding, UdpBindings},
    node::Epoch,
};

use super::{Call, Outcome, node};
use crate::{
    features::{
        absence,
        udp_answers::{self, number_of_socket},
    },
    kernel::{Kernel, Permission, Single, Socket},
    maps::{SETTINGS, UDP_SOCKETS},
    report::Served,
};

pub(super) fn connect(socket: Socket) -> Outcome {
    let is_translated =
        absence::lacks_packet_programs(socket) && translate(socket) == Outcome::Chosen;
    if !is_translated && let Some(state) = socket.stored(&UDP_SOCKETS) {
        state.write(|state| {
            release_backend(state, &socket.address());
            // From now on the socket takes answers only from its peer.
            state.uses_packet_path = true;
        });
    }
    if is_translated { Outcome::Chosen } else { Outcome::PacketPath }
}

pub fn send(socket: Socket) -> Permission {
    if socket.protocol() == Some(Protocol::Udp) && translate(socket) == Outcome::PacketPath {
        node::note_datagram(socket);
    }
    Permission::Allow
}

pub fn receive(socket: Socket) -> Permission {
    if let Some(state) = socket.stored(&UDP_SOCKETS) {
        let from = socket.address();
        udp_answers::answered(number_of_socket(socket.cookie()), &from.addr);
        state.write(|state| {
            let binding = search(state, |binding| binding.in_use && binding.backend.is(&from));
            binding.map(|binding| socket.set_address(&binding.frontend))
        });
    }
    Permission::Allow
}

fn translate(socket: Socket) -> Outcome {
    let Some(settings) = SETTINGS.value() else { return Outcome::NoFrontend };
    let mut call = Call::to(socket, Protocol::Udp);
    let epoch = settings.view().node.epoch;
    let earlier = (socket.stored(&UDP_SOCKETS))
        .and_then(|state| state.write(|state| follow_earlier(state, &mut call, epoch)));
    if earlier == Some(Outcome::Chosen) {
        socket.set_address(&call.choice.backend);
        return Outcome::Chosen;
    }
    if !call.find() {
        return Outcome::NoFrontend;
    }
    if earlier.is_none()
        && call.choose(socket, &settings.view().node) == Outcome::Chosen
        && let Some(state) = socket.store(&UDP_SOCKETS)
        && state.write(|state| bind(socket, state, &call, epoch)).is_some()
    {
        call.report_served(Served::Socket);
        let (number, service) = (number_of_socket(socket.cookie()), call.target.frontend.service);
        call.report(|key| udp_answers::expect(number, key, service, &call.choice.backend));
        return Outcome::Chosen;
    }
    // The packet path may choose a backend that this socket is bound to, and would then claim all
    // of its answers. It can tell them apart only if it sees every flow of the socket.
    if let Some(state) = socket.stored(&UDP_SOCKETS) {
        state.write(|state| state.uses_packet_path = true);
    }
    Outcome::PacketPath
}

fn bind(socket: Socket, state: &mut UdpBindings, call: &Call, epoch: Epoch) -> Option<()> {
    let free = room_for(state, &call.choice.backend)?;
    free.epoch = epoch;
    call.record(free);
    socket.set_address(&call.choice.backend);
    Some(())
}

/// What becomes of this call, if the socket's earlier ones settle that.
#[inline(never)]
fn follow_earlier(state: &mut UdpBindings, call: &mut Call, epoch: Epoch) -> Option<Outcome> {
    if let Some(binding) = binding_for(state, call, epoch) {
        call.choice.backend = binding.backend;
        return Some(Outcome::Chosen);
    }
    release_backend(state, &call.to);
    state.uses_packet_path.then_some(Outcome::PacketPath)
}

/// The binding for the call's frontend, as long as its backend is serving.
fn binding_for<'a>(
    state: &'a mut UdpBindings,
    call: &mut Call,
    epoch: Epoch,
) -> Option<&'a Binding> {
    let usable = !state.uses_packet_path && !absence::has_successor();
    let binding = search(state, |it| it.in_use & it.frontend.is(&call.to)).filter(|_| usable)?;
    if binding.epoch != epoch {
        binding.in_use =
            call.find() && call.target.still_serves(Kernel, binding.service, binding.backend);
        binding.epoch = epoch;
    }
    binding.in_use.then_some(binding)
}

/// A free binding, unless another frontend has this backend: their answers would look alike.
fn room_for<'a>(state: &'a mut UdpBindings, backend: &Peer) -> Option<&'a mut Binding> {
    let taken = search(state, |it| it.in_use & it.backend.is(backend)).is_some();
    search(state, |it| !it.in_use).filter(|_| !taken)
}

/// The socket addresses `peer` directly, so what comes from there must no longer be renamed.
fn release_backend(state: &mut UdpBindings, peer: &Peer) {
    if let Some(binding) = search(state, |it| it.in_use && it.backend.is(peer)) {
        binding.in_use = false;
        state.uses_packet_path = true;
    }
}

fn search(state: &mut UdpBindings, test: impl Fn(&Binding) -> bool) -> Option<&mut Binding> {
    state.bindings.iter_mut().find(|binding| test(binding))
}
