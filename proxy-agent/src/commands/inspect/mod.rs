//! The commands that show what the kernel does. None of them needs a running agent.

pub mod backends;
pub mod check;
mod dry_run;
mod explain;
mod filter;
mod flows;
mod has_backend;
pub mod name;
mod notice;
pub mod output;
mod read_only;
mod services;
mod status;
mod trace;
mod view;

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use jiff::Timestamp;

pub use self::read_only::ReadOnly;
use crate::{options::PinDir, reader::Reader};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Show the attached programs, the last sync, and how full each map is
    Status(Common),
    /// List the frontends, with their policies and backends
    Services(services::Arguments),
    /// List how backends answer this node's connections, worst first
    Backends(backends::Arguments),
    /// List the connections to Services
    Flows(flows::Arguments),
    /// Tell what this node does with a new connection, and why
    Explain(explain::Arguments),
    /// Follow new connections and drops as they happen
    Trace(trace::Arguments),
    /// Exit with 0 if a Service has a live backend, and otherwise with 1
    HasBackend(has_backend::Arguments),
    /// Tell whether this node can run the proxy, without changing it
    Check(check::Arguments),
}

impl Command {
    pub fn run(self) -> Result<()> {
        let out = &mut BufWriter::new(io::stdout().lock());
        let result = match self {
            Self::Status(arguments) => status::run(&arguments, out),
            Self::Services(arguments) => services::run(&arguments, out),
            Self::Backends(arguments) => backends::run(&arguments, out),
            Self::Flows(arguments) => flows::run(&arguments, out),
            Self::Explain(arguments) => explain::run(&arguments, out),
            Self::Trace(arguments) => trace::run(&arguments, out),
            Self::HasBackend(arguments) => has_backend::run(&arguments),
            Self::Check(arguments) => check::run(&arguments, out),
        };
        result.and(out.flush().map_err(Into::into))
    }
}

/// What every command that reads the maps takes.
#[derive(Debug, clap::Args)]
pub struct Common {
    #[command(flatten)]
    output: output::Output,

    #[command(flatten)]
    pins: PinDir,
}

impl Common {
    fn reader(&self) -> Result<Reader> {
        open(&self.pins)
    }
}

fn open(pins: &PinDir) -> Result<Reader> {
    let reader = Reader::find(&pins.pin_dir)?;
    if let Some(notice) = notice::of(&reader.presence()?, Timestamp::now()) {
        writeln!(io::stderr(), "{notice}")?;
    }
    Ok(reader)
}
