//! The collector: it walks the table in short slices, and retires the flows that have expired.
//!
//! It runs on a timer in the kernel, so it needs no agent, and never keeps one waiting.

use core::{ops::ControlFlow, time::Duration};

use super::{FlowSettings, FlowTable, Locked, Resize, TableStats, has_expired, retire_if};
use crate::{
    base::{net::Seconds, platform::Shared},
    flow::{FlowId, Pressure},
    layout,
};

/// A slice ends after this much work: one for a word of ids, and [`FLOW_COST`] for a flow. Packets
/// on its processor wait meanwhile, for a fraction of a millisecond.
const SLICE: u32 = 4096;
const FLOW_COST: u32 = 16;
const BETWEEN_SLICES: Duration = Duration::from_micros(500);
const BETWEEN_CHECKS: Duration = Duration::from_secs(1);

/// The least time between passes while flows are being opened, and while none are.
const BUSY_PERIOD: Seconds = Seconds::new(5);
const QUIET_PERIOD: Seconds = Seconds::new(30);

layout! {
    /// Where the collector stands.
    pub struct Sweep [40] {
        /// The ids of the current word that it has yet to visit.
        pub unvisited: u64,
        /// [`TableStats::opened`] when the last pass began, and the time.
        pub opened: u64,
        pub began: Seconds,
        /// The first id of the next word.
        pub next: FlowId,
        /// The resize that the pass serves.
        pub resize: Resize,
        /// The work that is left to the slice.
        pub budget: u32,
        pub is_in_pass: bool,
        pub is_crowded: bool,
        pub is_moving: bool,
        /// Whether the pass has had to leave a flow in the old maps.
        pub has_unmoved: bool,
        pub _pad: u32,
    }
}

impl TableStats {
    /// How much of [`FlowSettings::capacity`] is taken.
    pub fn used(&self) -> u64 {
        self.flows.max(self.tuples / 2)
    }
}

impl Sweep {
    /// Does one slice of work if any is due, and returns when to call it again.
    pub fn run(&mut self, table: impl FlowTable, table_stats: impl Shared<TableStats>) -> Duration {
        let (settings, now) = (table.settings(), table.now());
        if !self.is_in_pass
            && !table_stats.read(|table_stats| self.begin(table_stats, &settings, now))
        {
            return BETWEEN_CHECKS;
        }
        self.budget = SLICE;
        table.repeat(SLICE, |_| self.advance(table));
        if self.is_in_pass {
            return BETWEEN_SLICES;
        }
        if self.is_moving && !self.has_unmoved {
            table_stats.write(|table_stats| table_stats.resize = self.resize);
        }
        BETWEEN_CHECKS
    }

    /// Begins a pass if one is due.
    fn begin(&mut self, table_stats: &TableStats, settings: &FlowSettings, now: Seconds) -> bool {
        let period = if table_stats.opened == self.opened { QUIET_PERIOD } else { BUSY_PERIOD };
        let is_due = table_stats.flows != 0 && now.since(self.began) >= period;
        self.is_crowded = table_stats.used() > u64::from(settings.capacity) * 3 / 4;
        self.is_moving = table_stats.resize != settings.resize;
        self.is_in_pass = is_due || self.is_crowded || self.is_moving;
        if self.is_in_pass {
            (self.opened, self.began, self.resize) = (table_stats.opened, now, settings.resize);
            (self.next, self.unvisited, self.has_unmoved) = (FlowId::default(), 0, false);
        }
        self.is_in_pass
    }

    fn advance(&mut self, table: impl FlowTable) -> ControlFlow<()> {
        if self.unvisited != 0 {
            let lowest = self.unvisited & self.unvisited.wrapping_neg();
            self.unvisited ^= lowest;
            self.visit(table, FlowId { id: self.next.id - u64::BITS + (lowest - 1).count_ones() });
            self.budget = self.budget.saturating_sub(FLOW_COST);
        } else if self.next.id < table.settings().ids {
            self.unvisited = table.ids_around(self.next);
            self.next.id += u64::BITS;
            self.budget = self.budget.saturating_sub(1);
        } else {
            (self.is_in_pass, self.budget) = (false, 0);
        }
        if self.budget == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    #[inline(never)]
    fn visit(&mut self, table: impl FlowTable, id: FlowId) {
        // Without a record, the flow is being opened or retired at this moment.
        let Some(record) = table.record(id) else { return };
        let owner = record.read(|flow| flow.owner());
        let pressure = if self.is_crowded { Pressure::High } else { Pressure::Low };
        let is_gone = owner.flow != id
            || !owner.token.is_at_rest()
            || retire_if(table, owner, |record| has_expired(table, record, pressure));
        if !is_gone && self.is_moving {
            let moved = Locked::try_lock(record, owner.token).map(|flow| flow.relocate(table));
            self.has_unmoved |= moved != Some(Ok(()));
        }
    }
}
