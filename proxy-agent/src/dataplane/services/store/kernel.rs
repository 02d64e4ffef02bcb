//! The kernel's maps that hold Services.

use std::io;

use anyhow::Result;
use bytemuck::checked::try_pod_read_unaligned;
use proxy_common::service::{FrontendKey, shards::MAX_FLAT_SET};

use super::{Kind, RawMaps};
use crate::dataplane::{Options, pins::Pins, programs::Programs, sys::RawMap, table::Table};

pub struct KernelMaps {
    /// Each kind but the source ranges, with its limit.
    tables: Vec<(Kind, Table, u32)>,
    /// A trie reserves no memory, and so need not grow.
    source_ranges: RawMap,
    deleted_frontends: Vec<FrontendKey>,
}

impl KernelMaps {
    pub fn open(options: &Options, pins: &Pins, programs: &Programs) -> Result<Self> {
        const FIRST_CAPACITY: u32 = 16384;
        let limits = [
            (Kind::Frontends, options.max_frontends),
            (Kind::Services, options.max_frontends),
            (Kind::Endpoints, options.max_endpoints),
            // An endpoint can be in two sets, and a set that changes briefly exists twice.
            (Kind::Backends, options.max_endpoints.saturating_mul(3)),
            (Kind::Maglev, options.max_endpoints.max(1024)),
            (
                Kind::Shards,
                (options.max_endpoints.saturating_mul(3) / MAX_FLAT_SET as u32).max(1024),
            ),
        ];
        let open = |(kind, limit): (Kind, u32)| {
            Ok((kind, Table::open(kind.map(), limit.min(FIRST_CAPACITY), pins, programs)?, limit))
        };
        let tables = limits.into_iter().map(open).collect::<Result<_>>()?;
        let source_ranges = pins.open(Kind::SourceRanges.map())?;
        Ok(Self { tables, source_ranges, deleted_frontends: Vec::new() })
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

    /// Those since the last call.
    pub fn take_deleted_frontends(&mut self) -> Vec<FrontendKey> {
        std::mem::take(&mut self.deleted_frontends)
    }

    pub fn repair(&self) -> io::Result<()> {
        self.tables.iter().try_for_each(|(_, table, _)| table.repair())
    }
}

impl RawMaps for KernelMaps {
    fn put(&mut self, kind: Kind, keys: &[u8], values: &[u8]) -> io::Result<()> {
        match self.tables.iter_mut().find(|table| table.0 == kind) {
            Some((_, table, limit)) => table.put(keys, values, *limit),
            None => self.source_ranges.put(keys, values),
        }
    }

    fn delete(&mut self, kind: Kind, keys: &[u8]) -> io::Result<()> {
        if kind == Kind::Frontends {
            let keys =
                keys.chunks(size_of::<FrontendKey>()).map(try_pod_read_unaligned::<FrontendKey>);
            self.deleted_frontends.extend(keys.flatten());
        }
        self.map(kind).delete(keys)
    }

    fn scan(&self, kind: Kind, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        self.map(kind).scan(|key, value| {
            visit(key, value);
            Ok(())
        })
    }
}
