//! Opens a flow in our own table, for the flows that conntrack does not take.

use proxy_common::{
    base::{drop::DropReason, platform::Platform},
    choose::{EngineChoice, Source, Tables},
    flow::{
        FlowKind, Masquerade, Step,
        table::{self as flows, Opened, SourcePort, Translation},
    },
    node::nat::Engine,
    service::Client,
    settings::Settings,
};

use super::{OPENING, Opening};
use crate::{
    choose::{find_entry, find_exit, find_route, note_chosen},
    features::least_connections,
    kernel::{Kernel, Lookup, Single, Skb, global},
    maps::{SETTINGS, XDP_DEVICES},
    parse::Packet,
    report::{self, Served},
};

global! {
    pub(super) fn draft_flow(packet: &Packet) {
        OPENING.with(|Opening { target, new_flow, draft, .. }| {
            let is_node = new_flow.client == Client::Node;
            let (epoch, backend) = (draft.epoch, &new_flow.choice.backend);
            draft.reset(
                &packet.key,
                if is_node { FlowKind::FromNode } else { FlowKind::Forwarded },
                Kernel.now(),
            );
            (draft.translated.dst, draft.translated.dst_port) = (backend.addr, backend.port);
            (draft.service, draft.epoch) = (target.frontend.service, epoch);
        });
    }
}

global! {
    pub(super) fn choose_engine(skb: Skb) -> Result<EngineChoice, DropReason> {
        OPENING.with(|it| it.plan(skb))
    }
}

pub(super) fn add_flow(skb: Skb, packet: &Packet, keeps_port: bool) -> Result<(), DropReason> {
    if insert_draft(skb, keeps_port)? {
        report_flow(packet);
    }
    Ok(())
}

global! {
    /// Returns false if another processor was quicker with the same flow.
    fn insert_draft(skb: Skb, keeps_port: bool) -> Result<bool, DropReason> {
        OPENING.with(|Opening { new_flow, draft, search, .. }| {
            // With SNAT or from the node, the flow would take over a direct connection to the
            // backend that has the client's port, and the backend could not object.
            let may_keep_port = match draft.kind {
                FlowKind::NullBinding | FlowKind::Encapsulated | FlowKind::Direct => true,
                FlowKind::Forwarded => new_flow.source == Source::Kept,
                FlowKind::FromNode => false,
            };
            let port =
                if keeps_port && may_keep_port { SourcePort::Kept } else { SourcePort::Replaced };
            Ok(flows::open(Kernel, skb, draft, port, search)? == Opened::New)
        })
    }
}

global! {
    fn report_flow(packet: &Packet) {
        report::opened(Engine::Bpf);
        OPENING.with(|it| {
            let (Opening { target, new_flow, draft, .. }, backend) =
                (&*it, &it.new_flow.choice.backend);
            if draft.kind == FlowKind::NullBinding {
                return;
            }
            target.claims(&new_flow.choice).commit(Kernel, &draft.original.src, backend);
            note_chosen(backend, draft.original.protocol, draft.service);
            least_connections::opened(&draft.original, draft.service, backend);
            let how = Served::Packet {
                engine: Engine::Bpf,
                masquerade: new_flow.source.is_masqueraded(),
            };
            report::served(&draft.original, draft.service, backend, how);
            if draft.kind != FlowKind::Encapsulated {
                it.await_answer(packet, Engine::Bpf);
            }
        });
    }
}

global! {
    /// Gives a flow its SNAT, as its first packet is about to leave.
    pub fn masquerade_flow(skb: Skb, translation: &mut Translation) -> Result<(), DropReason> {
        OPENING.with(|it| it.masquerade(skb, translation))
    }
}

impl Opening {
    fn plan(&mut self, skb: Skb) -> Result<EngineChoice, DropReason> {
        let settings = SETTINGS.value().ok_or(DropReason::Changing)?;
        let Settings { node: settings, nat, .. } = settings.view();
        let Self { target, new_flow, draft, route: query, .. } = self;
        let (route, is_node) = (&mut new_flow.route, new_flow.client == Client::Node);
        find_entry(skb, route);
        route.has_xdp = nat.has_xdp && XDP_DEVICES.find(&skb.device()).is_some();
        if is_node || route.is_switched || nat.fast_path {
            find_route(skb, &draft.translated, query, route);
        }
        let engine_choice =
            new_flow.choose_engine(Kernel, target, &draft.original.dst, (settings, nat));
        draft.fast = matches!(engine_choice, EngineChoice::FastPath | EngineChoice::Xdp);
        if is_node || new_flow.is_answered_by_switch(nat) {
            draft.origin = new_flow.route.entry;
        }
        if new_flow.source.is_masqueraded() && is_node {
            // The SNAT is done here, since the node's own packet meets no later hook of ours.
            let address = new_flow.route.masquerade_address(Kernel, &draft.translated.dst);
            draft.translated.src = address.ok_or(DropReason::Changing)?;
        } else if new_flow.source.is_masqueraded() {
            draft.masquerade = Masquerade::Pending;
        }
        Ok(engine_choice)
    }

    fn masquerade(&mut self, skb: Skb, translation: &mut Translation) -> Result<(), DropReason> {
        self.find_source(skb, translation)?;
        flows::masquerade(Kernel, skb, translation, &mut self.search)
    }

    #[inline(never)]
    fn find_source(&mut self, skb: Skb, translation: &mut Translation) -> Result<(), DropReason> {
        let (request, route) = (&mut translation.to, &mut self.new_flow.route);
        let is_at_ingress = translation.step == Step::Dnat;
        let address = if is_at_ingress
            || SETTINGS.value().is_some_and(|it| it.view().nat.has_second_subnet)
        {
            find_entry(skb, route);
            match is_at_ingress {
                true => find_route(skb, request, &mut self.route, route),
                false => find_exit(skb, request, &mut self.route, route),
            }
            route.masquerade_address(Kernel, &request.dst)
        } else {
            Kernel.device(skb.device(), |device| *device.source(request.dst.family()))
        };
        request.src = address.ok_or(DropReason::Changing)?;
        Ok(())
    }
}
