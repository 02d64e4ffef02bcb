//! Large backend sets, split so that a change of one backend rewrites only one part.
//!
//! Each shard is an ordinary set in `backends`. The whole set has no slots of its own there, only
//! a [`ShardDirectory`], and its slots run through the shards in order.

use crate::{
    base::{hash::mix, net::Peer},
    service::{SetId, SlotKey},
};

/// A larger set is sharded.
pub const MAX_FLAT_SET: usize = 256;

pub const SHARDS: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct ShardDirectory {
    /// The [`SetId`] of each shard, or zero for an empty one.
    pub sets: [u64; SHARDS],
    /// For each shard, how many backends the earlier ones hold.
    pub starts: [u32; SHARDS],
}

impl ShardDirectory {
    /// Where `backends` has a slot of the whole set.
    pub fn locate(&self, slot: u32) -> SlotKey {
        // A search in two steps of eight, by adding up signs. The verifier would follow each
        // outcome of a branch, and Linux 6.1's loses the bounds of a binary search.
        let is_reached = |start: u32| (start.wrapping_sub(slot).wrapping_sub(1) >> 31) as usize;
        let (starts, sets) = (self.starts.as_chunks::<8>().0, self.sets.as_chunks::<8>().0);
        let row = (1..8).map(|row| is_reached(starts[row][0])).sum::<usize>() % 8;
        let column = (1..8).map(|column| is_reached(starts[row][column])).sum::<usize>() % 8;
        SlotKey::new(SetId { id: sets[row][column] }, slot.wrapping_sub(starts[row][column]))
    }
}

/// The shard that a backend belongs to, whatever else the set holds.
pub fn shard_of(backend: &Peer) -> usize {
    (mix(mix(backend.addr.fold()) ^ u64::from(backend.port.number)) % SHARDS as u64) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_run_through_the_shards_and_skip_empty_ones() {
        for size_of in [|shard| shard % 3, |shard| (shard + 1) % 2, |_| 5] as [fn(u32) -> u32; 3] {
            let set = |shard| SetId { id: u64::from(shard) + 1 };
            let directory = ShardDirectory {
                sets: core::array::from_fn(|shard| set(shard as u32).id),
                starts: core::array::from_fn(|shard| (0..shard as u32).map(size_of).sum()),
            };
            let places = (0..SHARDS as u32)
                .flat_map(|shard| (0..size_of(shard)).map(move |at| SlotKey::new(set(shard), at)));
            for (slot, place) in (0..).zip(places) {
                assert_eq!(directory.locate(slot), place);
            }
        }
    }
}
