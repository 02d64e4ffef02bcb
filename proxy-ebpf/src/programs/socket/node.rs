//! The node's own sockets meet netfilter before any TC hook. So one that is not translated here is
//! tagged as it connects, and our nftables rules read that from its packets.

use proxy_common::{
    base::{
        drop::DropReason,
        net::{Addr, Family, Port, Protocol},
        platform::Shared,
    },
    choose::{CommitMode, Source, Tables},
    features::tag::Tag,
    node::{
        LOOPBACK, NodeSettings,
        nat::{Engine, Path},
    },
    service::{Client, FrontendKind},
};

use super::Call;
use crate::{
    choose::is_ipsec_peer,
    features::{absence, handshake, least_connections, tag},
    kernel::{Kernel, Single, Socket},
    maps::{SETTINGS, TCP_SOCKETS},
    report,
};

/// A socket sizes its segments by the route to the frontend, and IPsec tells it of no smaller MTU.
const IPSEC_SEGMENT: u32 = 1200;

fn meets_our_rules(socket: Socket, settings: &NodeSettings) -> bool {
    socket.netns() == settings.node_netns
        && SETTINGS.value().is_some_and(|it| it.view().nat.engine == Engine::Conntrack)
        && !absence::has_successor()
}

/// Removes a socket's earlier tag, since a socket may connect again, to something else.
pub fn untag_socket(socket: Socket) {
    let is_on_node =
        || SETTINGS.value().is_some_and(|it| socket.netns() == it.view().node.node_netns);
    if Tag::is_in(socket.priority()) && is_on_node() {
        socket.set_priority(Tag::remove_from(socket.priority()));
    }
}

/// Tags a socket of the node with its backend. Without a tag, the rules choose among the frontend's
/// fallback backends.
pub fn tag_socket(socket: Socket) {
    untag_socket(socket);
    on_node(socket, |call, settings| {
        call.find_source(socket, |source| socket.bind(source))?;
        // All of the node's UDP sockets must agree, and only connected ones can be tagged.
        let is_left_to_fallback =
            call.protocol == Protocol::Udp && call.target.frontend.keeps_clients();
        match is_left_to_fallback || !Tag::can_keep(socket.priority()) {
            true => call.await_fallback(socket, settings),
            false => call.tag(socket, settings),
        }
    });
}

/// Notes a datagram that the socket path has left alone. It gets no tag, which would land on the
/// socket's next datagram.
pub fn note_datagram(socket: Socket) {
    on_node(socket, |call, settings| {
        call.find_source(socket, |source| socket.send_from(source))?;
        let is_first = !tag::is_recent(tag::digest_of_socket(socket.cookie(), &call.to).digest);
        is_first.then(|| call.await_fallback(socket, settings))?
    });
}

/// Runs `work` for a call to a frontend whose packets will meet our rules.
fn on_node(
    socket: Socket,
    work: impl FnOnce(&mut Call, &NodeSettings) -> Option<()>,
) -> Option<()> {
    let settings = SETTINGS.value().filter(|it| meets_our_rules(socket, &it.view().node))?;
    let mut call = Call::to(socket, socket.protocol()?);
    call.choice.commit_mode = CommitMode::Tentative;
    call.find().then(|| work(&mut call, &settings.view().node))?
}

fn node_address(family: Family) -> Option<Addr> {
    Kernel.device(LOOPBACK, |device| *device.source(family))
}

impl Call {
    fn tag(&mut self, socket: Socket, settings: &NodeSettings) -> Option<()> {
        self.choose_for(Client::Node).map_err(|it| self.report_failure(it)).ok()?;
        let treatment = self.target.treatment(Client::Node, settings);
        let masquerade = Source::of_forwarded(&self.choice, treatment).is_masqueraded();
        let tag = tag::of(&self.target, &self.choice.backend, masquerade);
        socket.set_priority(tag.add_to(socket.priority()));
        if self.protocol == Protocol::Tcp && is_ipsec_peer(&self.choice.backend.addr) {
            socket.limit_segments(IPSEC_SEGMENT);
        }
        self.await_packet(socket, masquerade);
        let is_counted = self.protocol == Protocol::Tcp
            && (handshake::is_counting() || least_connections::is_on());
        is_counted.then(|| socket.store(&TCP_SOCKETS))??.write(|binding| self.record(binding));
        Some(())
    }

    fn await_fallback(&self, socket: Socket, settings: &NodeSettings) -> Option<()> {
        let treatment = self.target.treatment(Client::Node, settings);
        let admitted = self.target.admit(Kernel, &self.choice.client.addr, treatment.policy);
        admitted.map_err(|it| self.report_failure(it)).ok()?;
        self.await_packet(socket, treatment.masquerade);
        Some(())
    }

    #[inline(never)]
    fn await_packet(&self, socket: Socket, masquerade: bool) {
        tag::await_socket(tag::digest_of_socket(socket.cookie(), &self.to), |it| {
            (it.key.src, it.key.src_port) = (self.choice.client.addr, Port::default());
            (it.key.dst, it.key.dst_port) = (self.to.addr, self.to.port);
            (it.key.protocol, it.masquerade) = (self.protocol, masquerade);
            it.claims = self.target.claims(&self.choice);
        });
    }

    /// The rules check source ranges themselves, against the source that routing gives.
    fn report_failure(&self, reason: DropReason) {
        if !matches!(reason, DropReason::SourceNotAllowed | DropReason::Changing) {
            let service = self.target.frontend.service;
            self.report(|key| _ = report::dropped(key, service, Path::Packet, reason));
        }
    }

    /// Finds the address that affinity goes by. Routing has yet to choose it, unless the socket is
    /// bound. Fails for a loopback source, which our rules leave alone.
    fn find_source(&mut self, socket: Socket, set_source: impl FnOnce(&Addr)) -> Option<()> {
        let (family, source) = (self.to.addr.family(), &mut self.choice.client.addr);
        *source = socket.source(family);
        if !source.is_unspecified() {
            return (!source.is_loopback()).then_some(());
        }
        let (is_own, node) =
            (self.target.frontend.kind == FrontendKind::NodePort, node_address(family)?);
        *source = if is_own { self.to.addr } else { node };
        if source.is_loopback() {
            // The stack would route a loopback source to no backend.
            set_source(&node);
        }
        Some(())
    }
}
