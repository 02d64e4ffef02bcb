//! TCP sockets.

use proxy_common::{
    event::{DropReason, Path},
    net::Protocol,
};

use super::{Call, translatable};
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
    let (to, mut call) = (socket.address(), Call::default());
    if !call.find(&to, Protocol::Tcp) {
        return None;
    }
    let settings = SETTINGS.value()?;
    let client = translatable(socket, &call.selection, &to, settings)?;
    match call.choose(client, settings) {
        Ok(()) => {
            call.bind(socket, socket.store(&TCP_SOCKETS)?, settings);
            Some(Permission::Allow)
        }
        Err(reason @ DropReason::NoEndpoints) => {
            report::dropped(&call.key, call.selection.frontend.service, Path::Socket, reason);
            Some(socket.refuse())
        }
        // A drop is the packet path's to make: the SYN's retry may yet find a backend.
        Err(_) => None,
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
