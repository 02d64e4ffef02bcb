//! `trace`: new connections and drops, as they happen.

mod pending;

use std::{
    collections::{HashMap, hash_map::Entry},
    io::{self, Write},
    net::SocketAddr,
    time::Instant,
};

use anyhow::Result;
use jiff::Timestamp;
use proxy_common::{event::Event, features::handshake::Outcome, node::nat::Path};
use serde::Serialize;

use self::pending::Pending;
use super::{
    Common,
    filter::{Filter, Selection},
    output::{self, milliseconds, or_none},
    view::{ServicePort, path_name},
};

const HEADINGS: [&str; 6] = ["TIME", "PATH", "SERVICE", "CLIENT", "FRONTEND", "RESULT"];
/// The columns of a stream cannot be measured in advance. These widths fit IPv4.
const WIDTHS: [usize; 6] = [12, 6, 28, 21, 23, 0];

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    filter: Filter,

    /// Only drops and refusals
    #[arg(long)]
    drops: bool,

    /// Stop after this many events
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,

    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Item<'a> {
    time: Timestamp,
    path: &'static str,
    service: Option<&'a ServicePort>,
    protocol: String,
    /// A socket has no address before its handshake.
    client: Option<SocketAddr>,
    frontend: SocketAddr,
    backend: Option<SocketAddr>,
    masquerade: bool,
    drop_reason: Option<&'static str>,
    /// Only a flow of the packet path has an engine.
    engine: Option<&'static str>,
    /// The outcome of the TCP handshake.
    outcome: Option<&'static str>,
    /// The time until the handshake was answered or refused.
    handshake_microseconds: Option<u32>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let (reader, json) = (arguments.common.reader()?, arguments.common.output.is_json());
    let filter = arguments.filter.select(&reader)?;
    let mut pending = reader.counts_handshakes()?.then(Pending::default);
    let mut listener = reader.listen()?;
    writeln!(io::stderr(), "Listening. Press Ctrl-C to stop.")?;
    if !json {
        output::line(out, &HEADINGS.map(String::from), WIDTHS)?;
    }
    // Names can be cached, because an id is a digest of the name and never comes to mean another.
    let mut ports = HashMap::new();
    let mut left = arguments.count.unwrap_or(u64::MAX);
    while left > 0 {
        out.flush()?;
        let mut events = listener.receive()?;
        if let Some(pending) = &mut pending {
            events = pending.sift(events, Instant::now());
        }
        for event in events {
            if let Entry::Vacant(entry) = ports.entry(event.service)
                && let Some(label) = reader.label(event.service)?
            {
                entry.insert(ServicePort::from(label));
            }
            let item = Item::new(&event, ports.get(&event.service));
            if left > 0 && arguments.takes(&filter, &item) {
                left -= 1;
                if json {
                    writeln!(out, "{}", serde_json::to_string(&item)?)?;
                } else {
                    output::line(out, &item.row(), WIDTHS)?;
                }
            }
        }
        if let lost @ 1.. = listener.take_lost()? {
            writeln!(io::stderr(), "Lost {lost} events: they came faster than they were read.")?;
        }
    }
    Ok(())
}

impl Arguments {
    fn takes(&self, filter: &Selection, item: &Item) -> bool {
        let addresses = [item.client, Some(item.frontend), item.backend];
        (item.drop_reason.is_some() || !self.drops)
            && filter.takes_service(item.service)
            && filter.takes_any(addresses.into_iter().flatten())
    }
}

impl<'a> Item<'a> {
    fn new(event: &Event, service: Option<&'a ServicePort>) -> Self {
        let outcome = Some(event.outcome).filter(|&outcome| outcome != Outcome::Unknown);
        Self {
            time: Timestamp::now(),
            path: path_name(event.path),
            service,
            protocol: if event.is_opaque { "unknown".into() } else { event.protocol.to_string() },
            client: (event.path == Path::Packet || outcome.is_some())
                .then_some(event.client.into()),
            frontend: event.frontend.into(),
            backend: (!event.dropped).then_some(event.backend.into()),
            masquerade: event.masquerade,
            drop_reason: event.dropped.then_some(event.reason.name()),
            engine: (event.path == Path::Packet && !event.dropped).then_some(event.engine.name()),
            outcome: outcome.map(Outcome::name),
            handshake_microseconds: outcome
                .filter(|&it| it != Outcome::TimedOut)
                .map(|_| event.waited.micros),
        }
    }

    fn row(&self) -> [String; 6] {
        let result = match self.drop_reason {
            Some(reason) => format!("drop: {reason}"),
            None => {
                let masquerade = if self.masquerade { " (masquerade)" } else { "" };
                let engine = self.engine.map(|engine| format!(" by {engine}")).unwrap_or_default();
                let outcome = self
                    .outcome
                    .map(|it| format!(": {}", it.replace('_', " ")))
                    .unwrap_or_default();
                let time = self
                    .handshake_microseconds
                    .map(|it| format!(" in {}", milliseconds(it.into())));
                format!(
                    "{}{masquerade}{engine}{outcome}{}",
                    or_none(self.backend),
                    time.unwrap_or_default()
                )
            }
        };
        [
            self.time.strftime("%H:%M:%S%.3f").to_string(),
            self.path.into(),
            or_none(self.service),
            or_none(self.client),
            format!("{}/{}", self.frontend, self.protocol),
            result,
        ]
    }
}
