//! An event with its names, as `trace` and the flow log print it.

use std::net::SocketAddr;

use anyhow::Result;
use jiff::Timestamp;
use proxy_common::{event::Event, features::handshake::Outcome, node::nat::Path};
use serde::Serialize;

use crate::{
    bpf::clock::time_of,
    reader::names::{Names, ServicePort},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub time: Timestamp,
    pub path: &'static str,
    pub service: Option<ServicePort>,
    pub protocol: String,
    /// A socket has no address before its handshake.
    pub client: Option<SocketAddr>,
    pub frontend: SocketAddr,
    pub backend: Option<SocketAddr>,
    /// The backend's.
    pub pod: Option<String>,
    pub masquerade: bool,
    pub drop_reason: Option<&'static str>,
    /// Only a flow of the packet path has an engine.
    pub engine: Option<&'static str>,
    /// The outcome of the TCP handshake.
    pub outcome: Option<&'static str>,
    /// The time until the handshake was answered or refused.
    pub handshake_microseconds: Option<u32>,
}

impl Record {
    pub fn new(event: &Event, names: &Names) -> Result<Self> {
        let outcome = Some(event.outcome).filter(|&outcome| outcome != Outcome::Unknown);
        let service = names.service(event.service)?;
        let backend = (!event.dropped).then_some(SocketAddr::from(event.backend));
        Ok(Self {
            time: time_of(event.time)?,
            path: event.path.name(),
            protocol: if event.is_opaque { "unknown".into() } else { event.protocol.to_string() },
            client: (event.path == Path::Packet || !event.client.addr.is_unspecified())
                .then_some(event.client.into()),
            frontend: event.frontend.into(),
            pod: backend.and_then(|backend| names.pod(service.as_ref(), backend)),
            service,
            backend,
            masquerade: event.masquerade,
            drop_reason: event.dropped.then_some(event.reason.name()),
            engine: (event.path == Path::Packet && !event.dropped).then_some(event.engine.name()),
            outcome: outcome.map(Outcome::name),
            handshake_microseconds: outcome
                .filter(|&it| it != Outcome::TimedOut)
                .map(|_| event.waited.micros),
        })
    }
}
