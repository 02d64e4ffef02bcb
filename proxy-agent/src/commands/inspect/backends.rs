//! `backends`: how each backend has answered this node's handshakes and UDP flows, worst first.

use std::{cmp::Reverse, io::Write, net::SocketAddr};

use anyhow::Result;
use proxy_common::{
    base::net::Seconds,
    features::handshake::Tally,
    service::{EndpointKey, EndpointState},
};
use serde::{Deserialize, Serialize};

use super::{
    Common,
    filter::Filter,
    output::{age, milliseconds, or_none},
    view::{ServicePort, service_ports},
};
use crate::{bpf::clock::kernel_time, reader::BackendHealth};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    filter: Filter,

    /// Only backends that are failing or ejected
    #[arg(long)]
    failing: bool,

    #[command(flatten)]
    common: Common,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Item {
    service: ServicePort,
    address: SocketAddr,
    pod: Option<String>,
    state: State,
    answered: u64,
    refused: u64,
    timed_out: u64,
    failures_in_a_row: u32,
    /// The mean time of the answered handshakes.
    handshake_microseconds: Option<u64>,
    seconds_since_failure: Option<u32>,
    ejection: Option<Ejection>,
}

/// Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum State {
    Failing,
    Ejected,
    /// The backend fails its active check.
    Down,
    NotReady,
    Ready,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ejection {
    cause: String,
    age_seconds: u32,
}

pub fn run(Arguments { filter, failing, common }: &Arguments, out: &mut impl Write) -> Result<()> {
    let reader = common.reader()?;
    if !reader.counts_handshakes()? {
        writeln!(
            std::io::stderr(),
            "Nothing is being counted: the agent has --count-handshakes=off."
        )?;
    }
    let (filter, mut ports) = (filter.select(&reader)?, service_ports(&reader)?);
    ports.retain(|_, port| filter.takes_service(Some(port)));
    let (backend_health, now, mut items) = (reader.backend_health()?, kernel_time()?, Vec::new());
    for (service, endpoints) in reader.endpoints(|service| ports.contains_key(&service))? {
        for (backend, state) in endpoints {
            // Backends that this node has never tried are listed only for a named Service, since a
            // cluster has too many.
            let health = backend_health.get(&EndpointKey { service, backend }).copied();
            let health = health.or(filter.names_a_service().then(BackendHealth::default));
            if let Some(health) = health.filter(|it| it.is_bad() || !failing)
                && filter.takes_any([backend.into()])
            {
                items.push(Item::new(ports[&service].clone(), backend.into(), state, &health, now));
            }
        }
    }
    let names = reader.names()?;
    items.iter_mut().for_each(|item| item.pod = names.pod(Some(&item.service), item.address));
    items.sort_unstable_by(|a, b| a.rank().cmp(&b.rank()));
    Ok(common.output.list(out, &items, Item::HEADINGS, Item::row)?)
}

impl Item {
    pub const HEADINGS: [&str; 9] = [
        "SERVICE",
        "BACKEND",
        "STATE",
        "ANSWERED",
        "REFUSED",
        "TIMED-OUT",
        "HANDSHAKE",
        "LAST-FAILURE",
        "POD",
    ];

    fn new(
        service: ServicePort,
        address: SocketAddr,
        endpoint: EndpointState,
        health: &BackendHealth,
        now: Seconds,
    ) -> Self {
        let Tally { answered, refused, timed_out, waited, last_failure, streak, .. } = health.tally;
        Self {
            service,
            address,
            pod: None,
            state: match health.ejection {
                Some(_) if endpoint.ready || endpoint.serving => State::Ejected,
                Some(_) => State::Down,
                None if health.is_failing => State::Failing,
                None if endpoint.ready => State::Ready,
                None => State::NotReady,
            },
            answered,
            refused,
            timed_out,
            failures_in_a_row: streak,
            handshake_microseconds: waited.checked_div(answered),
            seconds_since_failure: (refused + timed_out > 0)
                .then(|| now.since(last_failure).seconds),
            ejection: health.ejection.map(|it| Ejection {
                cause: it.cause.name().into(),
                age_seconds: now.since(it.since).seconds,
            }),
        }
    }

    /// Orders by state, then by the share of failures, then by slowness.
    pub fn rank(&self) -> impl Ord {
        let failed = self.refused.saturating_add(self.timed_out) as f64;
        let share = (1e9 * failed / (failed + self.answered as f64)) as u64;
        let state = self.state.min(State::NotReady);
        (state, Reverse((share, self.handshake_microseconds)), &self.service, self.address)
    }

    pub fn row(&self) -> [String; 9] {
        [
            self.service.to_string(),
            self.address.to_string(),
            format!("{:?}", self.state),
            self.answered.to_string(),
            self.refused.to_string(),
            self.timed_out.to_string(),
            or_none(self.handshake_microseconds.map(milliseconds)),
            or_none(self.seconds_since_failure.map(|it| format!("{} ago", age(it.into())))),
            or_none(self.pod.as_ref()),
        ]
    }
}
