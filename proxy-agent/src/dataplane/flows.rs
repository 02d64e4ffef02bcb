//! Looks after the flow table: its size, its expired flows, and its warnings.

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytemuck::{bytes_of, checked::try_pod_read_unaligned};
use nix::time::{ClockId, clock_gettime};
use proxy_common::{
    event::{Counters, DropReason},
    flow::{COLLECT_BATCH, CollectOrder, Flow, FlowKey},
    net::Seconds,
    node::Occupancy,
};

use super::{
    Options,
    map::{self, Map},
    pins::Pins,
    programs::{Loaded, Programs},
    sys,
    table::{Table, is_full},
};

/// How often the counters are read. That is one system call; a pass over the table is rarer.
pub const FLOW_TICK: Duration = Duration::from_secs(1);
const BUSY_PERIOD: Duration = Duration::from_secs(5);
/// An empty table gets passes too, so that the marks of its former flows lapse in the filter.
const QUIET_PERIOD: Duration = Duration::from_secs(30);

const WARNINGS: [(DropReason, &str); 2] = [
    (
        DropReason::FlowTableFull,
        "the flow table is full, and new flows are being dropped; raise --max-flows",
    ),
    (
        DropReason::SourcePortsExhausted,
        "no source port is free towards a backend, and new flows to it are being dropped; widen --snat-port-range",
    ),
];

pub struct Flows {
    table: Table,
    wanted_capacity: u32,
    counters: Map<u32, Counters>,
    /// The counters at the last tick.
    seen: Counters,
    /// When each of [`WARNINGS`] last applied.
    warned: [Option<Instant>; WARNINGS.len()],
    last_pass: Option<Pass>,
}

#[derive(Clone, Copy)]
struct Pass {
    at: Instant,
    entries: u32,
    flows_opened: u64,
}

/// The clock that the programs read.
pub fn kernel_time() -> io::Result<Seconds> {
    Ok(Seconds::new(clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?.tv_sec() as u32))
}

impl Flows {
    pub fn open(options: &Options, pins: &Pins, programs: &Programs) -> Result<Self> {
        // Unlike the Service tables, this one has its full size from the start: it must absorb a
        // burst at once, and also while no agent runs.
        let wanted_capacity = 2 * options.max_flows;
        let table = Table::open(map::FLOWS.name, wanted_capacity, pins, programs)?;
        let counters = pins.map(&map::COUNTERS)?;
        let seen = counters.total()?;
        Ok(Self {
            table,
            wanted_capacity,
            counters,
            seen,
            warned: Default::default(),
            last_pass: None,
        })
    }

    pub fn occupancy(&self) -> Occupancy {
        Occupancy {
            used: self.last_pass.map_or(0, |pass| pass.entries),
            limit: self.table.map().capacity(),
        }
    }

    /// Call it every [`FLOW_TICK`]. Returns whether it made a pass over the table.
    pub fn tend(&mut self, collector: &Loaded) -> io::Result<bool> {
        let counters = self.counters.total()?;
        self.warn(&counters);
        let capacity = u64::from(self.table.map().capacity());
        let (due, crowded) = self.last_pass.map_or((true, false), |pass| {
            let opened = counters.flows_opened.saturating_sub(pass.flows_opened);
            let at_most = u64::from(pass.entries) + 2 * opened;
            let crowded = at_most > capacity * 3 / 4;
            let period = if opened > 0 { BUSY_PERIOD } else { QUIET_PERIOD };
            (crowded || pass.at.elapsed() >= period, crowded)
        });
        if due {
            let mut entries = self.collect(collector, crowded)?;
            if self.resize(entries)? {
                entries = self.collect(collector, crowded)?;
            }
            self.last_pass =
                Some(Pass { at: Instant::now(), entries, flows_opened: counters.flows_opened });
        }
        Ok(due)
    }

    /// Each warning is logged once, and again only after its cause has stayed away for a while.
    fn warn(&mut self, counters: &Counters) {
        const CALM: Duration = Duration::from_secs(300);
        for ((reason, warning), warned) in WARNINGS.into_iter().zip(&mut self.warned) {
            if counters.drops[reason as usize] > self.seen.drops[reason as usize]
                && warned.replace(Instant::now()).is_none_or(|last| last.elapsed() > CALM)
            {
                tracing::warn!("{warning}");
            }
        }
        self.seen = *counters;
    }

    /// Hands every key to the collector, and returns how many entries remain.
    fn collect(&self, collector: &Loaded, crowded: bool) -> io::Result<u32> {
        let mut kept = 0;
        let mut submit = |keys: &mut Vec<u8>, ends_pass| {
            let count = (keys.len() / size_of::<FlowKey>()) as u32;
            let order = CollectOrder { count, crowded, ends_pass, ..CollectOrder::default() };
            kept += sys::run(collector.fd(), &[bytes_of(&order), keys].concat())?;
            keys.clear();
            io::Result::Ok(())
        };
        let mut keys = Vec::new();
        self.table.map().scan(|key, value| {
            if try_pod_read_unaligned::<FlowKey>(key).is_err()
                || try_pod_read_unaligned::<Flow>(value).is_err()
            {
                // No program wrote this.
                return self.table.map().delete(key);
            }
            keys.extend_from_slice(key);
            let is_full = keys.len() == COLLECT_BATCH * size_of::<FlowKey>();
            if is_full { submit(&mut keys, false) } else { Ok(()) }
        })?;
        submit(&mut keys, true)?;
        Ok(2 * kept)
    }

    /// Moves the flows to a table of the wanted size, as soon as they fit with room to spare.
    /// Returns whether it did.
    fn resize(&mut self, entries: u32) -> io::Result<bool> {
        self.table.repair()?;
        // A flow without a token is being deleted at this moment.
        let is_alive = |value: &[u8]| {
            try_pod_read_unaligned::<Flow>(value).is_ok_and(|flow| flow.token.token != 0)
        };
        let finish = |table: &Table| match table.finish_move(is_alive) {
            Err(error) if is_full(&error) => Ok(false),
            result => result.map(|()| true),
        };
        let capacity = self.table.map().capacity();
        if !finish(&self.table)? || capacity == self.wanted_capacity {
            return Ok(false);
        }
        if self.wanted_capacity < capacity && entries > self.wanted_capacity / 2 {
            if self.last_pass.is_none() {
                tracing::warn!(
                    "the flow table keeps its size until its {} flows fit into half of --max-flows",
                    entries / 2
                );
            }
            return Ok(false);
        }
        self.table.start_move(self.wanted_capacity)?;
        tracing::info!(
            "resizing the flow table from {} to {} flows",
            capacity / 2,
            self.wanted_capacity / 2
        );
        finish(&self.table)
    }
}
