//! Whether an agent runs, and how old the maps' knowledge is.

use anyhow::Result;
use jiff::Timestamp;
use proxy_common::absence::Beat;

use super::Reader;
use crate::dataplane::{kernel_time, map};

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
        let informed_at = i64::try_from(heartbeat.informed_at).ok().filter(|&second| second != 0);
        Ok(Presence {
            is_running: heartbeat.beat != Beat::default() && !heartbeat.has_stopped(kernel_time()?),
            informed_at: informed_at.and_then(|second| Timestamp::from_second(second).ok()),
            has_successor: self.pins.map(&map::SUCCESSOR)?.read()?.is_in_charge(&heartbeat),
        })
    }
}
