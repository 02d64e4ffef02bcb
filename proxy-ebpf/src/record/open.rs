//! Opens a flow, in our table or in conntrack's.

use proxy_common::{
    base::{
        drop::DropReason,
        net::{PortRange, Protocol},
        platform::Platform,
    },
    choose::{Crossing, Passage, Source, Tables, Target},
    flow::{
        Flow, FlowKey, FlowKind, Hook, Masquerade, Seq, Step,
        table::{self as flows, Opened, Search, SourcePort, Translation},
    },
    node::nat::{Engine, Path},
    service::Client,
};

use super::{
    conntrack::{self, Attempt, HandOff},
    global,
    need::{Need, Stranger},
};
use crate::{
    absence,
    choose::{Misses, find_entry, find_exit, find_route, note_chosen},
    handshake,
    kernel::{Kernel, Lookup, RouteQuery, Scratch, Single, Skb},
    maps::{NAT, SETTINGS, XDP_DEVICES, scratch},
    parse::{Content, Packet},
    report::{self, Dropped, Served},
};

/// The locals of opening a flow. Only `misses` lasts from one packet to the next.
#[repr(C)]
pub struct Opening {
    pub(super) superseded: Result<Option<SourcePort>, DropReason>,
    pub(super) drafted: Result<Passage, DropReason>,
    pub(super) attempted: Attempt,
    pub(super) outcome: Result<(), DropReason>,
    /// Who has recorded the draft, unless another processor was quicker with the same flow.
    pub(super) recorder: Option<Engine>,
    pub(super) target: Target,
    pub(super) crossing: Crossing,
    pub(super) hand_off: HandOff,
    pub(super) draft: Flow,
    search: Search,
    pub(super) query: RouteQuery,
    pub(super) misses: Misses,
}

scratch!(OPENING, "opening", Opening);

/// Opens a flow if the packet needs one. Returns whether our table has it now.
pub fn open(skb: Skb, hook: Hook, packet: &Packet, port: SourcePort) -> Result<bool, Dropped> {
    let Some((settings, nat)) = SETTINGS.value().zip(NAT.value()) else { return Ok(false) };
    let stranger = Stranger { skb, hook, packet, settings: settings.view(), nat: nat.view() };
    let Some(mut opening) = Opening::take() else { return Ok(false) };
    let Opening { misses, target, crossing, draft, .. } = opening.get();
    let client = stranger.client_of_frontend(misses, target);
    // Every packet that comes here looks, since those of the socket path are for no frontend.
    let is_left_alone = absence::finds_successor(skb);
    let Some(client) = client.filter(|_| !is_left_alone) else {
        let need = stranger.need(misses, target);
        if need == Need::QueryTimeout {
            global::treat_as_query(skb, packet);
        }
        // A full table must not stop traffic that is not for a Service.
        return Ok(matches!(need, Need::NullBinding | Need::OtherPort) && {
            begin(draft, &packet.key, FlowKind::NullBinding);
            let port = if need == Need::OtherPort { SourcePort::Replaced } else { port };
            global::add(skb, port).is_ok()
        });
    };
    crossing.client = client;
    let service = target.frontend.service;
    let has_conntrack = hook == Hook::Ingress && conntrack::is_consulted(nat.view());
    if has_conntrack && packet.key.protocol != Protocol::Sctp && global::is_held(skb, packet) {
        return Ok(false);
    }
    let is_ours = global::draft(skb, packet).and_then(|passage| match passage.engine() {
        Engine::Conntrack if hook == Hook::Ingress => global::hand_off(skb, packet).map(|()| false),
        _ => global::add(skb, port).map(|()| true),
    });
    if is_ours.is_ok() {
        global::await_answer(packet);
    }
    is_ours.map_err(|reason| report::dropped(&packet.key, service, Path::Packet, reason))
}

#[inline(never)]
fn begin(draft: &mut Flow, key: &FlowKey, kind: FlowKind) {
    draft.reset(key, kind, Kernel.now());
}

impl Opening {
    pub(super) fn take() -> Option<Scratch<Self>> {
        Scratch::take(&OPENING)
    }

    /// Drafts a flow to a backend of `target`.
    pub(super) fn choose(&mut self, packet: &Packet) -> Result<(), DropReason> {
        let settings = SETTINGS.value().ok_or(DropReason::Changing)?;
        if packet.content == Content::Truncated {
            return Err(DropReason::Malformed);
        }
        self.recorder = None;
        let Self { target, crossing: Crossing { choice, client, .. }, draft, .. } = self;
        let kind = if *client == Client::Node { FlowKind::FromNode } else { FlowKind::Forwarded };
        draft.reset(&packet.key, kind, Kernel.now());
        // Read before choosing, so that a change in between is noticed by the next packet.
        draft.epoch = settings.view().epoch;
        choice.client = packet.key.source();
        target.choose(Kernel, choice, *client, settings.view())?;
        (draft.translated.dst, draft.translated.dst_port) =
            (choice.backend.addr, choice.backend.port);
        draft.service = target.frontend.service;
        Ok(())
    }

