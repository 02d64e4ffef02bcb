//! The node's own sockets meet netfilter before any TC hook. So one that is not translated here is
//! tagged as it connects, and our nftables rules read that from its packets.

use proxy_common::{
    base::{
        drop::DropReason,
        net::{Addr, Family, Protocol},
        platform::Shared,
    },
    choose::{Source, Tables},
    features::tag::Tag,
    node::{
        LOOPBACK, Settings,
        nat::{Engine, Path},
    },
    service::{Client, FrontendKind},
};

use super::Call;
use crate::{
    features::{absence, handshake, tag},
    kernel::{Kernel, Single, Socket},
    maps::{NAT, SETTINGS, TCP_SOCKETS},
    report::{self, Served},
};

fn meets_our_rules(socket: Socket, settings: &Settings) -> bool {
    socket.netns() == settings.node_netns
        && NAT.value().is_some_and(|nat| nat.view().engine == Engine::Conntrack)
        && !absence::has_successor()
}

/// A socket may connect again, to something else.
pub fn untag_socket(socket: Socket) {
    let is_on_node = || SETTINGS.value().is_some_and(|it| socket.netns() == it.view().node_netns);
    if Tag::is_in(socket.priority()) && is_on_node() {
        socket.set_priority(Tag::remove_from(socket.priority()));
    }
}

/// Without a tag, the rules choose among the frontend's fallback backends.
pub fn tag_socket(socket: Socket) {
    untag_socket(socket);
    if let Some((settings, protocol)) = SETTINGS.value().zip(socket.protocol())
        && meets_our_rules(socket, settings.view())
    {
        let mut call = Call::to(socket, protocol);
        if call.find() {
            call.tag(socket, settings.view());
        }
    }
}

/// For a datagram that the socket path has left alone.
pub fn leave_localhost(socket: Socket) {
    let needs_source = socket.address().addr.is_loopback()
        && socket.source(Family::V4).is_unspecified()
        && SETTINGS.value().is_some_and(|it| meets_our_rules(socket, it.view()));
    if let Some(source) = needs_source.then(|| node_address(Family::V4)).flatten() {
        socket.send_from(&source);
    }
}

fn node_address(family: Family) -> Option<Addr> {
    Kernel.device(LOOPBACK, |device| *device.source(family))
}

impl Call {
    fn tag(&mut self, socket: Socket, settings: &Settings) {
        self.find_source(socket);
        // All of the node's UDP sockets must agree, and only connected ones can be tagged.
        let is_left_to_fallback =
            self.protocol == Protocol::Udp && self.target.frontend.has_affinity();
        if is_left_to_fallback || !Tag::can_keep(socket.priority()) {
            return;
        }
        match self.choose_for(Client::Node, settings) {
            Ok(()) => {}
            // The rules check the source that routing gives.
            Err(DropReason::SourceNotAllowed | DropReason::Changing) => return,
            Err(reason) => {
                let service = self.target.frontend.service;
                return self.report(|key| _ = report::dropped(key, service, Path::Packet, reason));
            }
        }
        let treatment = self.target.treatment(Client::Node, settings);
        let masquerade = Source::of_forwarded(&self.choice, treatment).is_masqueraded();
        let tag = tag::of(&self.target, &self.choice.backend, masquerade);
        socket.set_priority(tag.add_to(socket.priority()));
        let is_counted = self.protocol == Protocol::Tcp && handshake::is_counting();
        if let Some(binding) = is_counted.then(|| socket.store(&TCP_SOCKETS)).flatten() {
            binding.write(|binding| self.record(binding));
        }
        report::opened(Engine::Conntrack);
        self.report_served(Served::Packet { engine: Engine::Conntrack, masquerade });
    }

    /// The address that affinity goes by. Routing has yet to choose it, unless the socket is bound.
    fn find_source(&mut self, socket: Socket) {
        let (family, source) = (self.to.addr.family(), &mut self.choice.client.addr);
        *source = socket.source(family);
        if !source.is_unspecified() {
            return;
        }
        let is_own = self.target.frontend.kind == FrontendKind::NodePort;
        *source = if is_own { self.to.addr } else { node_address(family).unwrap_or(*source) };
        if source.is_loopback() {
            // The stack would route a loopback source to no backend.
            *source = node_address(family).unwrap_or(*source);
            socket.bind(source);
        }
    }
}
