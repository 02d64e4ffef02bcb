//! UDP sockets. Only unconnected ones are translated: a connected one could not follow a change of
//! backend without an error.

use proxy_common::{
    flow::{Binding, UdpBindings},
    net::{Peer, Protocol},
};

use super::{Call, translatable};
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
    let (to, settings) = (socket.address(), SETTINGS.value()?);
    let (epoch, mut call) = (settings.epoch, Call::default());
    if let Some(state) = socket.stored(&UDP_SOCKETS) {
        // Connecting gives a socket an address, and it then takes answers only from its peer.
        state.uses_packet_path |= socket.is_bound();
        if !state.uses_packet_path
            && let Some(binding) = search(state, |it| it.in_use && it.frontend.is(&to))
        {
            if binding.epoch == epoch
                || (call.find(&to, Protocol::Udp)
                    && call.selection.still_serves(binding.service, &binding.backend))
            {
                binding.epoch = epoch;
                socket.set_address(&binding.backend);
                return Some(());
            }
            binding.in_use = false;
        }
        release_backend(state, &to);
        if state.uses_packet_path {
            return None;
        }
    }
    if !call.find(&to, Protocol::Udp) {
        return None;
    }
    if let Some(client) = translatable(socket, &call.selection, &to, settings)
        && call.choose(client, settings).is_ok()
        && let Some(state) = socket.store(&UDP_SOCKETS)
        && search(state, |it| it.in_use && it.backend.is(&call.selection.backend)).is_none()
        && let Some(free) = search(state, |it| !it.in_use)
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
