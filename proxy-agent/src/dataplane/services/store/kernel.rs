//! The kernel's maps that hold Services.

use std::{
    collections::{BTreeSet, HashMap},
    io,
};

use anyhow::Result;
use bytemuck::{bytes_of, checked::try_pod_read_unaligned};
use ipnet::IpNet;
use proxy_common::{
    base::net::Peer,
    service::{
        BackendSet, EndpointKey, EndpointState, Frontend, FrontendKey, SetId, SlotKey,
        SourceRangeKey,
        shards::{MAX_FLAT_SET, ShardDirectory},
    },
};

use super::{Kind, RawMaps, ports::FrontendPorts};
use crate::{
    bpf::{
        map::{self, Layout, source_range},
        pins::Pins,
        programs::Programs,
        sys::RawMap,
        table::Table,
    },
    dataplane::tag::{Served, Setup, Translations},
    options::Options,
};

pub struct KernelMaps {
    maps: Maps,
    ports: FrontendPorts,
    /// The nftables elements, which follow every change of a frontend.
    pub translations: Translations,
}

struct Maps {
    /// Each kind but the source ranges, with its limit.
    tables: Vec<(Kind, Table, u32)>,
    /// The source ranges are a trie, which reserves no memory and so need not grow.
    source_ranges: RawMap,
    /// A copy of `source_ranges` by set, since a trie cannot list one set.
    ranges: HashMap<SetId, BTreeSet<IpNet>>,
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
        let mut ranges = HashMap::<_, BTreeSet<_>>::new();
        pins.map(&map::SOURCE_RANGES)?.scan(|key, _| {
            let (set, range) = source_range(&key);
            ranges.entry(set).or_default().extend(range);
        })?;
        let maps = Maps { tables, source_ranges, ranges };
        Ok(Self {
            ports: FrontendPorts::open(pins, maps.map(Kind::Frontends))?,
            maps,
            translations: Translations::open(pins, programs)?,
        })
    }

    /// A table that an earlier agent grew stays that large.
    pub fn limit(&self, kind: Kind) -> u32 {
        self.maps.map(kind).capacity().max(self.maps.table(kind).map_or(0, |table| table.2))
    }

    /// Writes the nftables table anew, from what the maps hold.
    pub fn write_translations(
        &mut self,
        setup: Setup,
        bound: impl Fn(&Served) -> Option<Peer>,
    ) -> Result<()> {
        let mut frontends = Vec::new();
        self.scan(Kind::Frontends, |key, value| {
            frontends
                .extend(try_pod_read_unaligned(key).ok().zip(try_pod_read_unaligned(value).ok()));
        })?;
        let served = frontends.into_iter().map(|(key, it)| self.maps.served(key, it));
        self.translations.write(setup, served, bound)
    }

    /// Tells the translations of frontends that are about to be written, or else deleted.
    fn announce(&mut self, keys: &[u8], values: Option<&[u8]>) -> io::Result<()> {
        let mut values = values.unwrap_or_default().chunks(size_of::<Frontend>());
        for key in keys.chunks(size_of::<FrontendKey>()) {
            let new = values.next().and_then(|value| try_pod_read_unaligned(value).ok());
            let Ok(key) = try_pod_read_unaligned(key) else { continue };
            let [old, new] = [self.maps.get(Kind::Frontends, &key)?, new]
                .map(|it| it.map(|it| self.maps.served(key, it)).transpose());
            self.translations.switch(old?.as_ref(), new?.as_ref())?;
        }
        Ok(())
    }

    /// Tells the translations of endpoints that are about to be written, or else deleted.
    fn announce_endpoints(&mut self, keys: &[u8], states: Option<&[u8]>) {
        let mut states = states.unwrap_or_default().chunks(size_of::<EndpointState>());
        for key in keys.chunks(size_of::<EndpointKey>()).flat_map(try_pod_read_unaligned) {
            let state = states.next().and_then(|it| try_pod_read_unaligned(it).ok());
            if !state.as_ref().is_some_and(EndpointState::keeps_flows) {
                self.translations.cleaner.note_departure(&key);
            }
        }
    }

    fn note_ranges(&mut self, keys: &[u8], are_there: bool) {
        for key in keys.chunks(size_of::<SourceRangeKey>()).flat_map(try_pod_read_unaligned) {
            let (set, Some(range)) = source_range(&key) else { continue };
            let ranges = self.maps.ranges.entry(set).or_default();
            let _ = if are_there { ranges.insert(range) } else { ranges.remove(&range) };
            if ranges.is_empty() {
                self.maps.ranges.remove(&set);
            }
        }
    }

    pub fn repair(&self) -> io::Result<()> {
        self.ports.write()?;
        self.maps.tables.iter().try_for_each(|(_, table, _)| table.repair())
    }
}

