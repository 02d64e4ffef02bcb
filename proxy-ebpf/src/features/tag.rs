//! Tags a packet or a socket with its backend, and learns whether the firewall has let it pass.
//! `proxy_common::features::tag` has the format.

use core::hint::black_box;

use proxy_common::{
    base::{
        drop::DropReason,
        net::{Peer, Protocol},
        platform::{Platform, Shared},
    },
    choose::{Choice, Target},
    features::{
        socket::SocketCookie,
        tag::{BackendNumber, FlowDigest, NumberKey, PENDING_SLOTS, Pending, Tag},
    },
    flow::{FlowKey, Seq, Signal, table::FlowTable},
    node::nat::Engine,
    service::EndpointKey,
};

use super::{least_connections, udp_answers};
use crate::{
    choose::{is_local, note_chosen},
    kernel::{Handle, Kernel, Lookup, Skb, global},
    maps::{ENDPOINTS, NUMBERS, PENDING, RECENT},
    marks::{self, Marks},
    parse::Packet,
    report::{self, Served},
};

/// The tag that sends a flow of `target` to `backend`.
#[inline(never)]
pub fn of(target: &Target, backend: &Peer, masquerade: bool) -> Tag {
    let number = NUMBERS.copy_of(&NumberKey { frontend: target.key, backend: *backend });
    let preferred = || BackendNumber::preferred(target.frontend.service, backend);
    Tag::backend(number.unwrap_or_else(preferred), masquerade)
}

pub fn add(skb: Skb, tag: Tag) {
    skb.set_priority(tag.add_to(skb.priority()));
}

/// Removes the tag. Our nftables table does so too, but it may be missing, and does not see a
/// switched frame.
pub fn remove(skb: Skb) {
    if Tag::is_in(skb.priority()) {
        skb.set_priority(Tag::remove_from(skb.priority()));
    }
}

pub fn digest(key: &FlowKey, syn: Seq) -> FlowDigest {
    FlowDigest::new(key, syn, marks::secret())
}

pub fn digest_of_socket(socket: SocketCookie, frontend: &Peer) -> FlowDigest {
    FlowDigest::of_socket(socket, frontend, marks::secret())
}

pub fn digest_of(packet: &Packet) -> FlowDigest {
    let is_syn = packet.segment.signal == Signal::Syn;
    digest(&packet.key, if is_syn { packet.segment.seq } else { Seq::default() })
}

global! {
    /// Whether a packet of this flow has passed before.
    pub fn is_recent(digest: u64) -> bool {
        let (flow, now, timeout) = (FlowDigest { digest }, Kernel.now(), Kernel.timeouts().udp);
        RECENT.find(&flow.bucket()).is_some_and(|it| it.write(|it| it.renew(flow, now, timeout)))
    }
}

global! {
    /// Whether the flow may have lost its place among the recent ones to others.
    pub fn may_be_forgotten(digest: u64) -> bool {
        let (flow, now, timeout) = (FlowDigest { digest }, Kernel.now(), Kernel.timeouts().udp);
        RECENT.find(&flow.bucket()).is_some_and(|it| it.read(|it| it.is_full(now, timeout)))
    }
}

global! {
    pub fn note_recent(digest: u64) {
        let flow = FlowDigest { digest };
        if let Some(recent) = RECENT.find(&flow.bucket()) {
            recent.write(|recent| recent.add(flow, Kernel.now()));
        }
    }
}

/// A tagged packet that is about to enter netfilter.
pub struct Tagged<'a> {
    pub packet: &'a Packet,
    pub flow: FlowDigest,
    pub tag: Tag,
}

impl Tagged<'_> {
    /// Notes the choice for a first packet. Returns false if the packet is only being sent again.
    pub fn await_passing(
        &self,
        skb: Skb,
        target: &Target,
        choice: &Choice,
        masquerade: bool,
    ) -> bool {
        let Some(pending) = PENDING.find(&self.flow.slot()) else { return false };
        let is_new = pending.write(|it| {
            let is_new = it.flow != self.flow;
            (it.key, it.backend) = (self.packet.key, choice.backend);
            (it.claims, it.flow) = (target.claims(choice), self.flow);
            (it.tag, it.masquerade, it.is_waiting) = (self.tag, masquerade, true);
            is_new
        });
        marks::set_pending(skb, self.flow.slot());
        is_new
    }

    /// Leaves the tag where [`restore`] finds it.
    pub fn keep_for_gateway(&self, skb: Skb) {
        if let Some(pending) = PENDING.find(&self.flow.slot()) {
            pending.write(|it| {
                it.is_waiting &= it.flow == self.flow;
                (it.flow, it.tag) = (self.flow, self.tag);
            });
            marks::set_pending(skb, self.flow.slot());
        }
    }
}

