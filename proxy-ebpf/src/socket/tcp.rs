//! TCP sockets.

use proxy_common::{net::Protocol, platform::Shared};

use super::{Call, Outcome};
use crate::{
    kernel::{Permission, Single, Socket},
    maps::{SETTINGS, TCP_SOCKETS},
};

pub fn connect(socket: Socket) -> Permission {
    // A socket may connect again after a failure.
    if let Some(earlier) = socket.stored(&TCP_SOCKETS) {
        earlier.write(|binding| binding.in_use = false);
    }
    translate(socket).unwrap_or(Permission::Allow)
}

fn translate(socket: Socket) -> Option<Permission> {
    let mut call = Call::to(socket, Protocol::Tcp);
    if !call.find() {
        return None;
    }
    match call.choose(socket, SETTINGS.value()?.view()) {
        Outcome::Chosen => {
            socket.store(&TCP_SOCKETS)?.write(|binding| call.bind(socket, binding));
            call.report_served();
            Some(Permission::Allow)
        }
        Outcome::Refused => Some(socket.refuse()),
        Outcome::PacketPath => None,
    }
}

pub fn peer_name(socket: Socket) -> Permission {
    if let Some(binding) = socket.stored(&TCP_SOCKETS) {
        binding.read(|binding| binding.in_use.then(|| socket.set_address(&binding.frontend)));
    }
    Permission::Allow
}
