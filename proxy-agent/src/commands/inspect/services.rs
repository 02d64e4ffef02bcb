//! `services`: every frontend, with its policy and backends.

use std::io::Write;

use anyhow::Result;
use proxy_common::service::EndpointKey;
use serde::Serialize;

use super::{
    Common,
    filter::Filter,
    output::{self, NONE, joined, or_none},
    view::{Backend, Frontend, ServicePort, service_ports},
};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    filter: Filter,

    /// Print a row for each backend, with its state, weight and open connections
    #[arg(short, long)]
    backends: bool,

    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Item<'a> {
    service: &'a ServicePort,
    frontend: Frontend,
    backends: Vec<Backend>,
}

pub fn run(Arguments { filter, backends, common }: &Arguments, out: &mut impl Write) -> Result<()> {
    let reader = common.reader()?;
    let filter = filter.select(&reader)?;
    let mut ports = service_ports(&reader)?;
    ports.retain(|_, port| filter.takes_service(Some(port)));
    let endpoints = reader.endpoints(|service| ports.contains_key(&service))?;
    let ejections = reader.ejections()?;
    let shares = reader.shares(backends.then_some(|service| ports.contains_key(&service)))?;
    let source_ranges = reader.source_ranges()?;

    let mut frontends: Vec<_> = (reader.frontends()?.into_iter())
        .filter_map(|(key, frontend)| Some((ports.get(&frontend.service)?, key, frontend)))
        .collect();
    frontends.sort_unstable_by_key(|&(port, key, frontend)| (port, frontend.kind, key));
    let items = frontends.into_iter().map(|(service, key, frontend)| Item {
        service,
        frontend: Frontend::new(&key, &frontend, &source_ranges),
        backends: (endpoints.get(&frontend.service).into_iter().flatten())
            .map(|&(backend, state)| {
                let key = EndpointKey { service: frontend.service, backend };
                Backend::new(
                    &key,
                    state,
                    state.is_in(frontend.policy),
                    (ejections.get(&key), &shares),
                )
            })
            .collect(),
    });
    let items: Vec<_> = items
        .filter(|item| {
            let backends = item.backends.iter().map(|backend| backend.address);
            filter.takes_any(backends.chain([item.frontend.address]))
        })
        .collect();

    if *backends && !common.output.is_json() && !items.is_empty() {
        let headings =
            ["SERVICE", "FRONTEND", "BACKEND", "STATE", "NODE", "ELIGIBLE", "WEIGHT", "OPEN"];
        return Ok(output::table(out, headings, items.iter().flat_map(Item::backend_rows))?);
    }
    let headings = ["SERVICE", "TYPE", "FRONTEND", "POLICY", "OPTIONS", "ELIGIBLE", "BACKENDS"];
    Ok(common.output.list(out, &items, headings, Item::row)?)
}

impl Item<'_> {
    fn row(&self) -> [String; 7] {
        const SHOWN: usize = 3;
        let eligible = self.backends.iter().filter(|backend| backend.eligible);
        let count = eligible.clone().count();
        let more = if count > SHOWN { format!(" + {} more", count - SHOWN) } else { String::new() };
        [
            self.service.to_string(),
            self.frontend.kind.into(),
            self.frontend.to_string(),
            self.frontend.policy.into(),
            joined(self.frontend.options()),
            format!("{count}/{}", self.backends.len()),
            joined(eligible.take(SHOWN).map(|backend| backend.address)) + &more,
        ]
    }

    fn backend_rows(&self) -> Vec<[String; 8]> {
        let (service, frontend) = (self.service.to_string(), self.frontend.to_string());
        if self.backends.is_empty() {
            return vec![[&service, &frontend, NONE, "", "", "", "", ""].map(String::from)];
        }
        let row = |backend: &Backend| {
            let (address, eligible) = (backend.address.to_string(), backend.eligible.to_string());
            let (weight, open) = (backend.weight.to_string(), or_none(backend.open_connections));
            let (condition, place) = (backend.condition(), backend.place());
            [&service, &frontend, &address, condition, place, &eligible, &weight, &open]
                .map(String::from)
        };
        self.backends.iter().map(row).collect()
    }
}
