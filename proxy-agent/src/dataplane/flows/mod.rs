//! Looks after the flow table's size, and warns of what it lacks. The kernel does all the rest.

mod memory;
mod warnings;

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytemuck::{Zeroable, checked::try_pod_read_unaligned};
use proxy_common::{
    flow::Flow,
    flow::table::{FlowSettings, IdPage, TableStats},
    node::{Occupancy, nat::Engine},
};
use warnings::Warnings;

use super::upgrade;
use crate::{
    bpf::{
        map::{self, Map},
        pins::Pins,
        programs::Programs,
        table::Table,
    },
    options::{ForwardingMode, Options},
    reader::Reader,
    util::kill_point,
};

/// How often to call [`Flows::maintain`].
pub const FLOW_TICK: Duration = Duration::from_secs(1);
/// How often the table's slots are checked, and its collector is started again.
const REPAIR_PERIOD: Duration = Duration::from_secs(30);

const DEFAULT_FLOWS: u32 = 524_288;
/// The table starts smaller if conntrack has most flows, because it reserves memory for every flow
/// that it can hold.
const FLOWS_BESIDE_CONNTRACK: u32 = DEFAULT_FLOWS / 8;

pub struct Flows {
    records: Table,
    tuples: Table,
    ids: Map<u32, IdPage>,
    table_stats: Map<u32, TableStats>,
    settings_map: Map<u32, FlowSettings>,
    settings: FlowSettings,
    /// The capacity that the table should have now, in flows.
    wanted: u32,
    /// The capacity to grow to, once a quarter of `wanted` is in use.
    most: u32,
    /// Whether to grow to `most` at once.
    pub grows_at_once: bool,
    size: Size,
    repaired: Option<Instant>,
    warnings: Warnings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Size {
    /// The table is as an earlier agent left it, perhaps in the middle of a resize.
    Unknown,
    /// The collector is moving the flows out of the old maps.
    Moving,
    /// The table should shrink, but holds too many flows.
    TooFull,
    Settled,
}

impl Flows {
    pub fn open(
        options: &Options,
        engine: Engine,
        pins: &Pins,
        programs: &Programs,
    ) -> Result<Self> {
        let most = memory::flows_that_fit(options.max_flows.unwrap_or(DEFAULT_FLOWS));
        // A table that takes all flows must absorb a burst at once, and also while no agent runs.
        let skips_conntrack =
            options.fast_path || options.has_xdp() || options.forwarding == ForwardingMode::Dsr;
        let may_wait =
            engine == Engine::Conntrack && !skips_conntrack && options.max_flows.is_none();
        let least = if may_wait { most.min(FLOWS_BESIDE_CONNTRACK) } else { most };
        let first = least.max(upgrade::room_for_inherited_flows(pins)?);
        let records = Table::open(&map::FLOWS, first, pins, programs)?;
        let wanted = if records.map().capacity() > least { most } else { least };
        let settings_map = pins.map(&map::FLOW_SETTINGS)?;
        let mut flows = Self {
            records,
            tuples: Table::open(&map::TUPLES, 2 * first, pins, programs)?,
            ids: pins.map(&map::FLOW_IDS)?,
            table_stats: pins.map(&map::FLOW_CENSUS)?,
            settings: FlowSettings { spare_ports: options.spare_ports(), ..settings_map.read()? },
            settings_map,
            wanted,
            most,
            grows_at_once: false,
            size: Size::Unknown,
            repaired: None,
            warnings: Warnings::new(Reader::of(pins))?,
        };
        flows.write_settings()?;
        Ok(flows)
    }

    fn write_settings(&mut self) -> io::Result<()> {
        let capacity = self.records.map().capacity();
        let ids = (2 * capacity.max(self.wanted)).next_power_of_two().max(IdPage::IDS);
        for page in self.settings.ids / IdPage::IDS..ids / IdPage::IDS {
            self.ids.put_if_absent(&page, &IdPage::zeroed())?;
        }
        self.settings.ids = self.settings.ids.max(ids);
        self.settings.capacity = capacity.min(self.wanted);
        self.settings_map.write(&self.settings)
    }

    pub fn occupancy(&self) -> io::Result<Occupancy> {
        let used = self.table_stats.read()?.tuples as u32;
        Ok(Occupancy { used, limit: self.tuples.map().capacity() })
    }

    pub fn scan(&self, mut visit: impl FnMut(Flow)) -> io::Result<()> {
        self.records.map().scan(|_, value| Ok(_ = try_pod_read_unaligned(value).map(&mut visit)))
    }

    /// Returns whether the table's size has changed.
    pub fn maintain(&mut self, programs: &mut Programs) -> Result<bool> {
        self.warnings.check()?;
        let before = (self.size, self.tuples.map().capacity());
        self.size = self.step()?;
        let has_begun_move = self.size == Size::Moving && before.0 != Size::Moving;
        if has_begun_move || self.repaired.is_none_or(|last| last.elapsed() >= REPAIR_PERIOD) {
            self.records.repair()?;
            self.tuples.repair()?;
            programs.start_collector()?;
            self.repaired = Some(Instant::now());
        }
        Ok(before.1 != self.tuples.map().capacity())
    }

    fn step(&mut self) -> io::Result<Size> {
        match self.size {
            Size::Settled if self.is_outgrown()? => {
                self.wanted = self.most;
                self.resize()
            }
            Size::Settled => Ok(Size::Settled),
            Size::Unknown if self.records.is_moving()? | self.tuples.is_moving()? => {
                self.move_flows()
            }
            Size::Moving if self.table_stats.read()?.resize != self.settings.resize => {
                Ok(Size::Moving)
            }
            Size::Moving => {
                kill_point::reached("resize-moved");
                self.records.finish_move()?;
                self.tuples.finish_move()?;
                Ok(Size::Unknown)
            }
            Size::Unknown | Size::TooFull => self.resize(),
        }
    }

    fn is_outgrown(&self) -> io::Result<bool> {
        Ok(self.wanted < self.most
            && (self.grows_at_once || self.table_stats.read()?.used() > u64::from(self.wanted) / 4))
    }

    /// Switches to maps of the wanted size, as soon as the flows fit with room to spare.
    fn resize(&mut self) -> io::Result<Size> {
        let (capacity, wanted) = (self.records.map().capacity(), self.wanted);
        if capacity == wanted && self.tuples.map().capacity() == 2 * wanted {
            return Ok(Size::Settled);
        }
        let table_stats = self.table_stats.read()?;
        if wanted < capacity && table_stats.used() > u64::from(wanted) / 2 {
            if self.size != Size::TooFull {
                tracing::warn!(
                    "the flow table keeps its size until its {} flows fit into half of {wanted}",
                    table_stats.flows
                );
            }
            return Ok(Size::TooFull);
        }
        tracing::info!("resizing the flow table from {capacity} to {wanted} flows");
        // Whatever fails from here on, the next step starts from what the kernel has.
        self.size = Size::Unknown;
        self.tuples.start_move(2 * wanted)?;
        kill_point::reached("resize-switched");
        self.records.start_move(wanted)?;
        self.move_flows()
    }

    fn move_flows(&mut self) -> io::Result<Size> {
        self.settings.resize.number = self.settings.resize.number.wrapping_add(1);
        self.write_settings().map(|()| Size::Moving)
    }
}
