//! What becomes of a packet that our own table does not know.
//!
//! A packet for a frontend gets a backend. The conntrack engine then tags the packet, and the BPF
//! engine adds a flow to our table. Each step is a global function, and they share one [`Opening`].

mod direct;
mod need;
mod stale;
mod supersede;
mod table;

use need::UnknownPacket;
use proxy_common::{
    base::{drop::DropReason, net::Protocol, platform::Platform},
    choose::{CommitMode, EngineChoice, NewFlow, Source, Target},
    features::{
        conntrack::Entry,
        tag::{FlowDigest, Tag},
    },
    flow::{
        Flow, Hook, Signal,
        table::{Search, SourcePort},
    },
    node::{
        NodeSettings,
        nat::{Engine, Path},
    },
    settings::Settings,
};
pub use supersede::supersede_flow;
pub use table::masquerade_flow;

use crate::{
    choose::{Misses, find_entry},
    features::{
        absence, dsr, handshake,
        tag::{self, Tagged},
        udp_answers,
    },
    kernel::{Clock, Kernel, RouteQuery, Single, Skb, conntrack::Query, global},
    maps::{SETTINGS, scratch},
    parse::{Content, Packet},
    report::{self, Dropped},
};

/// The locals of opening a flow. Only `misses` and `draft.id` last from one packet to the next.
#[repr(C)]
struct Opening {
    target: Target,
    new_flow: NewFlow,
    flow: FlowDigest,
    /// False for a frame that a bridge shows netfilter on its way to another host.
    is_for_node: bool,
    draft: Flow,
    search: Search,
    route: RouteQuery,
    query: Query,
    entry: Entry,
    misses: Misses,
}

scratch!(OPENING, "opening", Opening);

pub enum Opened {
    /// Netfilter is to translate, refuse or drop the packet.
    Tagged,
    InTable,
    /// The packet is not for a Service.
    Nothing,
}

pub fn open(
    skb: Skb,
    hook: Hook,
    (packet, clock): (&Packet, &mut Clock),
    port: SourcePort,
) -> Result<Opened, Dropped> {
    if hook == Hook::Ingress && (packet.was_decapsulated || dsr::is_on()) {
        if direct::open(skb, packet, port)? {
            return Ok(Opened::InTable);
        } else if packet.was_decapsulated {
            return Ok(Opened::Nothing);
        }
    }
    let Some(settings) = SETTINGS.value() else { return Ok(Opened::Nothing) };
    let Settings { node: settings, nat, .. } = settings.view();
    let unknown = UnknownPacket { skb, hook, packet, settings, nat };
    let is_for_frontend = unknown.find_frontend();
    // Every first packet looks for kube-proxy, since packets of the socket path are for no
    // frontend.
    let has_successor =
        (is_for_frontend || packet.may_open_flow()) && absence::finds_successor(skb, clock);
    let uses_tags = hook == Hook::Ingress && nat.engine == Engine::Conntrack;
    if !is_for_frontend || (has_successor && !uses_tags) {
        return Ok(if unknown.reserve_reply_tuple(port) {
            Opened::InTable
        } else {
            Opened::Nothing
        });
    }
    if uses_tags && stale::may_have_entry(packet, nat) {
        stale::end_entry(skb, packet);
    }
    let engine_choice = match choose_backend(skb, packet, uses_tags) {
        Ok(None) => return Ok(Opened::Nothing),
        Ok(Some(EngineChoice::Configured)) => plan_flow(skb, packet),
        Ok(Some(engine_choice)) => Ok(engine_choice),
        Err(reason) => Err(reason),
    };
    match engine_choice {
        Ok(EngineChoice::Conntrack) if hook == Hook::Ingress => {
            if tag_packet(skb, packet) {
                tag::pass_if_unseen(OPENING.with(|it| it.flow.slot()));
            }
        }
        Err(reason) if uses_tags => tag_failure(skb, packet, reason as u32),
        _ => {
            let added =
                engine_choice.and_then(|_| table::add_flow(skb, packet, port == SourcePort::Kept));
            return added.map(|()| Opened::InTable).map_err(|reason| dropped(packet, reason));
        }
    }
    Ok(Opened::Tagged)
}

