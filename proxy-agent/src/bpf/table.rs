//! Hash maps that change size while the programs use them.
//!
//! A hash map reserves 16 bytes for every entry that it could hold, and cannot grow. So programs
//! reach a table through a slot in an outer map, and the agent puts a larger map into the slot.

use std::io;

use anyhow::{Context, Result};
use proxy_common::catalog::Class;

use super::{
    map::{Folder, Spec},
    pins::Pins,
    programs::Programs,
    sys::RawMap,
};
use crate::util::kill_point;

const CURRENT: u32 = 0;
/// While the flow table is being resized, this slot holds the old map, which programs still read.
const PREVIOUS: u32 = 1;

pub struct Table {
    name: &'static str,
    folder: Folder,
    pins: Pins,
    slots: RawMap,
    map: RawMap,
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::E2BIG | libc::ENOSPC))
}

impl Table {
    /// Adopts the table, or creates it with room for `capacity` entries.
    pub fn open(spec: &Spec, capacity: u32, pins: &Pins, programs: &Programs) -> Result<Self> {
        let (name, slots) = (spec.name, pins.open(spec)?);
        let open = || {
            let map = match in_slot(&slots, CURRENT)? {
                Some(map) => map,
                None => {
                    let map = programs.shape(name)?.sibling(capacity)?;
                    slots.fill_slot(CURRENT, map.fd())?;
                    map
                }
            };
            // Until a live map is migrated, tools must find the earlier version under its name.
            if !(spec.class == Class::Live && pins.has_earlier_version(spec)) {
                pins.pin(spec.folder, name, map.fd())?;
            }
            anyhow::Ok(map)
        };
        let map = open().with_context(|| format!("cannot set up the map {name}"))?;
        Ok(Self { name, folder: spec.folder, pins: pins.clone(), slots, map })
    }

    pub fn map(&self) -> &RawMap {
        &self.map
    }

    /// Writes entries, growing the table up to `limit`. For tables that only the agent writes.
    pub fn put(&mut self, keys: &[u8], values: &[u8], limit: u32) -> io::Result<()> {
        loop {
            match self.map.put(keys, values) {
                Err(error) if is_full(&error) && self.map.capacity() < limit => {
                    self.grow(self.map.capacity().saturating_mul(4).min(limit))?;
                }
                result => return result,
            }
        }
    }

    /// Makes room for the programs' own entries. What they add meanwhile may be lost.
    pub fn reserve(&mut self, capacity: u32) -> io::Result<()> {
        if self.map.capacity() < capacity { self.grow(capacity) } else { Ok(()) }
    }

    fn grow(&mut self, capacity: u32) -> io::Result<()> {
        let larger = self.map.sibling(capacity)?;
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        self.map.scan(|key, value| {
            keys.extend_from_slice(key);
            values.extend_from_slice(value);
            if values.len() + keys.len() >= 1 << 16 {
                larger.put(&keys, &values)?;
                keys.clear();
                values.clear();
            }
            Ok(())
        })?;
        larger.put(&keys, &values)?;
        kill_point::reached("grow-copied");
        self.switch_to(larger)
    }

    fn switch_to(&mut self, map: RawMap) -> io::Result<()> {
        self.slots.fill_slot(CURRENT, map.fd())?;
        self.map = map;
        self.pins.pin(self.folder, self.name, self.map.fd())
    }

    /// Puts the table back if someone has taken it out of its slot.
    pub fn repair(&self) -> io::Result<()> {
        if in_slot(&self.slots, CURRENT)?.is_none_or(|map| map.id() != self.map.id()) {
            tracing::warn!("the map {} was taken out of its slot; putting it back", self.name);
            self.slots.fill_slot(CURRENT, self.map.fd())?;
        }
        Ok(())
    }

    /// Starts resizing a table that programs write. From now on the programs add to a new map, and
    /// still read the old one until [`Self::finish_move`].
    pub fn start_move(&mut self, capacity: u32) -> io::Result<()> {
        let next = self.map.sibling(capacity)?;
        self.slots.fill_slot(PREVIOUS, self.map.fd())?;
        kill_point::reached("resize-prepared");
        self.switch_to(next)
    }

    /// Whether a resize is under way. One that stopped before it switched maps is undone.
    pub fn is_moving(&self) -> io::Result<bool> {
        let Some(previous) = in_slot(&self.slots, PREVIOUS)? else { return Ok(false) };
        let has_switched = previous.id() != self.map.id();
        if !has_switched {
            self.finish_move()?;
        }
        Ok(has_switched)
    }

    /// Drops the old map, once the collector has emptied it.
    pub fn finish_move(&self) -> io::Result<()> {
        self.slots.clear_slot(PREVIOUS)
    }
}

/// Pins a map, or the content of a table, where tools find it.
pub fn publish(spec: &Spec, pins: &Pins) -> Result<()> {
    if spec.folder == Folder::Maps && spec.pin().0 != Folder::Maps {
        let pinned = pins.open(spec)?;
        let map = if spec.is_table { in_slot(&pinned, CURRENT)? } else { Some(pinned) };
        map.map(|map| pins.pin(Folder::Maps, spec.name, map.fd())).transpose()?;
    }
    Ok(())
}

/// The maps in a table's slots.
pub fn contents(slots: &RawMap) -> io::Result<Vec<RawMap>> {
    [CURRENT, PREVIOUS].into_iter().filter_map(|slot| in_slot(slots, slot).transpose()).collect()
}

fn in_slot(slots: &RawMap, slot: u32) -> io::Result<Option<RawMap>> {
    let id = slots.get(&slot.to_ne_bytes())?.and_then(|id| id.try_into().ok());
    id.map(|id| RawMap::with_id(u32::from_ne_bytes(id))).transpose()
}
