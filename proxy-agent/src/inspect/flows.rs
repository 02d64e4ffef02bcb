//! `flows`: the connections that the packet path translates.

use std::{io::Write, net::SocketAddr};

use anyhow::Result;
use proxy_common::flow::Phase;
use serde::Serialize;

use super::{
    Common,
    filter::{Filter, service_ports},
    output::{age, or_none},
    view::ServicePort,
};
use crate::dataplane::TrackedFlow;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    filter: Filter,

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
}

pub fn run(Arguments { filter, common }: &Arguments, out: &mut impl Write) -> Result<()> {
    let reader = common.reader()?;
    let (ports, mut items) = (service_ports(&reader)?, Vec::new());
    reader.flows(
        |service| filter.takes_service(ports.get(&service)),
        |flow| {
            let item = Item::new(&flow, ports.get(&flow.service));
            if filter.takes_any([item.client, item.frontend, item.backend, item.source]) {
                items.push(item);
            }
        },
    )?;
    items.sort_unstable();
    let headings = ["SERVICE", "CLIENT", "FRONTEND", "BACKEND", "SEEN-AS", "STATE", "AGE", "IDLE"];
    Ok(common.output.list(out, &items, headings, Item::row)?)
}

impl<'a> Item<'a> {
    fn new(flow: &TrackedFlow, service: Option<&'a ServicePort>) -> Self {
        Self {
            service,
            protocol: flow.request.protocol.to_string(),
            client: flow.request.source().into(),
            frontend: flow.request.destination().into(),
            backend: flow.backend.into(),
            source: flow.source.into(),
            state: match flow.phase {
                Phase::Opening => "Opening",
                Phase::Answered => "Answered",
                Phase::Established => "Established",
                Phase::HalfClosed => "HalfClosed",
                Phase::Closed => "Closed",
            },
            age_seconds: flow.age.seconds,
            idle_seconds: flow.idle.seconds,
        }
    }

    fn row(&self) -> [String; 8] {
        [
            or_none(self.service),
            self.client.to_string(),
            format!("{}/{}", self.frontend, self.protocol),
            self.backend.to_string(),
            self.source.to_string(),
            self.state.into(),
            age(self.age_seconds.into()),
            age(self.idle_seconds.into()),
        ]
    }
}
