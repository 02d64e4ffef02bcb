//! Drafts the flows of direct return, and tells whether they may go on.

use proxy_common::{
    base::{
        net::{Addr, Protocol},
        platform::Platform,
    },
    choose::{CommitMode, NewFlow, Source, Tables, Target},
    features::dsr::{DsrPath, PeerState, Peers},
    flow::{Flow, FlowKind, Signal, TupleState},
    service::{Client, EndpointKey, FrontendKey, FrontendKind},
};

use crate::{
    choose::{find_entry, find_way_back, is_ipsec_peer, is_on_node},
    flow::epoch,
    kernel::{Kernel, Lookup, RouteQuery, Single, Skb},
    maps::{BACKEND_NODES, PEERS, SETTINGS},
    parse::{Content, Packet},
};

/// Whether any Service has direct return.
pub fn is_on() -> bool {
    SETTINGS.value().is_some_and(|it| it.view().dsr.is_on)
}

/// At the first node: makes a drafted flow one of direct return, if that applies.
pub fn amend_draft(
    skb: Skb,
    (target, new_flow): (&Target, &mut NewFlow),
    draft: &mut Flow,
    is_resumed: bool,
) -> Option<()> {
    let (NewFlow { choice, client, route, source }, settings) = (new_flow, SETTINGS.value()?);
    let flow = (&*choice, *client, skb.device());
    let path = DsrPath::of(Kernel, target, flow, &settings.view().node, &mut draft.snat.addr);
    draft.kind = match path? {
        DsrPath::Encapsulated => FlowKind::Encapsulated,
        DsrPath::NoAgent if is_resumed => FlowKind::Encapsulated,
        // A local backend's connection has a flow on this node already, so none can be resumed.
        DsrPath::Here if !is_resumed => FlowKind::Direct,
        _ => return None,
    };
    find_entry(skb, route);
    (*source, draft.origin) = (Source::Kept, route.entry);
    Some(())
}

/// Whether every first node chooses the same backend, so that any can take a connection over.
pub fn is_resumable(Target { frontend, .. }: &Target, new_flow: &NewFlow) -> bool {
    let is_hashed = frontend.algorithm.is_hashed() && !frontend.has_affinity();
    is_hashed && new_flow.client == Client::Outside && frontend.kind != FrontendKind::ClusterIp
}

/// At the backend's node: drafts a flow to the backend that the first node has named, if it is here.
pub fn draft_decapsulated(
    skb: Skb,
    packet: &Packet,
    (target, new_flow): (&mut Target, &mut NewFlow),
    draft: &mut Flow,
    query: &mut RouteQuery,
) -> Option<()> {
    let is_known = find_named_backend(target, packet)?;
    draft.reset(&packet.key, FlowKind::Direct, Kernel.now());
    (draft.translated.dst, draft.translated.dst_port) =
        (packet.named_backend.addr, packet.named_backend.port);
    // The first node may have heard of a backend, or of its Service, before this one.
    (is_known || is_on_node(skb, &draft.translated, query)).then_some(())?;
    (draft.service, draft.epoch) = (target.frontend.service, epoch());
    draft.origin = find_way_back(skb, &draft.translated, query).unwrap_or_default();
    if packet.segment.signal != Signal::Syn {
        // The backend's first answer will be no SYN-ACK, and is no sign of a collision.
        draft.tuple_state = TupleState::Reused;
    }
    (new_flow.choice.backend, new_flow.source) = (packet.named_backend, Source::Kept);
    new_flow.choice.commit_mode = CommitMode::None;
    Some(())
}

/// Whether the maps have the named backend on this node. Fails for what is never encapsulated.
#[inline(never)]
fn find_named_backend(target: &mut Target, packet: &Packet) -> Option<bool> {
    let key = &packet.key;
    (packet.content == Content::Transport && key.protocol != Protocol::Sctp).then_some(())?;
    // Any address may be the first node's, with a NodePort.
    target.key = FrontendKey::new(key.dst, key.dst_port, key.protocol);
    let frontend = Kernel.frontend(&target.key).or_else(|| {
        target.key.addr = Addr::unspecified(packet.family);
        Kernel.frontend(&target.key)
    });
    target.frontend = frontend.unwrap_or_default();
    frontend.is_none_or(|it| it.kind != FrontendKind::ClusterIp).then_some(())?;
    let endpoint = EndpointKey { service: target.frontend.service, backend: packet.named_backend };
    Some(Kernel.endpoint(&endpoint).is_some_and(|state| state.local))
}

/// Whether a node still takes the packets of its flows.
pub fn is_node_up(node: &Addr) -> bool {
    Kernel.peer_state(node).is_some_and(|it| it != PeerState::Down)
}

/// The first node answers for the frontend, so only the backend is left to check.
pub fn has_backend(flow: &Flow) -> bool {
    let key = EndpointKey { service: flow.service, backend: flow.translated.destination() };
    Kernel.endpoint(&key).is_some_and(|state| state.local && state.keeps_flows())
}

impl Peers for Kernel {
    fn backend_node(self, backend: &EndpointKey) -> Option<Addr> {
        BACKEND_NODES.copy_of(backend)
    }

    fn peer_state(self, node: &Addr) -> Option<PeerState> {
        Some(PEERS.find(node)?.view().peer_state)
    }

    fn is_ipsec_peer(self, addr: &Addr) -> bool {
        is_ipsec_peer(addr)
    }
}
