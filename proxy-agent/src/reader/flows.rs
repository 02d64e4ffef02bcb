//! The flows of Services.

use std::ops::ControlFlow;

use anyhow::{Context, Result};
use proxy_common::{
    base::net::{Addr, Peer, Protocol, Seconds},
    choose::Target,
    flow::{FlowKind, Phase, Token},
    node::nat::Engine,
    service::ServiceId,
};

use super::Reader;
use crate::{
    bpf::{clock::kernel_time, map},
    host::conntrack,
};

/// A client's connection to a frontend, on the packet path.
#[derive(Clone, Copy, Debug)]
pub struct TrackedFlow {
    pub service: ServiceId,
    pub engine: Engine,
    pub protocol: Protocol,
    pub client: Peer,
    pub frontend: Peer,
    pub backend: Peer,
    /// The node to which the flow is encapsulated.
    pub backend_node: Option<Addr>,
    /// The client as the backend sees it.
    pub source: Peer,
    pub phase: Phase,
    /// Conntrack keeps no times, so for its flows `age` and `idle` are lower bounds.
    pub age: Seconds,
    pub idle: Seconds,
}

impl Reader {
    pub(crate) fn flows(
        &self,
        wanted: impl Fn(ServiceId) -> bool,
        mut visit: impl FnMut(TrackedFlow),
    ) -> Result<()> {
        let (flows, now) = (self.pins.map(&map::FLOWS)?, kernel_time()?);
        flows.scan(|_, flow| {
            if flow.kind != FlowKind::NullBinding
                && flow.token != Token::RETIRED
                && wanted(flow.service)
            {
                visit(TrackedFlow {
                    service: flow.service,
                    engine: Engine::Bpf,
                    protocol: flow.original.protocol,
                    client: flow.original.source(),
                    frontend: flow.original.destination(),
                    backend: flow.translated.destination(),
                    backend_node: (flow.kind == FlowKind::Encapsulated).then_some(flow.snat.addr),
                    source: flow.source_at_backend(),
                    phase: flow.phase(),
                    age: now.since(flow.created),
                    idle: flow.idle(now),
                });
            }
        })?;
        if self.nat()?.consults_conntrack { self.conntrack_flows(wanted, visit) } else { Ok(()) }
    }

    /// Only its frontend shows that a conntrack entry is ours.
    fn conntrack_flows(
        &self,
        wanted: impl Fn(ServiceId) -> bool,
        mut visit: impl FnMut(TrackedFlow),
    ) -> Result<()> {
        self.ensure_on_node()?;
        let (tables, mut timeouts) = (self.tables()?, conntrack::timeouts());
        let scanned = conntrack::scan(|entry| {
            let (frontend, mut target) = (Peer::from(entry.frontend), Target::default());
            let found = target.find(
                &tables,
                &frontend.addr,
                frontend.port,
                entry.protocol,
                Engine::Conntrack,
            );
            if found.is_ok() && wanted(target.frontend.service) {
                let idle = entry.idle(&mut timeouts);
                visit(TrackedFlow {
                    service: target.frontend.service,
                    engine: Engine::Conntrack,
                    protocol: entry.protocol,
                    client: entry.client.into(),
                    frontend,
                    backend: entry.backend.into(),
                    backend_node: None,
                    source: entry.source.into(),
                    phase: entry.phase(),
                    age: idle,
                    idle,
                });
            }
            ControlFlow::Continue(())
        });
        scanned.context("cannot list conntrack's entries").and(tables.check())
    }
}
