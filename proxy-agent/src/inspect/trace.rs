//! `trace`: backend choices and drops, as they happen.

use std::{
    collections::{HashMap, hash_map::Entry},
    io::{self, Write},
    net::SocketAddr,
};

use anyhow::Result;
use jiff::Timestamp;
use proxy_common::event::{Event, Path};
use serde::Serialize;

use super::{
    Common,
    filter::Filter,
    output::{self, or_none},
    view::{ServicePort, path_name},
};

const HEADINGS: [&str; 6] = ["TIME", "PATH", "SERVICE", "CLIENT", "FRONTEND", "RESULT"];
/// A stream cannot be measured first. These fit IPv4.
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
    /// A socket that connects has no address yet.
    client: Option<SocketAddr>,
    frontend: SocketAddr,
    backend: Option<SocketAddr>,
    masquerade: bool,
    drop_reason: Option<&'static str>,
    /// Only a flow of the packet path has one.
    engine: Option<&'static str>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let (reader, json) = (arguments.common.reader()?, arguments.common.output.is_json());
    let mut listener = reader.listen()?;
    writeln!(io::stderr(), "Listening. Press Ctrl-C to stop.")?;
    if !json {
        output::line(out, &HEADINGS.map(String::from), WIDTHS)?;
    }
    // An id is a digest of the name, so it never comes to mean another.
    let mut ports = HashMap::new();
    let mut left = arguments.count.unwrap_or(u64::MAX);
    while left > 0 {
        out.flush()?;
        for event in listener.receive()? {
            if let Entry::Vacant(entry) = ports.entry(event.service)
                && let Some(label) = reader.label(event.service)?
            {
                entry.insert(ServicePort::from(label));
            }
            let item = Item::new(&event, ports.get(&event.service));
            if left > 0 && arguments.takes(&item) {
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
    fn takes(&self, item: &Item) -> bool {
        let addresses = [item.client, Some(item.frontend), item.backend];
        (item.drop_reason.is_some() || !self.drops)
            && self.filter.takes_service(item.service)
            && self.filter.takes_any(addresses.into_iter().flatten())
    }
}

impl<'a> Item<'a> {
    fn new(event: &Event, service: Option<&'a ServicePort>) -> Self {
        Self {
            time: Timestamp::now(),
            path: path_name(event.path),
            service,
            protocol: if event.is_opaque { "unknown".into() } else { event.protocol.to_string() },
            client: (event.path == Path::Packet).then_some(event.client.into()),
            frontend: event.frontend.into(),
            backend: (!event.dropped).then_some(event.backend.into()),
            masquerade: event.masquerade,
            drop_reason: event.dropped.then_some(event.reason.name()),
            engine: (event.path == Path::Packet && !event.dropped).then_some(event.engine.name()),
        }
    }

    fn row(&self) -> [String; 6] {
        let result = match self.drop_reason {
            Some(reason) => format!("drop: {reason}"),
            None => {
                let masquerade = if self.masquerade { " (masquerade)" } else { "" };
                let engine = self.engine.map(|engine| format!(" by {engine}")).unwrap_or_default();
                format!("{}{masquerade}{engine}", or_none(self.backend))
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
