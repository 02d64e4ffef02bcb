//! Hash maps that change size while the programs use them.
//!
//! A hash map reserves 16 bytes for every entry that it could hold, and cannot grow. So programs
//! reach a table through a slot in an outer map, and the agent puts a larger map into the slot.

use std::{io, os::fd::AsRawFd};

use anyhow::{Context, Result};

use super::{
    pins::{Folder, Pins},
    programs::Programs,
    sys::RawMap,
};

const CURRENT: u32 = 0;
/// The programs also read this slot of the flow table.
const PREVIOUS: u32 = 1;

pub struct Table {
    name: &'static str,
    pins: Pins,
    slots: RawMap,
    map: RawMap,
}

pub fn slots_name(table: &str) -> String {
    format!("{table}_slots")
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::E2BIG | libc::ENOSPC))
}

impl Table {
    /// Adopts the table, or creates it with room for `capacity` entries.
    pub fn open(
        name: &'static str,
        capacity: u32,
        pins: &Pins,
        programs: &Programs,
    ) -> Result<Self> {
        let slots = pins.raw_map(Folder::Internal, &slots_name(name))?;
        let open = || {
            let map = match in_slot(&slots, CURRENT)? {
                Some(map) => map,
                None => {
                    let map = programs.shape(name)?.sibling(capacity)?;
                    fill_slot(&slots, CURRENT, &map)?;
                    map
                }
            };
            pins.pin(Folder::Maps, name, map.fd())?;
            anyhow::Ok(map)
        };
        let map = open().with_context(|| format!("cannot set up the map {name}"))?;
        Ok(Self { name, pins: pins.clone(), slots, map })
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
        self.switch_to(larger)
    }

    fn switch_to(&mut self, map: RawMap) -> io::Result<()> {
        fill_slot(&self.slots, CURRENT, &map)?;
        self.map = map;
        self.pins.pin(Folder::Maps, self.name, self.map.fd())
    }

    /// Puts the table back if someone has taken it out of its slot.
    pub fn repair(&self) -> io::Result<()> {
        if in_slot(&self.slots, CURRENT)?.is_none_or(|map| map.id() != self.map.id()) {
            tracing::warn!("the map {} was taken out of its slot; putting it back", self.name);
            fill_slot(&self.slots, CURRENT, &self.map)?;
        }
        Ok(())
    }

    /// Starts resizing a table that programs write. They add to a new map from now on, and still
    /// read the old one until [`Self::finish_move`].
    pub fn start_move(&mut self, capacity: u32) -> io::Result<()> {
        let next = self.map.sibling(capacity)?;
        fill_slot(&self.slots, PREVIOUS, &self.map)?;
        self.switch_to(next)
    }

    /// Copies the entries that `keep` accepts out of the old map, if there is one, and drops it.
    /// It can be interrupted at any point, and repeated.
    pub fn finish_move(&self, keep: impl Fn(&[u8]) -> bool) -> io::Result<()> {
        let Some(previous) = in_slot(&self.slots, PREVIOUS)? else { return Ok(()) };
        if previous.id() != self.map.id() {
            previous.scan(
                |key, value| if keep(value) { self.map.put_if_absent(key, value) } else { Ok(()) },
            )?;
            // A program that missed an entry before it was copied must still find the old map.
            fill_slot(&self.slots, CURRENT, &self.map)?;
        }
        self.slots.clear_slot(PREVIOUS)
    }
}

fn in_slot(slots: &RawMap, slot: u32) -> io::Result<Option<RawMap>> {
    let id = slots.get(&slot.to_ne_bytes())?.and_then(|id| id.try_into().ok());
    id.map(|id| RawMap::with_id(u32::from_ne_bytes(id))).transpose()
}

/// Returns once every program that was running has ended.
fn fill_slot(slots: &RawMap, slot: u32, map: &RawMap) -> io::Result<()> {
    slots.put(&slot.to_ne_bytes(), &map.fd().as_raw_fd().to_ne_bytes())
}
