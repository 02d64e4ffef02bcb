//! `--flow-log`: a JSON line on standard output for each new connection or drop.

use std::{
    io::{self, BufWriter, Write},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use proxy_common::event::EventScope;
use serde_json::json;

use super::interface::{Context, Feature, Trigger};
use crate::{
    options::FlowLogMode,
    problems::{Problems, Work},
    reader::{Batch, Reader, Record},
};

const WINDOW: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct FlowLog {
    has_started: bool,
}

impl Feature for FlowLog {
    /// A full pipe must hold up nothing else, so the log has a thread of its own.
    fn update(&mut self, _: Trigger, Context { shared, dataplane, .. }: &mut Context) {
        let scope = match shared.config.flow_log {
            FlowLogMode::Off => return,
            FlowLogMode::Failures => EventScope::Failures,
            FlowLogMode::All => EventScope::All,
        };
        if !self.has_started {
            let writer = Writer {
                reader: Reader::of(dataplane.pins()),
                scope,
                rate: shared.config.flow_log_rate,
                omitted: shared.metrics.flow_log_omitted.clone(),
                problems: shared.problems.clone(),
            };
            let started =
                thread::Builder::new().name("flow-log".into()).spawn(move || writer.run());
            let started = started.context("cannot start a thread");
            self.has_started = shared.problems.report(Work::FlowLog, started).is_some();
        }
    }
}

struct Writer {
    reader: Reader,
    scope: EventScope,
    /// The lines for each [`WINDOW`]. Failures have as many again, so that successes hide none.
    rate: u32,
    omitted: Counter,
    problems: Problems,
}

impl Writer {
    fn run(self) {
        loop {
            self.problems.report(Work::FlowLog, self.follow());
            thread::sleep(RETRY);
        }
    }

    /// Returns only if something fails.
    fn follow(&self) -> Result<()> {
        let (mut listener, mut out) =
            (self.reader.listen(self.scope)?, BufWriter::new(io::stdout()));
        loop {
            let (began, before, mut budgets) = (Instant::now(), self.omitted.get(), [self.rate; 2]);
            while began.elapsed() < WINDOW {
                let Batch { mut events, lost } = listener.receive()?;
                let count = events.len();
                events.retain(|event| {
                    let budget = &mut budgets[usize::from(event.is_failure())];
                    budget.checked_sub(1).inspect(|&left| *budget = left).is_some()
                });
                self.omitted.inc_by(lost + (count - events.len()) as u64);
                if !events.is_empty() {
                    let names = self.reader.names()?;
                    events.iter().try_for_each(|it| line(&mut out, &Record::new(it, &names)?))?;
                    out.flush().context("cannot write to standard output")?;
                }
            }
            if let omitted @ 1.. = self.omitted.get() - before {
                line(&mut out, &json!({ "time": Timestamp::now(), "omitted": omitted }))?;
                out.flush()?;
            }
            self.problems.report(Work::FlowLog, Ok(()));
        }
    }
}

/// One write for each line, so that the buffer is never flushed in the middle of one.
fn line(out: &mut impl Write, value: &impl serde::Serialize) -> Result<()> {
    let line = serde_json::to_string(value)? + "\n";
    out.write_all(line.as_bytes()).context("cannot write to standard output")
}
