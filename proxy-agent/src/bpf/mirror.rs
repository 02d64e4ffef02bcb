//! Makes a small map hold exactly the wanted entries.

use std::{collections::BTreeMap, io};

use bytemuck::bytes_of;

use super::{map::Layout, sys::RawMap, table::Table};

/// Returns whether the table had to change.
pub fn mirror_table(
    table: &mut Table,
    wanted: &BTreeMap<impl Layout, impl Layout>,
) -> io::Result<bool> {
    table.repair()?;
    let difference = Difference::of(table.map(), wanted)?;
    table.put(&difference.keys, &difference.values, u32::MAX)?;
    difference.prune(table.map())
}

/// Returns whether the map had to change.
pub fn mirror_map(map: &RawMap, wanted: &BTreeMap<impl Layout, impl Layout>) -> io::Result<bool> {
    let difference = Difference::of(map, wanted)?;
    map.put(&difference.keys, &difference.values)?;
    difference.prune(map)
}

/// Takes a table that has the `old` entries to the `new` ones, without reading it.
pub fn mirror_change<K: Layout + Ord, V: Layout + PartialEq>(
    table: &mut Table,
    old: &BTreeMap<K, V>,
    new: &BTreeMap<K, V>,
) -> io::Result<()> {
    if old == new {
        return Ok(());
    }
    let (mut keys, mut values) = (Vec::new(), Vec::new());
    for (key, value) in new.iter().filter(|&(key, value)| old.get(key) != Some(value)) {
        keys.extend_from_slice(bytes_of(key));
        values.extend_from_slice(bytes_of(value));
    }
    table.put(&keys, &values, u32::MAX)?;
    let gone = old.keys().filter(|key| !new.contains_key(key));
    table.map().delete(&Vec::from_iter(gone.flat_map(bytes_of).copied()))
}

/// The entries that a map lacks, and the keys that it should not have.
struct Difference {
    keys: Vec<u8>,
    values: Vec<u8>,
    strays: Vec<u8>,
}

impl Difference {
    fn of(map: &RawMap, wanted: &BTreeMap<impl Layout, impl Layout>) -> io::Result<Self> {
        let mut missing: BTreeMap<_, _> =
            wanted.iter().map(|(key, value)| (bytes_of(key), bytes_of(value))).collect();
        let mut strays = Vec::new();
        map.scan(|key, value| {
            match missing.get(key) {
                Some(&wanted) if wanted == value => _ = missing.remove(key),
                Some(_) => {}
                None => strays.extend_from_slice(key),
            }
            Ok(())
        })?;
        let (keys, values): (Vec<_>, Vec<_>) = missing.into_iter().unzip();
        Ok(Self { keys: keys.concat(), values: values.concat(), strays })
    }

    fn prune(self, map: &RawMap) -> io::Result<bool> {
        map.delete(&self.strays)?;
        Ok(!self.keys.is_empty() || !self.strays.is_empty())
    }
}