impl Maps {
    fn table(&self, kind: Kind) -> Option<&(Kind, Table, u32)> {
        self.tables.iter().find(|table| table.0 == kind)
    }

    fn map(&self, kind: Kind) -> &RawMap {
        self.table(kind).map_or(&self.source_ranges, |(_, table, _)| table.map())
    }

    fn get<V: Layout>(&self, kind: Kind, key: &impl Layout) -> io::Result<Option<V>> {
        Ok(self.map(kind).get(bytes_of(key))?.and_then(|value| try_pod_read_unaligned(&value).ok()))
    }

    fn slots(&self, backends: &BackendSet) -> io::Result<Vec<Peer>> {
        let shards: Option<ShardDirectory> = match backends.count as usize > MAX_FLAT_SET {
            true => self.get(Kind::Shards, &backends.set)?,
            false => None,
        };
        let key =
            |slot| shards.as_ref().map_or(SlotKey::new(backends.set, slot), |it| it.locate(slot));
        (0..backends.count)
            .map_while(|slot| self.get(Kind::Backends, &key(slot)).transpose())
            .collect()
    }

    fn served(&self, key: FrontendKey, frontend: Frontend) -> io::Result<Served> {
        let source_ranges =
            self.ranges.get(&frontend.source_ranges).into_iter().flatten().copied().collect();
        let (cluster, local) = (self.slots(&frontend.cluster)?, self.slots(&frontend.local)?);
        Ok(Served { key, frontend, cluster, local, source_ranges })
    }
}

impl RawMaps for KernelMaps {
    fn put(&mut self, kind: Kind, keys: &[u8], values: &[u8]) -> io::Result<()> {
        if kind == Kind::Frontends {
            self.ports.add(keys)?;
        }
        let is_mirrored = kind == Kind::Frontends && self.translations.is_in_use();
        is_mirrored.then(|| self.announce(keys, Some(values))).transpose()?;
        if kind == Kind::Endpoints && self.translations.is_in_use() {
            self.announce_endpoints(keys, Some(values));
        }
        let Some((_, table, limit)) = self.maps.tables.iter_mut().find(|table| table.0 == kind)
        else {
            self.note_ranges(keys, true);
            return self.maps.source_ranges.put(keys, values);
        };
        table.put(keys, values, *limit).inspect_err(|_| {
            if is_mirrored {
                self.translations.mark_stale();
            }
        })
    }

    fn delete(&mut self, kind: Kind, keys: &[u8]) -> io::Result<()> {
        match kind {
            Kind::Frontends if self.translations.is_in_use() => self.announce(keys, None)?,
            Kind::Endpoints if self.translations.is_in_use() => self.announce_endpoints(keys, None),
            Kind::SourceRanges => self.note_ranges(keys, false),
            _ => {}
        }
        self.maps.map(kind).delete(keys)
    }

    fn note_tampering(&mut self) {
        self.translations.mark_stale();
    }

    fn scan(&self, kind: Kind, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        self.maps.map(kind).scan(|key, value| {
            visit(key, value);
            Ok(())
        })
    }
}