/// Drafts a flow to the chosen backend, and chooses its engine.
fn plan_flow(skb: Skb, packet: &Packet) -> Result<EngineChoice, DropReason> {
    table::draft_flow(packet);
    if dsr::is_on() && direct::plan_direct_return(skb, false) {
        return Ok(EngineChoice::DirectReturn);
    }
    table::choose_engine(skb)
}

fn dropped(packet: &Packet, reason: DropReason) -> Dropped {
    let service = OPENING.borrow(|it| it.target.frontend.service).unwrap_or_default();
    report::dropped(&packet.key, service, Path::Packet, reason)
}

global! {
    /// Gives the packet a backend of the frontend that was found. Returns [`EngineChoice::Conntrack`]
    /// where our table is sure not to take the flow, and `None` to leave the packet alone.
    fn choose_backend(
        skb: Skb,
        packet: &Packet,
        uses_tags: bool
    ) -> Result<Option<EngineChoice>, DropReason> {
        OPENING.with(|it| {
            let settings = SETTINGS.value().ok_or(DropReason::Changing)?;
            let Settings { node: settings, nat, .. } = settings.view();
            if !uses_tags && packet.content == Content::Truncated {
                return Err(DropReason::Malformed);
            }
            let commit_mode = if uses_tags { it.commit_mode(skb, packet) } else { CommitMode::Final };
            let may_use_table =
                !uses_tags || (commit_mode == CommitMode::Tentative && it.may_avoid_netfilter(skb));
            let is_held =
                may_use_table && nat.consults_conntrack && it.is_in_conntrack(skb, packet);
            if is_held && !uses_tags {
                return Ok(None);
            }
            it.choose(packet, commit_mode)?;
            if may_use_table && !is_held {
                return Ok(Some(EngineChoice::Configured));
            }
            let NewFlow { choice, client, source, .. } = &mut it.new_flow;
            *source = Source::of_forwarded(choice, it.target.treatment(*client, settings));
            Ok(Some(EngineChoice::Conntrack))
        })
    }
}

global! {
    fn tag_packet(skb: Skb, packet: &Packet) -> bool {
        OPENING.with(|it| it.tag(skb, packet))
    }
}

global! {
    /// Tags a packet that got no backend. Netfilter refuses or drops it after the node's own rules,
    /// unless it has a conntrack entry.
    fn tag_failure(skb: Skb, packet: &Packet, reason: u32) {
        let reason = bytemuck::checked::try_cast(reason as u8).unwrap_or(DropReason::Changing);
        let is_lost = OPENING.with(|it| {
            it.add_tag(skb, packet, Tag::failure(reason));
            // A UDP flow's entry goes with its last backend.
            let has_no_entry =
                packet.segment.signal == Signal::Datagram && reason == DropReason::NoEndpoints;
            has_no_entry || it.new_flow.choice.commit_mode == CommitMode::Tentative
        });
        if is_lost {
            dropped(packet, reason);
        }
    }
}

impl Opening {
    /// Any packet may have to make an entry, but only a flow's first counts as a choice.
    fn commit_mode(&mut self, skb: Skb, packet: &Packet) -> CommitMode {
        self.flow = tag::digest_of(packet);
        let is_first = packet.may_open_flow()
            && packet.content == Content::Transport
            && self.is_for_node
            && !absence::has_successor()
            && (!self.has_passed(skb, packet) || self.lacks_affinity(packet));
        if is_first { CommitMode::Tentative } else { CommitMode::None }
    }

    /// Conntrack is asked only in doubt, since a lookup would add 1% to each DNS query.
    fn has_passed(&mut self, skb: Skb, packet: &Packet) -> bool {
        let (digest, is_datagram) = (self.flow.digest, packet.segment.signal == Signal::Datagram);
        if tag::is_recent(digest) {
            return true;
        }
        let was_forgotten =
            is_datagram && tag::may_be_forgotten(digest) && self.is_in_conntrack(skb, packet);
        if was_forgotten {
            tag::note_recent(digest);
        }
        was_forgotten
    }