/// Notes a flow that a socket of the node is about to open.
pub fn await_socket(flow: FlowDigest, describe: impl FnOnce(&mut Pending)) {
    if let Some(pending) = PENDING.find(&flow.slot()) {
        pending.write(|it| {
            describe(it);
            (it.flow, it.is_waiting) = (flow, true);
        });
    }
}

/// Tags a packet again that has come from a switch through a veth.
pub fn restore(skb: Skb, packet: &Packet) {
    if let Some(pending) = Marks::of(skb).pending().and_then(|slot| PENDING.find(&slot)) {
        let tag = pending.read(|it| (it.flow == digest_of(packet)).then_some(it.tag));
        add(skb, tag.unwrap_or(Tag::failure(DropReason::Changing)));
    }
}

global! {
    /// Commits the choice for a packet to the node itself, which no egress hook will see. TCP is
    /// left out, because its answer shows that it has passed.
    pub fn pass_if_unseen(slot: u32) {
        let is_unseen =
            |it: &Pending| it.key.protocol != Protocol::Tcp && is_local(&it.backend.addr);
        if let Some(pending) = pending_in(slot).filter(|it| it.read(is_unseen)) {
            commit(pending, true);
        }
    }
}

global! {
    /// Commits the choice for a first packet that has passed netfilter. An older entry may have
    /// sent it elsewhere.
    pub fn note_passed(packet: &Packet, slot: u32) {
        if let Some(pending) = pending_in(slot) {
            let has_its_backend = pending.read(|it| it.backend.is(&packet.key.destination()));
            commit(pending, has_its_backend);
            if !has_its_backend {
                udp_answers::forget(&pending.view().key);
            }
        }
    }
}

global! {
    /// Commits the choice for a SYN that the node itself has answered.
    pub fn note_answered(answer: &Packet) {
        let syn = answer.segment.ack.minus(1);
        let flow = digest(&answer.key.answer(), syn);
        let is_its = |it: &Pending| it.flow == flow && is_local(&it.backend.addr);
        if let Some(pending) = pending_in(flow.slot()).filter(|it| it.read(is_its)) {
            commit(pending, true);
        }
    }
}

global! {
    /// Commits the choice for a packet that the node has sent. If its socket had no tag, only the
    /// packet tells the backend.
    pub fn note_sent(skb: Skb, packet: &Packet) {
        let flow = digest_of_socket(skb.socket(), &Peer::default());
        let is_its = |it: &Pending| {
            let key =
                || EndpointKey { service: it.claims.service, backend: packet.key.destination() };
            it.flow.has_socket_of(flow) && ENDPOINTS.find(&key()).is_some()
        };
        if let Some(pending) = pending_in(flow.slot()).filter(|it| it.read(is_its)) {
            pending.write(|it| it.backend = packet.key.destination());
            let Pending { key, claims, backend, .. } = pending.view();
            let number = udp_answers::number_of(&packet.key.src, packet.key.src_port);
            udp_answers::expect(number, key, claims.service, backend);
            commit(pending, true);
        }
    }
}

fn pending_in(slot: u32) -> Option<Handle<Pending>> {
    PENDING.find(&(black_box(slot) % PENDING_SLOTS)).filter(|it| it.read(|it| it.is_waiting))
}

fn commit(pending: Handle<Pending>, has_its_backend: bool) {
    pending.write(|it| it.is_waiting = false);
    let Pending { key, backend, claims, flow, masquerade, .. } = pending.view();
    note_recent(flow.digest);
    if has_its_backend {
        claims.commit(Kernel, &key.src, backend);
        note_chosen(backend, key.protocol, claims.service);
        least_connections::opened(key, claims.service, backend);
        report::opened(Engine::Conntrack);
        let how = Served::Packet { engine: Engine::Conntrack, masquerade: *masquerade };
        report::served(key, claims.service, backend, how);
    }
}
