//! UDP sockets. Only unconnected ones are translated: a connected one could not follow a change of
//! backend without an error.

use proxy_common::{
    net::{Peer, Protocol},
    node::Epoch,
    socket::{Binding, UdpBindings},
};

use super::{Call, Choice};
use crate::{
    kernel::{Permission, Single, Socket},
    maps::{SETTINGS, UDP_SOCKETS},
};

#[inline(always)]
pub fn connect(socket: Socket) -> Permission {
    if let Some(state) = socket.stored(&UDP_SOCKETS) {
        release_backend(state, &socket.address());
    }
    Permission::Allow
}

#[inline(always)]
pub fn send(socket: Socket) -> Permission {
    if socket.protocol() == Some(Protocol::Udp) {
        translate(socket);
    }
    Permission::Allow
}

#[inline(always)]
pub fn receive(socket: Socket) -> Permission {
    if let Some(state) = socket.stored(&UDP_SOCKETS) {
        let from = socket.address();
        if let Some(binding) = search(state, |binding| binding.in_use && binding.backend.is(&from))
        {
            socket.set_address(&binding.frontend);
        }
    }
    Permission::Allow
}

#[inline(always)]
fn translate(socket: Socket) -> Option<()> {
    let (settings, mut call) = (SETTINGS.value()?, Call::to(socket, Protocol::Udp));
    let epoch = settings.epoch;
    if let Some(state) = socket.stored(&UDP_SOCKETS) {
        // Connecting gives a socket an address, and it then takes answers only from its peer.
        state.uses_packet_path |= socket.is_bound();
        if let Some(binding) = binding_for(state, &mut call, epoch) {
            socket.set_address(&binding.backend);
            return Some(());
        }
        release_backend(state, &call.to);
        if state.uses_packet_path {
            return None;
        }
    }
    if !call.find() {
        return None;
    }
    if call.choose(socket, settings) == Choice::Made
        && let Some(state) = socket.store(&UDP_SOCKETS)
        && let Some(free) = room_for(state, &call.selection.backend)
    {
        free.epoch = epoch;
        call.bind(socket, free, settings);
        return Some(());
    }
    // The packet path may choose a backend that this socket is bound to, and would then claim all
    // of its answers. It can tell them apart only if it sees every flow of the socket.
    socket.stored(&UDP_SOCKETS)?.uses_packet_path = true;
    None
}

/// The binding for the call's frontend, as long as its backend is serving.
#[inline(always)]
fn binding_for<'a>(
    state: &'a mut UdpBindings,
    call: &mut Call,
    epoch: Epoch,
) -> Option<&'a Binding> {
    let usable = !state.uses_packet_path;
    let binding = search(state, |it| it.in_use & it.frontend.is(&call.to)).filter(|_| usable)?;
    if binding.epoch != epoch {
        binding.in_use =
            call.find() && call.selection.still_serves(binding.service, &binding.backend);
        binding.epoch = epoch;
    }
    binding.in_use.then_some(binding)
}

/// A free binding, unless another frontend has this backend: their answers would look alike.
#[inline(always)]
fn room_for<'a>(state: &'a mut UdpBindings, backend: &Peer) -> Option<&'a mut Binding> {
    let taken = search(state, |it| it.in_use & it.backend.is(backend)).is_some();
    search(state, |it| !it.in_use).filter(|_| !taken)
}

/// The socket addresses `peer` directly, so what comes from there must no longer be renamed.
#[inline(always)]
fn release_backend(state: &mut UdpBindings, peer: &Peer) {
    if let Some(binding) = search(state, |it| it.in_use && it.backend.is(peer)) {
        binding.in_use = false;
        state.uses_packet_path = true;
    }
}

#[inline(always)]
fn search(state: &mut UdpBindings, test: impl Fn(&Binding) -> bool) -> Option<&mut Binding> {
    state.bindings.iter_mut().find(|binding| test(binding))
}
