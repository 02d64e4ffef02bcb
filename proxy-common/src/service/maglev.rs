//! Maglev for small backend sets, without a lookup table.
//!
//! In Maglev each backend ranks the table's entries in an order of its own, and the backends take
//! turns to claim their best free entry. Nearly every entry thus goes to the backend that ranks it
//! best, and among a few backends that one is quickly computed.

use crate::service::{MAGLEV_CHUNK, MaglevChunk};

/// The length of the table that the ranks stand for. A prime.
pub const TABLE_SIZE: u32 = 16381;

/// A larger set has a table.
pub const MAX_RANKED_SET: usize = 32;

/// A backend's permutation, inverted: it ranks an entry `(factor * entry + term) % TABLE_SIZE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranking {
    /// Never zero, which marks the end of a set's rankings.
    pub factor: u16,
    pub term: u16,
}

/// Stores the rankings of a set's backends, by slot, in the place of its table's first chunk.
pub fn pack(rankings: impl IntoIterator<Item = Ranking>) -> MaglevChunk {
    let mut slots = [0; MAGLEV_CHUNK];
    for (pair, ranking) in slots.as_chunks_mut().0.iter_mut().zip(rankings) {
        *pair = [ranking.factor, ranking.term];
    }
    MaglevChunk { slots }
}

/// Whether a Maglev set of this many backends has rankings, given that it has no table.
pub fn is_ranked(count: u32) -> bool {
    (2..=MAX_RANKED_SET as u32).contains(&count)
}

/// The slot of the backend that ranks a flow's entry best. In a tie the earlier slot wins, whose
/// turn comes first.
pub fn best_ranked(rankings: &MaglevChunk, flow_hash: u32) -> u32 {
    const SLOTS: u32 = MAX_RANKED_SET as u32;
    let entry = flow_hash % TABLE_SIZE;
    let (mut best, mut slot) = (TABLE_SIZE * SLOTS, 0);
    // Bounded by the set's count instead, this loop fails the verifiers of Linux 6.1 and 6.12.
    while slot < SLOTS {
        let at = 2 * slot as usize;
        let (factor, term) = (rankings.slots[at] as u32, rankings.slots[at + 1] as u32);
        if factor == 0 {
            break;
        }
        let rank = (factor * entry + term) % TABLE_SIZE * SLOTS + slot;
        // The minimum, without a branch whose outcomes the verifier would follow one by one. Both
        // are below 2^20, and a shift by 31 would be compiled into a branch again.
        let gain = rank.wrapping_sub(best);
        best = best.wrapping_add(gain & (gain as i32 >> 20) as u32);
        slot += 1;
    }
    best % SLOTS
}
