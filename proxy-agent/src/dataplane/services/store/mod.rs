//! Typed rows in the Service maps, and a cheap test of whether the maps hold what they should.

mod kernel;
mod ports;
mod row;

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    io,
};

pub use kernel::KernelMaps;
pub use row::{Kind, Row};

use crate::bpf::table::is_full;

/// The maps as bytes. Keys and values are packed one after another.
pub trait RawMaps {
    /// A failure may leave some of the entries written.
    fn put(&mut self, kind: Kind, keys: &[u8], values: &[u8]) -> io::Result<()>;
    fn delete(&mut self, kind: Kind, keys: &[u8]) -> io::Result<()>;
    fn scan(&self, kind: Kind, visit: impl FnMut(&[u8], &[u8])) -> io::Result<()>;
    /// Someone else has changed the maps, and they have been repaired.
    fn note_tampering(&mut self) {}
}

#[derive(Debug)]
pub struct MapError {
    pub kind: Kind,
    pub cause: io::Error,
}

impl MapError {
    pub fn is_full(&self) -> bool {
        is_full(&self.cause)
    }

    fn of(kind: Kind) -> impl Fn(io::Error) -> Self {
        move |cause| Self { kind, cause }
    }
}

impl std::fmt::Display for MapError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let map = self.kind.name();
        if self.is_full() {
            write!(f, "the map {map} is full; {}", self.kind.remedy())
        } else {
            write!(f, "the map {map} failed, and will be tried again: {}", self.cause)
        }
    }
}

impl std::error::Error for MapError {}

/// Stands for a set of rows, whatever their order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Checksum {
    count: u32,
    sum: u64,
}

impl Checksum {
    fn add(&mut self, hash: u64) {
        (self.count, self.sum) = (self.count + 1, self.sum.wrapping_add(hash));
    }

    fn remove(&mut self, hash: u64) {
        (self.count, self.sum) = (self.count - 1, self.sum.wrapping_sub(hash));
    }
}

pub struct Store<M> {
    pub maps: M,
    hasher: RandomState,
    /// The checksum of what each map should hold.
    desired: [Checksum; Kind::ALL.len()],
    /// The rows that were in the maps at the last snapshot, and have been neither put nor deleted
    /// since: the hash of each key, and that of the whole row.
    snapshot: HashMap<u64, u64>,
}

impl<M: RawMaps> Store<M> {
    pub fn new(maps: M) -> Self {
        let (hasher, desired, snapshot) = Default::default();
        Self { maps, hasher, desired, snapshot }
    }

    /// How many rows a map should hold.
    pub fn count(&self, kind: Kind) -> u32 {
        self.desired[kind as usize].count
    }

    pub fn add_desired(&mut self, row: &Row) {
        self.desired[row.kind() as usize].add(self.hasher.hash_one(row.encode()));
    }

    pub fn remove_desired(&mut self, row: &Row) {
        self.desired[row.kind() as usize].remove(self.hasher.hash_one(row.encode()));
    }

    /// Whether the maps hold exactly the desired rows.
    pub fn is_as_desired(&self) -> Result<bool, MapError> {
        for kind in Kind::ALL {
            let mut found = Checksum::default();
            let add = |key: &[u8], value: &[u8]| found.add(self.hasher.hash_one((key, value)));
            self.maps.scan(kind, add).map_err(MapError::of(kind))?;
            if found != self.desired[kind as usize] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Visits the rows of a map that can be decoded.
    pub fn scan(&self, kind: Kind, mut visit: impl FnMut(Row)) -> Result<(), MapError> {
        let decode = |key: &[u8], value: &[u8]| _ = Row::decode(kind, key, value).map(&mut visit);
        self.maps.scan(kind, decode).map_err(MapError::of(kind))
    }

    /// Learns what the maps hold, so that [`Self::put`] can skip it: the kernel may reuse the
    /// memory of a replaced entry while a program still reads it.
    pub fn take_snapshot(&mut self) -> Result<(), MapError> {
        let Self { maps, hasher, snapshot, .. } = self;
        snapshot.clear();
        Kind::ALL.into_iter().try_for_each(|kind| {
            let note = |key: &[u8], value: &[u8]| {
                snapshot.insert(hasher.hash_one((kind, key)), hasher.hash_one((key, value)));
            };
            maps.scan(kind, note).map_err(MapError::of(kind))
        })
    }

    pub fn drop_snapshot(&mut self) {
        self.snapshot = HashMap::new();
    }

    /// Returns the hash of the row that the snapshot had under this key.
    fn take_from_snapshot(&mut self, kind: Kind, key: &[u8]) -> Option<u64> {
        if self.snapshot.is_empty() {
            return None;
        }
        self.snapshot.remove(&self.hasher.hash_one((kind, key)))
    }

    /// Returns how many rows it had to write. A failure may leave some of them written.
    pub fn put<'a>(&mut self, rows: impl IntoIterator<Item = &'a Row>) -> Result<usize, MapError> {
        let mut batches: [(Vec<u8>, Vec<u8>); Kind::ALL.len()] = Default::default();
        let mut count = 0;
        for row in rows {
            let (key, value) = row.encode();
            let found = self.take_from_snapshot(row.kind(), key);
            if found.is_none_or(|found| found != self.hasher.hash_one((key, value))) {
                let (keys, values) = &mut batches[row.kind() as usize];
                keys.extend_from_slice(key);
                values.extend_from_slice(value);
                count += 1;
            }
        }
        for (kind, (keys, values)) in Kind::ALL.into_iter().zip(batches) {
            if !keys.is_empty() {
                self.maps.put(kind, &keys, &values).map_err(MapError::of(kind))?;
            }
        }
        Ok(count)
    }

    /// Deletes whatever has the keys of these rows.
    pub fn delete<'a>(&mut self, rows: impl IntoIterator<Item = &'a Row>) -> Result<(), MapError> {
        let mut batches: [Vec<u8>; Kind::ALL.len()] = Default::default();
        for row in rows {
            let (key, _) = row.encode();
            self.take_from_snapshot(row.kind(), key);
            batches[row.kind() as usize].extend_from_slice(key);
        }
        let mut batches = Kind::ALL.into_iter().zip(batches).filter(|(_, keys)| !keys.is_empty());
        batches
            .try_for_each(|(kind, keys)| self.maps.delete(kind, &keys).map_err(MapError::of(kind)))
    }

    /// Deletes the rows that remain of the snapshot, but for those to `keep`. Returns how many.
    pub fn sweep(&mut self, keep: impl Fn(&Row) -> bool) -> Result<usize, MapError> {
        let Self { maps, hasher, snapshot, .. } = self;
        let before = snapshot.len();
        for kind in Kind::ALL.into_iter().filter(|_| before > 0) {
            let mut keys = Vec::new();
            let judge = |key: &[u8], value: &[u8]| {
                let hash = hasher.hash_one((kind, key));
                if snapshot.contains_key(&hash)
                    && !Row::decode(kind, key, value).is_some_and(|row| keep(&row))
                {
                    snapshot.remove(&hash);
                    keys.extend_from_slice(key);
                }
            };
            let scanned = maps.scan(kind, judge);
            scanned.and_then(|()| maps.delete(kind, &keys)).map_err(MapError::of(kind))?;
        }
        snapshot.shrink_to_fit();
        Ok(before - snapshot.len())
    }
}
