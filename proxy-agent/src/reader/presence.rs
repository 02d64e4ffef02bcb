//! Whether an agent runs, and how old the maps' knowledge is.

use anyhow::Result;
use jiff::Timestamp;

use super::Reader;
use crate::bpf::{
    clock::{kernel_time, timestamp},
    map,
};

pub struct Presence {
    pub is_running: bool,
    /// When an agent last followed the cluster.
    pub informed_at: Option<Timestamp>,
    /// Whether the programs leave new flows to another proxy.
    pub has_successor: bool,
}

impl Reader {
    pub fn presence(&self) -> Result<Presence> {
        let heartbeat = self.pins.map(&map::HEARTBEAT)?.read()?;
        Ok(Presence {
            is_running: heartbeat.is_running(kernel_time()?),
            informed_at: timestamp(heartbeat.informed_at),
            has_successor: self.pins.map(&map::SUCCESSOR)?.read()?.is_in_charge(&heartbeat),
        })
    }
}