    /// Gives the draft its source, and says who is to record it.
    pub(super) fn plan(&mut self, skb: Skb) -> Result<Passage, DropReason> {
        let (settings, nat) = SETTINGS.value().zip(NAT.value()).ok_or(DropReason::Changing)?;
        let (settings, nat) = (settings.view(), nat.view());
        let Self { target, crossing, hand_off, draft, query, .. } = self;
        let Crossing { choice, route, client, source } = crossing;
        find_entry(skb, route);
        route.has_xdp = nat.has_xdp && XDP_DEVICES.find(&skb.device()).is_some();
        if *client == Client::Node || route.is_switched || nat.asks_for_route() {
            find_route(skb, &draft.translated, query, route);
        }
        let treatment = target.treatment(*client, settings);
        *source = Source::of(Kernel, choice, &draft.original.dst, route, (*client, treatment));
        let passage = match crossing.passage(Kernel, target, settings, nat) {
            // An earlier agent's setting, which these programs cannot follow.
            Passage::Conntrack if !conntrack::is_consulted(nat) => Passage::Setting,
            passage => passage,
        };
        draft.fast = matches!(passage, Passage::FastPath | Passage::Xdp);
        hand_off.ports = PortRange::default();
        if passage == Passage::FromNode || crossing.is_answered_by_switch(nat) {
            draft.origin = crossing.route.entry;
        }
        if !crossing.source.is_masqueraded() {
            return Ok(passage);
        }
        if passage == Passage::FromNode || passage == Passage::Conntrack {
            // No later hook of ours could do it.
            let address = crossing.route.masquerade_address(Kernel, &draft.translated.dst);
            draft.translated.src = address.ok_or(DropReason::Changing)?;
            hand_off.ports = nat.conntrack_ports;
        } else {
            draft.masquerade = Masquerade::Pending;
        }
        Ok(passage)
    }

    /// Adds the draft to our table.
    pub(super) fn add(&mut self, skb: Skb, port: SourcePort) -> Result<(), DropReason> {
        // With SNAT or from the node, it would take over a direct connection to the backend that
        // has the client's port, and the backend could not object.
        let keeps_port = match self.draft.kind {
            FlowKind::NullBinding | FlowKind::Wrapped | FlowKind::Direct => true,
            FlowKind::Forwarded => self.crossing.source == Source::Kept,
            FlowKind::FromNode => false,
        };
        let port = if keeps_port { port } else { SourcePort::Replaced };
        if flows::open(Kernel, skb, &mut self.draft, port, &mut self.search)? == Opened::New {
            self.report(Engine::Bpf);
        }
        Ok(())
    }

    /// Tries once to give the draft to conntrack.
    pub(super) fn hand_off(&mut self, skb: Skb, packet: &Packet, attempt: u32) -> Attempt {
        self.hand_off.source.addr = self.draft.translated.src;
        let outcome = self.hand_off.attempt(skb, packet, &self.crossing, attempt);
        if outcome == Attempt::Inserted {
            self.report(Engine::Conntrack);
        }
        outcome
    }

    /// Files the SYN for which the draft was recorded, if its answer will come this way.
    pub(super) fn await_answer(&self, Packet { key, segment, .. }: &Packet) -> Option<()> {
        let engine = self.recorder.filter(|_| self.draft.kind != FlowKind::Wrapped)?;
        handshake::begin(segment.seq, |it| {
            (it.client, it.frontend) = (key.source(), key.destination());
            (it.backend, it.service) = (self.crossing.choice.backend, self.draft.service);
            it.last = Seq { number: segment.next.number.wrapping_sub(1) };
            (it.path, it.engine) = (Path::Packet, engine);
            it.masquerade = self.crossing.source.is_masqueraded();
        })
    }

    fn report(&mut self, engine: Engine) {
        self.recorder = Some(engine);
        let Self { draft, crossing: Crossing { choice, source, .. }, .. } = self;
        report::opened(engine);
        if draft.kind != FlowKind::NullBinding {
            let how = Served::Packet { engine, masquerade: source.is_masqueraded() };
            note_chosen(&choice.backend, draft.original.protocol, draft.service);
            report::served(&draft.original, draft.service, &choice.backend, how);
        }
    }

    /// Binds the SNAT of a forwarded flow in our table.
    pub(super) fn masquerade(
        &mut self,
        skb: Skb,
        translation: &mut Translation,
    ) -> Result<(), DropReason> {
        let (request, route) = (&mut translation.to, &mut self.crossing.route);
        let is_at_ingress = translation.step == Step::Dnat;
        let address = if is_at_ingress || NAT.value().is_some_and(|it| it.view().has_second_subnet)
        {
            find_entry(skb, route);
            match is_at_ingress {
                true => find_route(skb, request, &mut self.query, route),
                false => find_exit(skb, request, &mut self.query, route),
            }
            route.masquerade_address(Kernel, &request.dst)
        } else {
            Kernel.device(skb.device(), |device| *device.source(request.dst.family()))
        };
        request.src = address.ok_or(DropReason::Changing)?;
        flows::masquerade(Kernel, skb, translation, &mut self.search)
    }
}
