//! Opens the flows of direct return: at the first node, and at the backend's.

use proxy_common::{
    base::{
        net::{Addr, Protocol},
        platform::Platform,
    },
    choose::{Crossing, Source, Tables},
    features::dsr::{Attendance, Peers, Way},
    flow::{Flow, FlowKind, Hook, Signal, Tenure, table::SourcePort},
    node::nat::Path,
    service::{Algorithm, Client, EndpointKey, FrontendKey, FrontendKind},
};

use super::{conntrack, epoch, global, need::Stranger, open::Opening};
use crate::{
    choose::{find_entry, find_way_back, wants_direct_return},
    kernel::{Kernel, Single, Skb},
    maps::{NAT, SETTINGS},
    parse::{Content, Packet},
    report::{self, Dropped},
};

/// Whether a packet without a flow may be of a connection that another first node has begun.
pub fn may_resume(hook: Hook, packet: &Packet) -> bool {
    hook == Hook::Ingress
        && (wants_direct_return() || packet.was_wrapped)
        && packet.key.protocol == Protocol::Tcp
        && packet.segment.signal != Signal::None
}

/// Opens a flow for such a packet, or for one that was wrapped. Returns whether it has.
pub fn open(skb: Skb, packet: &Packet, port: SourcePort) -> Result<bool, Dropped> {
    let is_drafted = match packet.was_wrapped {
        true => global::draft_unwrapped(skb, packet),
        false => global::draft_resumed(skb, packet),
    };
    if !is_drafted {
        return Ok(false);
    }
    let added = global::add(skb, port).inspect(|()| global::await_answer(packet));
    let service = Opening::take().map(|mut it| it.get().draft.service).unwrap_or_default();
    added
        .map(|()| true)
        .map_err(|reason| report::dropped(&packet.key, service, Path::Packet, reason))
}

/// Whether a wrapped flow's packets are still unwrapped.
pub fn has_home(flow: &Flow) -> bool {
    Kernel.attendance(&flow.snat.addr).is_some_and(|it| it != Attendance::Silent)
}

/// The first node answers for the frontend, so only the backend is left to check.
pub fn has_backend(flow: &Flow) -> bool {
    let key = EndpointKey { service: flow.service, backend: flow.translated.destination() };
    Kernel.endpoint(&key).is_some_and(|state| state.local && state.keeps_flows())
}

impl Opening {
    /// Makes the draft one of direct return, if that applies.
    pub(super) fn plan_direct(&mut self, skb: Skb, is_resumed: bool) -> Option<()> {
        let Self { target, crossing: Crossing { choice, client, route, source }, draft, .. } = self;
        let settings = SETTINGS.value()?;
        let way = Way::of(Kernel, target, (choice, *client), settings.view(), &mut draft.snat.addr);
        draft.kind = match way? {
            Way::Wrapped => FlowKind::Wrapped,
            Way::Unattended if is_resumed => FlowKind::Wrapped,
            // It would have a flow here, if the backend knew of it.
            Way::Here if !is_resumed => FlowKind::Direct,
            _ => return None,
        };
        find_entry(skb, route);
        (*source, draft.origin) = (Source::Kept, route.entry);
        Some(())
    }

    /// Finds the frontend of a packet in mid-stream, if this node chooses for it as any other would.
    pub(super) fn find_resumable(&mut self, skb: Skb, packet: &Packet) -> Option<()> {
        let (settings, nat) = SETTINGS.value().zip(NAT.value())?;
        let (settings, nat, hook) = (settings.view(), nat.view(), Hook::Ingress);
        let Self { misses, target, crossing, hand_off, .. } = self;
        crossing.client =
            Stranger { skb, hook, packet, settings, nat }.client_of_frontend(misses, target)?;
        let frontend = &target.frontend;
        let is_hashed = frontend.algorithm == Algorithm::Maglev && !frontend.has_affinity();
        let is_external =
            crossing.client == Client::Outside && frontend.kind != FrontendKind::ClusterIp;
        (is_hashed && is_external).then_some(())?;
        (!(conntrack::is_consulted(nat) && hand_off.is_translated(skb, packet))).then_some(())
    }

    /// Drafts a flow to the backend that the first node has named, if this node has it.
    pub(super) fn draft_unwrapped(&mut self, skb: Skb, packet: &Packet) -> Option<()> {
        let (Self { target, crossing, draft, query, recorder, .. }, key) = (self, &packet.key);
        (packet.content == Content::Transport && key.protocol != Protocol::Sctp).then_some(())?;
        // Any address may be the first node's, with a NodePort.
        target.key = FrontendKey::new(key.dst, key.dst_port, key.protocol);
        target.frontend = Kernel.frontend(&target.key).or_else(|| {
            target.key.addr = Addr::unspecified(packet.family);
            Kernel.frontend(&target.key)
        })?;
        let service = target.frontend.service;
        let state = Kernel.endpoint(&EndpointKey { service, backend: packet.consignee })?;
        (state.local && target.frontend.kind != FrontendKind::ClusterIp).then_some(())?;

        draft.reset(key, FlowKind::Direct, Kernel.now());
        (draft.translated.dst, draft.translated.dst_port) =
            (packet.consignee.addr, packet.consignee.port);
        (draft.service, draft.epoch) = (service, epoch());
        draft.origin = find_way_back(skb, &draft.translated, query).unwrap_or_default();
        if packet.segment.signal != Signal::Syn {
            // The backend's first answer will be no SYN-ACK, and is no sign of a collision.
            draft.tenure = Tenure::Reused;
        }
        (crossing.choice.backend, crossing.source) = (packet.consignee, Source::Kept);
        *recorder = None;
        Some(())
    }
}
