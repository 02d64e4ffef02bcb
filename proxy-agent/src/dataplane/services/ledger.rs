//! Writes to the store, and can tell cheaply whether the store still holds what it should.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    io,
};

use super::store::{Kind, Store};

/// Stands for a set of entries, whatever their order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Tally {
    count: u32,
    sum: u64,
}

pub struct Ledger<S> {
    pub store: S,
    hasher: RandomState,
    /// What each map should hold.
    expected: [Tally; Kind::ALL.len()],
    /// After a survey: the entries that no write has accounted for yet, as hashes of their keys
    /// and of their whole.
    unclaimed: HashMap<u64, u64>,
}

impl<S: Store> Ledger<S> {
    pub fn new(store: S) -> Self {
        Self {
            store,
            hasher: RandomState::new(),
            expected: Default::default(),
            unclaimed: HashMap::new(),
        }
    }

    pub fn count(&self, kind: Kind) -> u32 {
        self.expected[kind as usize].count
    }

    /// Notes that an entry should now exist.
    pub fn expect(&mut self, kind: Kind, key: &[u8], value: &[u8]) {
        let tally = &mut self.expected[kind as usize];
        (tally.count, tally.sum) =
            (tally.count + 1, tally.sum.wrapping_add(self.hasher.hash_one((key, value))));
    }

    /// Takes back an [`Self::expect`].
    pub fn forget(&mut self, kind: Kind, key: &[u8], value: &[u8]) {
        let tally = &mut self.expected[kind as usize];
        (tally.count, tally.sum) =
            (tally.count - 1, tally.sum.wrapping_sub(self.hasher.hash_one((key, value))));
    }

    pub fn is_balanced(&self) -> io::Result<bool> {
        for kind in Kind::ALL {
            let mut found = Tally::default();
            self.store.scan(kind, |key, value| {
                found.count += 1;
                found.sum = found.sum.wrapping_add(self.hasher.hash_one((key, value)));
            })?;
            if found != self.expected[kind as usize] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Learns what the store holds, so that writing it again changes nothing under a reader.
    pub fn survey(&mut self) -> io::Result<()> {
        self.unclaimed.clear();
        Kind::ALL.into_iter().try_for_each(|kind| {
            self.store.scan(kind, |key, value| {
                self.unclaimed.insert(
                    self.hasher.hash_one((kind as u8, key)),
                    self.hasher.hash_one((key, value)),
                );
            })
        })
    }

    /// Returns how many entries it had to write.
    pub fn put<'a>(
        &mut self,
        kind: Kind,
        rows: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
    ) -> io::Result<usize> {
        let (mut keys, mut values, mut count) = (Vec::new(), Vec::new(), 0);
        for (key, value) in rows {
            if self.claim(kind, key).is_none_or(|found| found != self.hasher.hash_one((key, value)))
            {
                keys.extend_from_slice(key);
                values.extend_from_slice(value);
                count += 1;
            }
        }
        if count > 0 {
            self.store.put(kind, &keys, &values)?;
        }
        Ok(count)
    }

    pub fn delete<'a>(
        &mut self,
        kind: Kind,
        keys: impl IntoIterator<Item = &'a [u8]>,
    ) -> io::Result<()> {
        let mut packed = Vec::new();
        for key in keys {
            self.claim(kind, key);
            packed.extend_from_slice(key);
        }
        if packed.is_empty() { Ok(()) } else { self.store.delete(kind, &packed) }
    }

    fn claim(&mut self, kind: Kind, key: &[u8]) -> Option<u64> {
        if self.unclaimed.is_empty() {
            return None;
        }
        self.unclaimed.remove(&self.hasher.hash_one((kind as u8, key)))
    }

    /// Deletes what the survey found and nothing has claimed since. Returns how much that was.
    pub fn sweep(&mut self) -> io::Result<usize> {
        let strays = std::mem::take(&mut self.unclaimed);
        for kind in Kind::ALL.into_iter().filter(|_| !strays.is_empty()) {
            let mut keys = Vec::new();
            self.store.scan(kind, |key, _| {
                if strays.contains_key(&self.hasher.hash_one((kind as u8, key))) {
                    keys.extend_from_slice(key);
                }
            })?;
            self.store.delete(kind, &keys)?;
        }
        Ok(strays.len())
    }

    /// Frees a survey's memory.
    pub fn end_survey(&mut self) {
        self.unclaimed = HashMap::new();
    }
}
