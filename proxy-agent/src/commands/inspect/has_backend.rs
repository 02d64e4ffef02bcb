//! `has-backend`: whether a Service has a live backend, as an exit status for keepalived.

use anyhow::{Result, ensure};
use proxy_common::choose::Tables;

use super::{name::Name, open};
use crate::options::PinDir;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The Service, each of whose ports must have one, or this port of it
    #[arg(value_name = Name::SHAPE)]
    name: Name,

    #[command(flatten)]
    pins: PinDir,
}

pub fn run(Arguments { name, pins }: &Arguments) -> Result<()> {
    let reader = open(pins)?;
    let tables = reader.tables()?;
    for found in name.find(&reader)? {
        let backends = (&tables).frontend(&found.key).map(|it| it.backends(it.policy).count);
        tables.check()?;
        ensure!(
            backends.is_some_and(|count| count > 0),
            "{} has no live backend on this host; `backends {name}` tells why",
            found.port
        );
    }
    Ok(())
}
