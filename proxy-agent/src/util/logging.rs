//! The log: text or JSON lines on standard error.

use std::{
    io::{self, IsTerminal},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{Layer, filter::Targets, fmt, layer::Context, prelude::*};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Counts the warnings that have been logged.
#[derive(Clone, Default)]
pub struct Warnings(Arc<AtomicUsize>);

impl Warnings {
    pub fn count(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        self.0.fetch_add((*event.metadata().level() == Level::WARN).into(), Relaxed);
    }
}

/// Logs without times, for a command that ends at once.
pub fn start_for_people() -> Warnings {
    let lines = fmt().with_writer(io::stderr).log_internal_errors(false).with_target(false);
    let (lines, warnings) =
        (lines.without_time().with_ansi(io::stderr().is_terminal()), Warnings::default());
    let _ = lines.finish().with(warnings.clone()).try_init();
    warnings
}

/// `verbosity` is kube-proxy's `-v`. Only the first call has an effect.
pub fn start(format: LogFormat, verbosity: u32) {
    let (ours, libraries) = match verbosity {
        0..2 => (Level::INFO, Level::WARN),
        2..4 => (Level::DEBUG, Level::WARN),
        4..6 => (Level::TRACE, Level::WARN),
        6.. => (Level::TRACE, Level::DEBUG),
    };
    let filter = Targets::new()
        .with_default(libraries)
        .with_target("proxy_agent", ours)
        // kube logs each failed request, which our source reports once and with its cause.
        .with_target("kube_client::client::builder", (verbosity >= 6).then_some(libraries))
        // The kernel programs are silent unless `--bpf-log` is given.
        .with_target("proxy_ebpf", Level::TRACE);
    // Reporting a failed write would panic where standard error is a closed pipe.
    let lines = fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_target(false).with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
}
