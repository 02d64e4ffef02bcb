//! `flows`: the connections of both paths, and those that are offloaded.

use std::{io::Write, net::SocketAddr};

use anyhow::Result;
use proxy_common::{
    base::net::{Protocol, Seconds},
    features::socket::Connected,
    flow::Phase,
    node::nat::Path,
};
use serde::Serialize;

use super::{
    Common,
    filter::Filter,
    output::{age, or_none},
    view::{ServicePort, service_ports},
};
use crate::{
    bpf::clock::kernel_time,
    reader::{OffloadedFlow, TrackedFlow},
};

/// Stands for no engine, and for no path.
const NONE: &str = "none";

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    filter: Filter,

    /// Only flows that skip the stack at this moment
    #[arg(long)]
    offloaded: bool,

    #[command(flatten)]
    common: Common,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
struct Item<'a> {
    /// `None` for a flow that has outlived its Service.
    service: Option<&'a ServicePort>,
    protocol: String,
    client: SocketAddr,
    frontend: SocketAddr,
    backend: SocketAddr,
    source: SocketAddr,
    state: &'static str,
    age_seconds: u32,
    idle_seconds: u32,
    engine: &'static str,
    offloaded: bool,
    path: &'static str,
    /// The backend's.
    pod: Option<String>,
}

pub fn run(
    Arguments { filter, offloaded, common }: &Arguments,
    out: &mut impl Write,
) -> Result<()> {
    let reader = common.reader()?;
    let filter = filter.select(&reader)?;
    let (ports, mut items) = (service_ports(&reader)?, Vec::new());
    let is_wanted = |service| filter.takes_service(ports.get(&service));
    let is_shown = |item: &Item| {
        let addresses = [item.client, item.frontend, item.backend, item.source];
        filter.takes_any(addresses) && (item.offloaded || !offloaded)
    };
    let mut leased = reader.offloaded()?;
    reader.flows(is_wanted, |flow| {
        let lease = leased.remove(&(flow.protocol, flow.client, flow.frontend));
        items.extend(Some(Item::new(&flow, ports.get(&flow.service), lease)).filter(is_shown));
    })?;
    let (sockets, now) = (reader.sockets()?, kernel_time()?);
    for socket in sockets.iter().filter(|socket| is_wanted(socket.service)) {
        let lease = leased.remove(&(Protocol::Tcp, socket.client, socket.backend));
        items.extend(
            Some(Item::of_socket(socket, now, ports.get(&socket.service), lease)).filter(is_shown),
        );
    }
    let untracked = leased.values().filter(|flow| is_wanted(flow.service));
    items.extend(untracked.map(|it| Item::untracked(it, ports.get(&it.service))).filter(is_shown));
    let names = reader.names()?;
    items.iter_mut().for_each(|item| item.pod = names.pod(item.service, item.backend));
    items.sort_unstable();
    let headings = [
        "SERVICE",
        "CLIENT",
        "FRONTEND",
        "BACKEND",
        "SEEN-AS",
        "STATE",
        "AGE",
        "IDLE",
        "ENGINE",
        "OFFLOADED",
        "PATH",
        "POD",
    ];
    Ok(common.output.list(out, &items, headings, Item::row)?)
}

impl<'a> Item<'a> {
    fn new(
        flow: &TrackedFlow,
        service: Option<&'a ServicePort>,
        lease: Option<OffloadedFlow>,
    ) -> Self {
        Self {
            service,
            protocol: flow.protocol.to_string(),
            client: flow.client.into(),
            frontend: flow.frontend.into(),
            backend: flow.backend.into(),
            // Only the offload's lease shows a masquerade that the CNI adds.
            source: lease.map_or(flow.source, |lease| lease.source).into(),
            state: state_name(flow.phase),
            age_seconds: flow.age.seconds,
            idle_seconds: flow.idle.seconds,
            engine: flow.engine.name(),
            offloaded: lease.is_some(),
            path: Path::Packet.name(),
            pod: None,
        }
    }

    fn of_socket(
        socket: &Connected,
        now: Seconds,
        service: Option<&'a ServicePort>,
        lease: Option<OffloadedFlow>,
    ) -> Self {
        Self {
            service,
            protocol: Protocol::Tcp.to_string(),
            client: socket.client.into(),
            frontend: socket.frontend.into(),
            backend: socket.backend.into(),
            source: lease.map_or(socket.client, |lease| lease.source).into(),
            state: state_name(socket.state.phase()),
            age_seconds: now.since(socket.created).seconds,
            idle_seconds: 0,
            engine: NONE,
            offloaded: lease.is_some(),
            path: Path::Socket.name(),
            pod: None,
        }
    }

    /// A flow that another node has translated, or that needs no translation. Only the offload's
    /// lease records it.
    fn untracked(flow: &OffloadedFlow, service: Option<&'a ServicePort>) -> Self {
        Self {
            service,
            protocol: flow.protocol.to_string(),
            client: flow.client.into(),
            frontend: flow.destination.into(),
            backend: flow.backend.into(),
            source: flow.source.into(),
            state: state_name(Phase::Established),
            age_seconds: 0,
            idle_seconds: 0,
            engine: NONE,
            offloaded: true,
            path: NONE,
            pod: None,
        }
    }

    fn row(&self) -> [String; 12] {
        let time = |seconds: u32, keeper| or_none((keeper != NONE).then(|| age(seconds.into())));
        [
            or_none(self.service),
            self.client.to_string(),
            format!("{}/{}", self.frontend, self.protocol),
            self.backend.to_string(),
            self.source.to_string(),
            self.state.into(),
            time(self.age_seconds, self.path),
            time(self.idle_seconds, self.engine),
            self.engine.into(),
            self.offloaded.to_string(),
            self.path.into(),
            or_none(self.pod.as_ref()),
        ]
    }
}

fn state_name(phase: Phase) -> &'static str {
    match phase {
        Phase::Opening => "Opening",
        Phase::Answered => "Answered",
        Phase::Established => "Established",
        Phase::HalfClosed => "HalfClosed",
        Phase::Closed => "Closed",
    }
}
