//! Least connections: a new connection goes to the backend with the fewest open ones for its weight.
//!
//! The programs record each connection, so that it is taken off the count exactly once. The agent
//! compares the records with the connections that exist, since some end without a packet.

use crate::{layout, service::Weight};

/// How many slots of a set one choice compares. A power of two.
pub const CANDIDATES: u32 = 8;

layout! {
    /// This node's connections to one backend. The two counts only grow, which lets the agent tell
    /// an error from the changes during its own reading.
    pub struct Load [24] {
        pub opened: u64,
        pub closed: u64,
        pub weight: Weight,
        pub _pad: u32,
    }
}

impl Load {
    /// Above the cost of any real load, and small enough for [`least_loaded`].
    pub const MAX_COST: u32 = u32::MAX / 2 / CANDIDATES;

    /// Open connections for each unit of weight, scaled so that one more always shows.
    pub fn cost(&self) -> u32 {
        let open = (self.opened.wrapping_sub(self.closed) as i64).max(0) as u64;
        (open.wrapping_mul(1024) / u64::from(self.weight.tenths.max(1))).min(Self::MAX_COST.into())
            as u32
    }
}

/// The cheapest of a few slots in a row, from a random one. The first wins a tie, and a backend has
/// slots by its weight, so idle backends are chosen by weight too.
pub fn least_loaded(count: u32, entropy: u32, cost: impl Fn(u32) -> u32) -> u32 {
    let count = count.max(1);
    let (first, mut best) = (entropy % count, u32::MAX);
    for step in 0..CANDIDATES {
        if step >= core::hint::black_box(count) {
            break;
        }
        best = best.min(cost((first + step) % count).wrapping_mul(CANDIDATES) | step);
    }
    (first + best % CANDIDATES) % count
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;

    fn open_many(weights: &[u8], connections: u32) -> Vec<u64> {
        let load = |&it| Load { weight: Weight::new(it).unwrap(), ..Load::default() };
        let mut loads = Vec::from_iter(weights.iter().map(load));
        for number in 0..connections {
            let entropy = crate::base::hash::mix(number.into()) as u32;
            let slot = least_loaded(loads.len() as u32, entropy, |it| loads[it as usize].cost());
            loads[slot as usize].opened += 1;
        }
        loads.iter().map(|it| it.opened).collect()
    }

    #[test]
    fn open_connections_follow_the_weights() {
        assert_eq!(open_many(&[1; 4], 40), [10; 4]);
        assert_eq!(open_many(&[1, 3, 100], 208), [2, 6, 200]);
        let many = open_many(&[1; 100], 10_000);
        assert!(many.iter().all(|it| (97..=103).contains(it)), "{many:?}");
    }

    #[test]
    fn a_count_below_zero_is_no_load() {
        assert_eq!(Load { closed: 1, ..Load::default() }.cost(), 0);
    }
}
