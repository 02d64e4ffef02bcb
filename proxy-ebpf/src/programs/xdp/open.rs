//! Opens the flows of direct return in the driver.
//!
//! Whatever is not encapsulated is left to TC, which chooses again. So only a choice that TC would
//! repeat is made here: one without affinity, round-robin or least connections.

use proxy_common::{
    base::{
        net::Protocol,
        platform::{Platform, Shared},
    },
    choose::{CommitMode, NewFlow, Tables, Target},
    features::{conntrack::Entry, dsr::DsrPath, offload::Moment},
    flow::{
        Flow, FlowKind, Signal, Step,
        table::{self as flows, FlowTable, Opened, Translation},
    },
    node::nat::Engine,
    service::Algorithm,
    settings::Settings,
};

use crate::{
    choose::is_agent_running,
    features::{dsr, tag},
    flow,
    kernel::{Kernel, Single, Xdp, conntrack::Query, global},
    maps::{FLOW_CENSUS, SETTINGS, scratch},
    parse::Packet,
    report::{self, Served},
};

/// In one [`Moment`] on one processor: about 60,000 flows a second.
const MOST_RECORDED: u32 = 1024;

/// Only `moment`, `opened` and `draft.id` last from one packet to the next.
#[repr(C)]
struct Opening {
    target: Target,
    new_flow: NewFlow,
    draft: Flow,
    query: Query,
    entry: Entry,
    moment: Moment,
    /// How many flows this processor has opened in that moment.
    opened: u32,
}

scratch!(OPENING, "xdp_opening", Opening);

/// Whether a packet without a flow is to be encapsulated. If so, `translation` says how.
pub fn choose(frame: Xdp, packet: &Packet, translation: &mut Translation) -> bool {
    dsr::is_on()
        && packet.segment.signal != Signal::None
        && Kernel.may_have_frontend(packet.key.dst_port)
        && choose_in_driver(frame, packet, translation)
}

global! {
    fn choose_in_driver(frame: Xdp, packet: &Packet, translation: &mut Translation) -> bool {
        OPENING.with(|it| {
            let is_chosen = it.choose(frame, packet).is_some() && it.draft(frame, packet).is_some();
            if is_chosen {
                (translation.to, translation.backend_node) = (it.draft.translated, it.draft.snat.addr);
                (translation.kind, translation.step) = (FlowKind::Encapsulated, Step::Dnat);
            }
            is_chosen
        })
    }
}

global! {
    /// Records the flow that was chosen, where that is needed. Returns whether its packet may go.
    pub fn record_in_driver(packet: &Packet, now: u32) -> bool {
        OPENING.with(|it| it.record(packet, Moment { units: now }))
    }
}

impl Opening {
    #[inline(never)]
    fn choose(&mut self, frame: Xdp, packet: &Packet) -> Option<()> {
        // Without an agent, TC looks for a kube-proxy that has come back.
        let (settings, key) = (SETTINGS.value().filter(|_| is_agent_running())?, &packet.key);
        let Settings { node, nat, .. } = settings.view();
        let Self { target, new_flow, draft, .. } = self;
        target.find(Kernel, &key.dst, key.dst_port, key.protocol, nat.engine).ok()?;
        new_flow.client =
            Kernel.device(frame.device(), |it| node.pod_test(packet.family).client(key.src, it))?;
        let algorithm = target.frontend.algorithm;
        let is_repeatable = (algorithm == Algorithm::Random || algorithm.is_hashed())
            && !target.frontend.has_affinity();
        let may_open = packet.may_open_flow() || dsr::is_resumable(target, new_flow);
        (is_repeatable && may_open && !key.dst.is_loopback()).then_some(())?;
        // The epoch is read before choosing, so that the next packet notices a change in between.
        draft.epoch = node.epoch;
        let NewFlow { choice, client, .. } = new_flow;
        (choice.client, choice.commit_mode) = (key.source(), CommitMode::None);
        choice.entropy = tag::digest_of(packet).entropy();
        target.choose(Kernel, choice, *client, node).ok()
    }

    #[inline(never)]
    fn draft(&mut self, frame: Xdp, packet: &Packet) -> Option<()> {
        let Self { target, new_flow: NewFlow { choice, client, .. }, draft, query, entry, .. } =
            self;
        let (settings, epoch) = (SETTINGS.value()?, draft.epoch);
        draft.reset(&packet.key, FlowKind::Encapsulated, Kernel.now());
        (draft.translated.dst, draft.translated.dst_port) =
            (choice.backend.addr, choice.backend.port);
        (draft.service, draft.epoch) = (target.frontend.service, epoch);
        let Settings { node, nat, .. } = settings.view();
        let flow = (&*choice, *client, frame.device());
        let path = DsrPath::of(Kernel, target, flow, node, &mut draft.snat.addr)?;
        let is_resumed = !packet.may_open_flow();
        (path == DsrPath::Encapsulated || (path == DsrPath::NoAgent && is_resumed)).then_some(())?;
        // A flow from before direct return was turned on stays with conntrack.
        let is_held = nat.consults_conntrack && packet.segment.signal != Signal::Syn && {
            query.set_tuple(&packet.key);
            query.read(frame, entry).is_some() && entry.holds_packet()
        };
        (!is_held).then_some(())
    }

    /// Maglev chooses the same backend for every packet. So in a flood its flows go unrecorded, and
    /// the table keeps its room and the processor its time.
    fn record(&mut self, packet: &Packet, now: Moment) -> bool {
        let is_hashed = dsr::is_resumable(&self.target, &self.new_flow);
        if !(is_hashed && self.is_flooded(now)) {
            let created = self.draft.created;
            flow::note(&mut self.draft, true, &packet.segment, created);
            match flows::open_one_way(Kernel, &mut self.draft) {
                Ok(Opened::New) => report::opened(Engine::Bpf),
                Ok(Opened::Joined) => return true,
                Err(_) => return false,
            }
        } else if packet.key.protocol == Protocol::Udp || !packet.may_open_flow() {
            // Only a SYN shows that an unrecorded flow is new.
            return true;
        }
        let how = Served::Packet { engine: Engine::Bpf, masquerade: false };
        report::served(
            &self.draft.original,
            self.draft.service,
            &self.new_flow.choice.backend,
            how,
        );
        true
    }

    fn is_flooded(&mut self, now: Moment) -> bool {
        self.opened = if self.moment == now { self.opened.saturating_add(1) } else { 1 };
        self.moment = now;
        let room = u64::from(Kernel.settings().capacity) / 4 * 3;
        self.opened > MOST_RECORDED
            || FLOW_CENSUS.value().is_some_and(|it| it.read(|it| it.used() > room))
    }
}
