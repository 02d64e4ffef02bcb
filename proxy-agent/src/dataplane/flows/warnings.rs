//! Says in the log why new flows are being dropped.

use std::time::{Duration, Instant};

use anyhow::Result;
use proxy_common::{base::drop::DropReason, event::Counters};

use crate::reader::Reader;

const WARNINGS: [(DropReason, &str); 4] = [
    (
        DropReason::ConntrackFull,
        "conntrack's table is full, and new flows are being dropped; raise conntrack.maxPerCore or conntrack.min, which set nf_conntrack_max",
    ),
    (
        DropReason::FlowTableFull,
        "the flow table is full, and new flows are being dropped; raise --max-flows, and the memory limit if that has lowered it",
    ),
    (
        DropReason::SourcePortsExhausted,
        "no source port is free towards a backend, and new flows to it are being dropped; widen --snat-port-range, or add backends",
    ),
    (
        DropReason::OutOfMemory,
        "the kernel has no memory for new flows, and they are being dropped; raise the agent's memory limit, or free some on the node",
    ),
];

/// Each warning is logged once, and again only after its cause has stayed away for this long.
const CALM: Duration = Duration::from_secs(300);

pub struct Warnings {
    reader: Reader,
    /// The counters at the last check.
    seen: Counters,
    /// When each of [`WARNINGS`] last applied.
    applied: [Option<Instant>; WARNINGS.len()],
}

impl Warnings {
    pub fn new(reader: Reader) -> Result<Self> {
        Ok(Self { seen: reader.counters()?, reader, applied: Default::default() })
    }

    pub fn check(&mut self) -> Result<()> {
        let counters = self.reader.counters()?;
        for ((reason, warning), applied) in WARNINGS.into_iter().zip(&mut self.applied) {
            if counters.drops[reason as usize] > self.seen.drops[reason as usize]
                && applied.replace(Instant::now()).is_none_or(|last| last.elapsed() > CALM)
            {
                tracing::warn!("{warning}");
            }
        }
        self.seen = counters;
        Ok(())
    }
}
