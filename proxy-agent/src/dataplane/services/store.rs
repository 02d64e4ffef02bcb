//! The maps that hold Services.

use std::io;

use anyhow::Result;

use crate::dataplane::{
    Options, map,
    pins::{Folder, Pins},
    programs::Programs,
    sys::RawMap,
    table::Table,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Backends,
    Maglev,
    Endpoints,
    Services,
    SourceRanges,
    Frontends,
}

impl Kind {
    /// What frontends refer to: written before them, and deleted after them.
    pub const SUPPORTING: [Self; 5] =
        [Self::Backends, Self::Maglev, Self::Endpoints, Self::Services, Self::SourceRanges];
    /// In the order in which it is safe to delete.
    pub const ALL: [Self; 6] = [
        Self::Frontends,
        Self::Backends,
        Self::Maglev,
        Self::Endpoints,
        Self::Services,
        Self::SourceRanges,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Backends => map::BACKENDS.name,
            Self::Maglev => map::MAGLEV.name,
            Self::Endpoints => map::ENDPOINTS.name,
            Self::Services => map::SERVICES.name,
            Self::SourceRanges => map::SOURCE_RANGES.name,
            Self::Frontends => map::FRONTENDS.name,
        }
    }

    /// What to do when the map is full.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Frontends | Self::Services => "raise --max-frontends",
            Self::Backends | Self::Endpoints | Self::Maglev => "raise --max-endpoints",
            Self::SourceRanges => "use fewer loadBalancerSourceRanges",
        }
    }
}

/// Keys and values are packed one after another.
pub trait Store {
    /// A failure may leave some of the entries written.
    fn put(&mut self, kind: Kind, keys: &[u8], values: &[u8]) -> io::Result<()>;
    fn delete(&mut self, kind: Kind, keys: &[u8]) -> io::Result<()>;
    fn scan(&self, kind: Kind, visit: impl FnMut(&[u8], &[u8])) -> io::Result<()>;
}

pub struct KernelStore {
    /// Each kind but the source ranges, with its limit.
    tables: Vec<(Kind, Table, u32)>,
    /// A trie reserves no memory, and so need not grow.
    source_ranges: RawMap,
}

impl KernelStore {
    pub fn open(options: &Options, pins: &Pins, programs: &Programs) -> Result<Self> {
        const FIRST_CAPACITY: u32 = 16384;
        let limits = [
            (Kind::Frontends, options.max_frontends),
            (Kind::Services, options.max_frontends),
            (Kind::Endpoints, options.max_endpoints),
            // An endpoint can be in two sets, and a set that changes briefly exists twice.
            (Kind::Backends, options.max_endpoints.saturating_mul(3)),
            (Kind::Maglev, options.max_endpoints.max(1024)),
        ];
        let open = |(kind, limit): (Kind, u32)| {
            Ok((kind, Table::open(kind.name(), limit.min(FIRST_CAPACITY), pins, programs)?, limit))
        };
        let tables = limits.into_iter().map(open).collect::<Result<_>>()?;
        Ok(Self { tables, source_ranges: pins.raw_map(Folder::Maps, Kind::SourceRanges.name())? })
    }

    fn table(&self, kind: Kind) -> Option<&(Kind, Table, u32)> {
        self.tables.iter().find(|table| table.0 == kind)
    }

    fn map(&self, kind: Kind) -> &RawMap {
        self.table(kind).map_or(&self.source_ranges, |(_, table, _)| table.map())
    }

    /// A table that an earlier agent grew stays that large.
    pub fn limit(&self, kind: Kind) -> u32 {
        self.map(kind).capacity().max(self.table(kind).map_or(0, |table| table.2))
    }

    pub fn repair(&self) -> io::Result<()> {
        self.tables.iter().try_for_each(|(_, table, _)| table.repair())
    }
}

impl Store for KernelStore {
    fn put(&mut self, kind: Kind, keys: &[u8], values: &[u8]) -> io::Result<()> {
        match self.tables.iter_mut().find(|table| table.0 == kind) {
            Some((_, table, limit)) => table.put(keys, values, *limit),
            None => self.source_ranges.put(keys, values),
        }
    }

    fn delete(&mut self, kind: Kind, keys: &[u8]) -> io::Result<()> {
        self.map(kind).delete(keys)
    }

    fn scan(&self, kind: Kind, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        self.map(kind).scan(|key, value| {
            visit(key, value);
            Ok(())
        })
    }
}
