//! `trace`: new connections and drops, as they happen.

use std::{
    io::{self, Write},
    time::Instant,
};

use anyhow::Result;
use proxy_common::event::EventScope;

use super::{
    Common,
    filter::{Filter, Selection},
    output::{self, milliseconds, or_none},
};
use crate::{
    reader::{Batch, Record},
    util::duration::GoDuration,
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

    /// Stop after this long [default: never, or through kubectl 1h]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<GoDuration>,

    #[command(flatten)]
    common: Common,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let (reader, json) = (arguments.common.reader()?, arguments.common.output.is_json());
    let filter = arguments.filter.select(&reader)?;
    let mut listener =
        reader.listen(if arguments.drops { EventScope::Failures } else { EventScope::All })?;
    writeln!(io::stderr(), "Listening. Press Ctrl-C to stop.")?;
    if !json {
        output::line(out, &HEADINGS.map(String::from), WIDTHS)?;
    }
    let (began, mut left) = (Instant::now(), arguments.count.unwrap_or(u64::MAX));
    while left > 0 && arguments.timeout.is_none_or(|it| began.elapsed() < it.0) {
        out.flush()?;
        let (Batch { events, lost }, names) = (listener.receive()?, reader.names()?);
        for event in events {
            let record = Record::new(&event, &names)?;
            if left > 0 && arguments.takes(&filter, &record) {
                left -= 1;
                if json {
                    writeln!(out, "{}", serde_json::to_string(&record)?)?;
                } else {
                    output::line(out, &row(&record), WIDTHS)?;
                }
            }
        }
        if lost > 0 {
            listener.count_lost(lost)?;
            writeln!(io::stderr(), "Lost {lost} events: they came faster than they were read.")?;
        }
    }
    Ok(())
}

impl Arguments {
    fn takes(&self, filter: &Selection, record: &Record) -> bool {
        let addresses = [record.client, Some(record.frontend), record.backend];
        (record.drop_reason.is_some() || !self.drops)
            && filter.takes_service(record.service.as_ref())
            && filter.takes_any(addresses.into_iter().flatten())
    }
}

fn row(record: &Record) -> [String; 6] {
    let result = match record.drop_reason {
        Some(reason) => format!("drop: {reason}"),
        None => {
            let pod = record.pod.as_ref().map(|pod| format!(" {pod}")).unwrap_or_default();
            let masquerade = if record.masquerade { " (masquerade)" } else { "" };
            let engine = record.engine.map(|engine| format!(" by {engine}")).unwrap_or_default();
            let outcome =
                record.outcome.map(|it| format!(": {}", it.replace('_', " "))).unwrap_or_default();
            let time =
                record.handshake_microseconds.map(|it| format!(" in {}", milliseconds(it.into())));
            format!(
                "{}{pod}{masquerade}{engine}{outcome}{}",
                or_none(record.backend),
                time.unwrap_or_default()
            )
        }
    };
    [
        record.time.strftime("%H:%M:%S%.3f").to_string(),
        record.path.into(),
        or_none(record.service.as_ref()),
        or_none(record.client),
        format!("{}/{}", record.frontend, record.protocol),
        result,
    ]
}
