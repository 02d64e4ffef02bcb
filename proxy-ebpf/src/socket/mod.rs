//! The socket path: a call's address is translated once, and its packets need no rewriting.
//!
//! A socket is translated only if nobody can tell. Anything else goes on unchanged, and the packet
//! path serves it.

mod tcp;
mod udp;

use proxy_common::{
    event::{DropReason, Path},
    flow::FlowKey,
    net::{Addr, Peer, Port, Protocol},
    node::Settings,
    service::Client,
    socket::Binding,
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

/// A socket call that may be for a frontend.
struct Call {
    to: Peer,
    protocol: Protocol,
    selection: Selection,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Choice {
    Made,
    NoEndpoints,
    /// Also for drops: a retransmission may yet find a backend.
    PacketPath,
}

impl Call {
    #[inline(always)]
    fn to(socket: Socket, protocol: Protocol) -> Self {
        Self { to: socket.address(), protocol, selection: Selection::default() }
    }

    /// Whether there is a frontend at the call's address.
    #[inline(always)]
    fn find(&mut self) -> bool {
        self.selection.find(&self.to.addr, self.to.port, self.protocol)
    }

    /// Chooses a backend of the frontend that was found.
    #[inline(never)]
    fn choose(&mut self, socket: Socket, settings: &Settings) -> Choice {
        let Some(client) = self.client(socket, settings) else { return Choice::PacketPath };
        // The socket has no source yet for Maglev to hash.
        self.selection.client.port = Port::new(kernel::random() as u16);
        let result = self.selection.choose(client, settings);
        self.selection.masquerade = false;
        match result {
            Ok(()) => Choice::Made,
            Err(DropReason::NoEndpoints) => Choice::NoEndpoints,
            Err(_) => Choice::PacketPath,
        }
    }

    /// What kind of client the socket is, if it may be translated.
    #[inline(always)]
    fn client(&self, socket: Socket, settings: &Settings) -> Option<Client> {
        let frontend = &self.selection.frontend;
        // A bound socket's source may not suit the backend, and only the packet path can change it.
        if frontend.packet_path_only || socket.is_bound() {
            return None;
        }
        if socket.netns() == settings.node_netns {
            // Routing gives the node the very source address that masquerading would.
            return settings.translate_node_sockets.then_some(Client::Node);
        }
        (settings.translates_pod_socket(frontend) && !self.has_sidecar(socket, settings))
            .then_some(Client::Pod)
    }

    /// A mesh sidecar routes by the original destination, so its pod must keep the ClusterIP.
    #[inline(never)]
    fn has_sidecar(&self, socket: Socket, settings: &Settings) -> bool {
        let loopback = Addr::loopback(self.to.addr.family());
        let mut ports = settings.mesh_ports.iter().take_while(|port| port.number != 0);
        ports.any(|&port| socket.can_reach_listener(&Peer::new(loopback, port)))
    }

    /// Sends the call to the chosen backend, and records that in `binding`.
    #[inline(always)]
    fn bind(&self, socket: Socket, binding: &mut Binding, settings: &Settings) {
        binding.frontend = self.to;
        binding.backend = self.selection.backend;
        binding.service = self.selection.frontend.service;
        binding.in_use = true;
        socket.set_address(&self.selection.backend);
        report::served(&self.key(), &self.selection, Path::Socket, settings);
    }

    #[inline(always)]
    fn key(&self) -> FlowKey {
        FlowKey {
            dst: self.to.addr,
            dst_port: self.to.port,
            protocol: self.protocol,
            ..FlowKey::default()
        }
    }
}
