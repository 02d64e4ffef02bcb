//! The socket path: a call's address is translated once, and its packets need no rewriting.
//!
//! A socket is translated only if nobody can tell. Anything else goes on unchanged, and the packet
//! path serves it.

mod tcp;
mod udp;

use proxy_common::{
    event::{DropReason, Path},
    flow::{Binding, FlowKey},
    net::{Addr, Peer, Port, Protocol},
    node::Settings,
    service::{Client, FrontendKind},
};
pub use tcp::peer_name;
pub use udp::{receive, send};

use crate::{
    kernel::{self, Permission, Socket},
    report,
    select::Selection,
};

#[inline(always)]
pub fn connect(socket: Socket) -> Permission {
    match socket.protocol() {
        Some(Protocol::Tcp) => tcp::connect(socket),
        Some(Protocol::Udp) => udp::connect(socket),
        _ => Permission::Allow,
    }
}

/// What kind of client the socket is, if it may be translated for the frontend that was found.
#[inline(always)]
fn translatable(
    socket: Socket,
    selection: &Selection,
    to: &Peer,
    settings: &Settings,
) -> Option<Client> {
    let frontend = &selection.frontend;
    // A bound socket's source may not suit the backend, and only the packet path can change it.
    if frontend.packet_path_only || socket.is_bound() {
        return None;
    }
    if socket.netns() == settings.node_netns {
        // Routing gives the node the very source address that masquerading would.
        return settings.translate_node_sockets.then_some(Client::Node);
    }
    let plain = frontend.kind == FrontendKind::ClusterIp && !settings.masquerade_all;
    (settings.translate_pod_sockets && plain && !has_sidecar(socket, to, settings))
        .then_some(Client::Pod)
}

/// A mesh sidecar routes by the original destination, so its pod must keep the ClusterIP.
#[inline(always)]
fn has_sidecar(socket: Socket, to: &Peer, settings: &Settings) -> bool {
    let loopback = Addr::loopback(to.addr.family());
    let mut ports = settings.mesh_ports.iter().take_while(|port| port.number != 0);
    ports.any(|&port| socket.can_reach_listener(&Peer::new(loopback, port)))
}

/// A call to a frontend, on its way to a backend.
#[derive(Default)]
struct Call {
    key: FlowKey,
    selection: Selection,
}

impl Call {
    /// Whether there is a frontend at `to`.
    #[inline(always)]
    fn find(&mut self, to: &Peer, protocol: Protocol) -> bool {
        (self.key.dst, self.key.dst_port, self.key.protocol) = (to.addr, to.port, protocol);
        self.selection.find(&self.key.dst, to.port, protocol)
    }

    #[inline(always)]
    fn choose(&mut self, client: Client, settings: &Settings) -> Result<(), DropReason> {
        // The socket has no source yet for Maglev to hash.
        self.selection.client.port = Port::new(kernel::random() as u16);
        self.selection.choose(client, settings)?;
        self.selection.masquerade = false;
        Ok(())
    }

    /// Sends the call to the chosen backend, and records that in `binding`.
    #[inline(always)]
    fn bind(&self, socket: Socket, binding: &mut Binding, settings: &Settings) {
        binding.frontend = self.key.destination();
        binding.backend = self.selection.backend;
        binding.service = self.selection.frontend.service;
        binding.in_use = true;
        socket.set_address(&self.selection.backend);
        report::served(&self.key, &self.selection, Path::Socket, settings);
    }
}