    /// A UDP flow that has lost its backend gets a new entry, and so must its client's affinity.
    fn lacks_affinity(&mut self, packet: &Packet) -> bool {
        let Self { target, new_flow: NewFlow { choice, client, .. }, .. } = self;
        let mut is_unbound = |settings: &NodeSettings| {
            choice.client.addr = packet.key.src;
            !target.recall(Kernel, choice, target.treatment(*client, settings).policy, Kernel.now())
        };
        target.frontend.has_affinity()
            && SETTINGS.value().is_some_and(|it| is_unbound(&it.view().node))
    }

    /// Whether the route decides anything. On most nodes it does not, and is not looked up.
    fn may_avoid_netfilter(&mut self, skb: Skb) -> bool {
        let Some(settings) = SETTINGS.value() else { return false };
        let (nat, route) = (&settings.view().nat, &mut self.new_flow.route);
        if nat.has_switch {
            find_entry(skb, route);
        }
        (nat.has_switch && route.is_switched) || dsr::is_on() || nat.fast_path || nat.has_xdp
    }

    /// A flow keeps its engine, though a later datagram's choice might suit the other.
    fn is_in_conntrack(&mut self, skb: Skb, packet: &Packet) -> bool {
        packet.segment.signal != Signal::Syn && {
            self.query.set_tuple(&packet.key);
            self.query.read(skb, &mut self.entry).is_some() && self.entry.holds_packet()
        }
    }

    fn choose(&mut self, packet: &Packet, commit_mode: CommitMode) -> Result<(), DropReason> {
        let settings = SETTINGS.value().ok_or(DropReason::Changing)?;
        let Self { target, new_flow: NewFlow { choice, client, .. }, draft, flow, .. } = self;
        // Read before choosing, so that a change in between is noticed by the next packet.
        draft.epoch = settings.view().node.epoch;
        (choice.client, choice.commit_mode) = (packet.key.source(), commit_mode);
        // Packets of one flow that race for its entry must ask for the same backend.
        choice.entropy = match commit_mode {
            // XDP may have chosen for this packet, and have left it to us for that very choice.
            CommitMode::Final if settings.view().nat.has_xdp => tag::digest_of(packet).entropy(),
            CommitMode::Final => Kernel.random(),
            _ => flow.entropy(),
        };
        target.choose(Kernel, choice, *client, &settings.view().node)
    }

    /// Returns whether the packet is its flow's first.
    fn tag(&mut self, skb: Skb, packet: &Packet) -> bool {
        let (choice, masquerade) = (&self.new_flow.choice, self.new_flow.source.is_masqueraded());
        let tag = tag::of(&self.target, &choice.backend, masquerade);
        let tagged = Tagged { packet, flow: self.flow, tag };
        let is_first = choice.commit_mode == CommitMode::Tentative;
        if is_first && tagged.await_passing(skb, &self.target, choice, masquerade) {
            self.await_answer(packet, Engine::Conntrack);
        }
        self.add_tag(skb, packet, tag);
        is_first
    }

    fn add_tag(&self, skb: Skb, packet: &Packet, tag: Tag) {
        let tag = if absence::has_successor() { tag.deferred() } else { tag };
        tag::add(skb, tag);
        if SETTINGS.value().is_some_and(|it| it.view().nat.has_veth_gateway) {
            Tagged { packet, flow: self.flow, tag }.keep_for_gateway(skb);
        }
    }

    /// Records a SYN or a first datagram, so that its outcome is counted for its backend.
    fn await_answer(&self, Packet { key, segment, .. }: &Packet, engine: Engine) {
        let (service, backend) = (self.target.frontend.service, &self.new_flow.choice.backend);
        udp_answers::expect(udp_answers::number_of(&key.src, key.src_port), key, service, backend);
        if key.protocol == Protocol::Tcp && segment.signal == Signal::Syn {
            handshake::begin(segment.seq, |it| {
                (it.client, it.frontend) = (key.source(), key.destination());
                (it.backend, it.service, it.is_udp) = (*backend, service, false);
                it.last = segment.next.minus(1);
                (it.path, it.engine) = (Path::Packet, engine);
                it.masquerade = self.new_flow.source.is_masqueraded();
            });
        }
    }
}
