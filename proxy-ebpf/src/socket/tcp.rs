//! TCP sockets.

use proxy_common::{
    event::{DropReason, Path},
    net::Protocol,
};

use super::{Call, Choice};
use crate::{
    kernel::{Permission, Single, Socket},
    maps::{SETTINGS, TCP_SOCKETS},
    report,
};

#[inline(always)]
pub fn connect(socket: Socket) -> Permission {
    // A socket may connect again after a failure.
    if let Some(earlier) = socket.stored(&TCP_SOCKETS) {
        earlier.in_use = false;
    }
    translate(socket).unwrap_or(Permission::Allow)
}

#[inline(always)]
fn translate(socket: Socket) -> Option<Permission> {
    let mut call = Call::to(socket, Protocol::Tcp);
    if !call.find() {
        return None;
    }
    let settings = SETTINGS.value()?;
    match call.choose(socket, settings) {
        Choice::Made => {
            call.bind(socket, socket.store(&TCP_SOCKETS)?, settings);
            Some(Permission::Allow)
        }
        Choice::NoEndpoints => {
            let service = call.selection.frontend.service;
            report::dropped(&call.key(), service, Path::Socket, DropReason::NoEndpoints);
            Some(socket.refuse())
        }
        Choice::PacketPath => None,
    }
}

#[inline(always)]
pub fn peer_name(socket: Socket) -> Permission {
    if let Some(binding) = socket.stored(&TCP_SOCKETS)
        && binding.in_use
    {
        socket.set_address(&binding.frontend);
    }
    Permission::Allow
}
