//! Tracked flows, each put together from its two or four map entries.

use anyhow::Result;
use proxy_common::{
    flow::{self, Direction, FlowKey, FlowKind, Hook, Phase},
    net::{Peer, Seconds},
    service::ServiceId,
};

use super::Reader;
use crate::dataplane::{kernel_time, map};

/// A client's connection to a frontend, on the packet path.
#[derive(Clone, Copy, Debug)]
pub struct TrackedFlow {
    pub service: ServiceId,
    /// The client's packets as they come.
    pub request: FlowKey,
    pub backend: Peer,
    /// The client as the backend sees it.
    pub source: Peer,
    pub phase: Phase,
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
        let entry = |key: FlowKey| flows.get(&key).ok().flatten();
        Ok(flows.scan(|key, request| {
            // Without its reply entry, a flow is being opened or removed at this moment.
            if request.direction == Direction::Request
                && matches!(request.kind, FlowKind::Service | FlowKind::FromNode)
                && wanted(request.service)
                && let Some(reply) = entry(request.to.answer())
                && reply.token == request.token
            {
                let second_leg = (request.kind == FlowKind::Service && request.masquerade)
                    .then(|| entry(FlowKey { hook: Hook::Egress, ..request.to }))
                    .flatten();
                visit(TrackedFlow {
                    service: request.service,
                    request: key,
                    backend: request.to.destination(),
                    source: second_leg.unwrap_or(request).to.source(),
                    phase: Phase::of(&request, &reply),
                    age: now.since(request.created),
                    idle: flow::idle(&request, &reply, now),
                });
            }
        })?)
    }
}
