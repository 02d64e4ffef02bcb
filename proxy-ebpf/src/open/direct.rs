//! Opens the flows of direct return: at the first node, and at the backend's.

use proxy_common::{
    base::{
        net::{Addr, Protocol},
        platform::Platform,
    },
    choose::{Commitment, Crossing, Source, Tables},
    features::dsr::{Attendance, Peers, Way},
    flow::{Flow, FlowKind, Hook, Signal, Tenure, table::SourcePort},
    service::{Algorithm, Client, EndpointKey, FrontendKey, FrontendKind},
};

use super::{OPENING, Opening, dropped, need::Stranger, table};
use crate::{
    choose::{find_entry, find_way_back},
    flow::epoch,
    kernel::{Kernel, Single, Skb, global},
    maps::{NAT, SETTINGS},
    parse::{Content, Packet},
    report::Dropped,
};

/// Opens a flow for a packet that was wrapped, or for a connection that another first node has
/// begun. Returns whether it has.
pub(super) fn open(skb: Skb, packet: &Packet, port: SourcePort) -> Result<bool, Dropped> {
    let is_mid_stream = packet.key.protocol == Protocol::Tcp
        && !matches!(packet.segment.signal, Signal::None | Signal::Syn);
    let is_drafted = match packet.was_wrapped {
        true => (is_mid_stream || packet.may_open_flow()) && draft_unwrapped(skb, packet),
        false => {
            is_mid_stream && choose_resumed(skb, packet) && {
                table::draft_flow(packet);
                plan_direct_return(skb, true)
            }
        }
    };
    if is_drafted {
        let added = table::add_flow(skb, packet, port == SourcePort::Kept);
        added.map_err(|reason| dropped(packet, reason))?;
    }
    Ok(is_drafted)
}

global! {
    fn draft_unwrapped(skb: Skb, packet: &Packet) -> bool {
        OPENING.with(|it| it.draft_unwrapped(skb, packet).is_some())
    }
}

global! {
    fn choose_resumed(skb: Skb, packet: &Packet) -> bool {
        OPENING.with(|it| {
            it.find_resumable(skb, packet).is_some() && it.choose(packet, Commitment::Final).is_ok()
        })
    }
}

global! {
    /// Makes the draft one of direct return, if that applies.
    pub(super) fn plan_direct_return(skb: Skb, is_resumed: bool) -> bool {
        OPENING.with(|it| it.plan_direct(skb, is_resumed).is_some())
    }
}

/// Whether a wrapped flow's packets are still unwrapped.
pub(super) fn has_home(flow: &Flow) -> bool {
    Kernel.attendance(&flow.snat.addr).is_some_and(|it| it != Attendance::Silent)
}

/// The first node answers for the frontend, so only the backend is left to check.
pub(super) fn has_backend(flow: &Flow) -> bool {
    let key = EndpointKey { service: flow.service, backend: flow.translated.destination() };
    Kernel.endpoint(&key).is_some_and(|state| state.local && state.keeps_flows())
}

impl Opening {
    fn plan_direct(&mut self, skb: Skb, is_resumed: bool) -> Option<()> {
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
    fn find_resumable(&mut self, skb: Skb, packet: &Packet) -> Option<()> {
        let (settings, nat) = SETTINGS.value().zip(NAT.value())?;
        let (settings, nat, hook) = (settings.view(), nat.view(), Hook::Ingress);
        let is_found = Stranger { skb, hook, packet, settings, nat }.look_up(self);
        (is_found && self.is_for_node).then_some(())?;
        let (frontend, crossing) = (&self.target.frontend, &self.crossing);
        let is_hashed = frontend.algorithm == Algorithm::Maglev && !frontend.has_affinity();
        let is_external =
            crossing.client == Client::Outside && frontend.kind != FrontendKind::ClusterIp;
        (is_hashed && is_external).then_some(())?;
        (!(nat.consults_conntrack && self.is_in_conntrack(skb, packet))).then_some(())
    }

    /// Drafts a flow to the backend that the first node has named, if this node has it.
    fn draft_unwrapped(&mut self, skb: Skb, packet: &Packet) -> Option<()> {
        self.find_consignee(packet)?;
        let (Self { target, crossing, draft, route: query, .. }, key) = (self, &packet.key);
        draft.reset(key, FlowKind::Direct, Kernel.now());
        (draft.translated.dst, draft.translated.dst_port) =
            (packet.consignee.addr, packet.consignee.port);
        (draft.service, draft.epoch) = (target.frontend.service, epoch());
        draft.origin = find_way_back(skb, &draft.translated, query).unwrap_or_default();
        if packet.segment.signal != Signal::Syn {
            // The backend's first answer will be no SYN-ACK, and is no sign of a collision.
            draft.tenure = Tenure::Reused;
        }
        (crossing.choice.backend, crossing.source) = (packet.consignee, Source::Kept);
        crossing.choice.commitment = Commitment::None;
        Some(())
    }

    #[inline(never)]
    fn find_consignee(&mut self, packet: &Packet) -> Option<()> {
        let (target, key) = (&mut self.target, &packet.key);
        (packet.content == Content::Transport && key.protocol != Protocol::Sctp).then_some(())?;
        // Any address may be the first node's, with a NodePort.
        target.key = FrontendKey::new(key.dst, key.dst_port, key.protocol);
        target.frontend = Kernel.frontend(&target.key).or_else(|| {
            target.key.addr = Addr::unspecified(packet.family);
            Kernel.frontend(&target.key)
        })?;
        let service = target.frontend.service;
        let state = Kernel.endpoint(&EndpointKey { service, backend: packet.consignee })?;
        (state.local && target.frontend.kind != FrontendKind::ClusterIp).then_some(())
    }
}
