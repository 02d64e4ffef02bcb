//! Drafts the flows of direct return, and tells whether they may go on.

use proxy_common::{
    base::{
        net::{Addr, Protocol},
        platform::Platform,
    },
    choose::{Commitment, Crossing, Source, Tables, Target},
    features::dsr::{Attendance, Peers, Way},
    flow::{Flow, FlowKind, Signal, Tenure},
    service::{Algorithm, Client, EndpointKey, FrontendKey, FrontendKind},
};

use crate::{
    choose::{find_entry, find_way_back, is_ipsec_peer},
    flow::epoch,
    kernel::{Kernel, Lookup, RouteQuery, Single, Skb},
    maps::{HOMES, PEERS, SETTINGS},
    parse::{Content, Packet},
};

/// Whether any Service has direct return.
pub fn is_on() -> bool {
    SETTINGS.value().is_some_and(|it| it.view().dsr.is_on)
}

/// At the first node: makes a drafted flow one of direct return, if that applies.
pub fn amend_draft(
    skb: Skb,
    (target, crossing): (&Target, &mut Crossing),
    draft: &mut Flow,
    is_resumed: bool,
) -> Option<()> {
    let (Crossing { choice, client, route, source }, settings) = (crossing, SETTINGS.value()?);
    let way =
        Way::of(Kernel, target, (choice, *client), &settings.view().node, &mut draft.snat.addr);
    draft.kind = match way? {
        Way::Wrapped => FlowKind::Wrapped,
        Way::Unattended if is_resumed => FlowKind::Wrapped,
        // A local backend's connection has a flow on this node already, so none can be resumed.
        Way::Here if !is_resumed => FlowKind::Direct,
        _ => return None,
    };
    find_entry(skb, route);
    (*source, draft.origin) = (Source::Kept, route.entry);
    Some(())
}

/// Whether every first node chooses the same backend, so that any can take a connection over.
pub fn is_resumable(Target { frontend, .. }: &Target, crossing: &Crossing) -> bool {
    let is_hashed = frontend.algorithm == Algorithm::Maglev && !frontend.has_affinity();
    is_hashed && crossing.client == Client::Outside && frontend.kind != FrontendKind::ClusterIp
}

/// At the backend's node: drafts a flow to the backend that the first node has named, if it is here.
pub fn draft_unwrapped(
    skb: Skb,
    packet: &Packet,
    (target, crossing): (&mut Target, &mut Crossing),
    draft: &mut Flow,
    query: &mut RouteQuery,
) -> Option<()> {
    find_consignee(target, packet)?;
    draft.reset(&packet.key, FlowKind::Direct, Kernel.now());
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
fn find_consignee(target: &mut Target, packet: &Packet) -> Option<()> {
    let key = &packet.key;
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

/// Whether the backend's node still takes a flow's packets.
pub fn has_home(flow: &Flow) -> bool {
    Kernel.attendance(&flow.snat.addr).is_some_and(|it| it != Attendance::Silent)
}

/// The first node answers for the frontend, so only the backend is left to check.
pub fn has_backend(flow: &Flow) -> bool {
    let key = EndpointKey { service: flow.service, backend: flow.translated.destination() };
    Kernel.endpoint(&key).is_some_and(|state| state.local && state.keeps_flows())
}

impl Peers for Kernel {
    fn home(self, backend: &EndpointKey) -> Option<Addr> {
        HOMES.copy_of(backend)
    }

    fn attendance(self, node: &Addr) -> Option<Attendance> {
        Some(PEERS.find(node)?.view().attendance)
    }

    fn is_ipsec_peer(self, addr: &Addr) -> bool {
        is_ipsec_peer(addr)
    }
}
