//! The sets that frontends refer to.
//!
//! A set's id is a digest of its Service and its content, so its rows never change.

use std::{array, collections::BTreeMap};

use bytemuck::{bytes_of, cast_slice};
use ipnet::IpNet;
use proxy_common::{
    base::net::Peer,
    service::{
        Algorithm, BackendSet, ServiceId, SetId, SlotKey, SourceRange,
        shards::{MAX_FLAT_SET, SHARDS, ShardDirectory, shard_of},
    },
};

use super::{maglev::Lookup, store::Row, weights};
use crate::{bpf::map::SourceRangeKey, model::Weight, util::digest::digest};

#[derive(Default)]
pub struct Sets(BTreeMap<SetId, Vec<Row>>);

impl Sets {
    /// The rows of the sets that `other` lacks.
    pub fn without<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a Row> {
        self.0.iter().filter(|(set, _)| !other.0.contains_key(set)).flat_map(|(_, rows)| rows)
    }

    /// Takes backends that are sorted by address.
    pub fn add_backends(
        &mut self,
        service: ServiceId,
        backends: &[Peer],
        weights: &[Weight],
        algorithm: Algorithm,
    ) -> BackendSet {
        if backends.is_empty() {
            return BackendSet::default();
        }
        let (turns, is_flat) = (weights::turns(weights), backends.len() <= MAX_FLAT_SET);
        let mut maglev = match &turns {
            _ if !algorithm.is_hashed() => None,
            Some(turns) => Lookup::weighted(backends, turns),
            None => Lookup::of(backends),
        };
        // Without a Maglev table to apply the weights, a backend gets a slot for each of its turns.
        let repeated = turns.as_ref().filter(|_| maglev.is_none());
        let repeated =
            repeated.map(|it| Vec::from_iter(it.iter().map(|&at| backends[at as usize])));
        let backends = repeated.as_deref().unwrap_or(backends);
        // Maglev's rows are part of the set's id, so that a change of algorithm is one atomic
        // switch too.
        let id = |content: &[u8], has_maglev: bool| {
            let table = turns.as_deref().map_or(&b"maglev"[..], cast_slice);
            let parts = [bytes_of(&service), content, table];
            SetId { id: digest(&parts[..2 + usize::from(has_maglev)]) }
        };
        let (set, mut rows) = if is_flat {
            let set = id(cast_slice(backends), maglev.is_some());
            (set, slots(set, backends))
        } else {
            let directory = self.add_shards(backends, |shard| id(cast_slice(shard), false));
            if let Some(maglev) = &mut maglev {
                maglev.renumber(&sharded_slots(backends, &directory));
            }
            let set = id(bytes_of(&directory), maglev.is_some());
            (set, vec![Row::Shards(set, directory.into())])
        };
        let chunks = (0..).zip(maglev.iter().flat_map(Lookup::chunks));
        rows.extend(chunks.map(|(at, chunk)| Row::Maglev(SlotKey::new(set, at), chunk.into())));
        self.0.insert(set, rows);
        let maglev_size = maglev.map_or(0, |maglev| maglev.table_size());
        BackendSet { set, count: backends.len() as u32, maglev_size }
    }

    fn add_shards(&mut self, backends: &[Peer], id: impl Fn(&[Peer]) -> SetId) -> ShardDirectory {
        let mut shards: [Vec<Peer>; SHARDS] = array::from_fn(|_| Vec::new());
        backends.iter().for_each(|backend| shards[shard_of(backend)].push(*backend));
        let mut directory = ShardDirectory { sets: [0; SHARDS], starts: [0; SHARDS] };
        let mut start = 0;
        for (index, shard) in shards.iter().enumerate() {
            directory.starts[index] = start;
            start += shard.len() as u32;
            if !shard.is_empty() {
                let set = id(shard);
                directory.sets[index] = set.id;
                self.0.insert(set, slots(set, shard));
            }
        }
        directory
    }

    pub fn add_source_ranges(&mut self, service: ServiceId, ranges: &[IpNet]) -> SetId {
        if ranges.is_empty() {
            return SetId::default();
        }
        let key = |set, range: &IpNet| SourceRangeKey {
            prefix_len: SourceRange::BITS - u32::from(range.max_prefix_len() - range.prefix_len()),
            range: SourceRange::new(set, range.network().into()),
        };
        let content: Vec<_> = ranges.iter().map(|range| key(SetId::default(), range)).collect();
        let set = SetId { id: digest(&[bytes_of(&service), cast_slice(&content)]) };
        let mut keys: Vec<_> = ranges.iter().map(|range| key(set, range)).collect();
        keys.sort_unstable_by_key(|key| (key.range.source, key.prefix_len));
        keys.dedup_by_key(|key| (key.range.source, key.prefix_len));
        self.0.insert(set, keys.into_iter().map(Row::SourceRange).collect());
        set
    }
}

fn slots(set: SetId, backends: &[Peer]) -> Vec<Row> {
    (0..)
        .zip(backends)
        .map(|(slot, &backend)| Row::Backend(SlotKey::new(set, slot), backend))
        .collect()
}

/// The slot that each backend has in its sharded set.
fn sharded_slots(backends: &[Peer], directory: &ShardDirectory) -> Vec<u32> {
    let mut next = directory.starts;
    let take = |backend| {
        let next = &mut next[shard_of(backend)];
        *next += 1;
        *next - 1
    };
    backends.iter().map(take).collect()
}
