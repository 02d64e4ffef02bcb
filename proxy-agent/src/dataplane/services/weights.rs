//! Weights, as turns: a round in which each backend comes up as often as its weight says.

use crate::model::Weight;

/// A round has at most this many turns, or this many for each backend. Weights that need more
/// are scaled down and rounded.
const MAX_TURNS: usize = 1024;
const MAX_TURNS_EACH: usize = 4;

/// The backend of each turn, by its index, with each one's turns spread evenly over the round.
/// `None` if the weights are equal.
pub fn turns(weights: &[Weight]) -> Option<Vec<u32>> {
    if weights.windows(2).all(|pair| pair[0] == pair[1]) {
        return None;
    }
    let numbers = || weights.iter().map(|weight| weight.tenths as usize);
    let unit = numbers().fold(0, gcd);
    let total: usize = numbers().map(|weight| weight / unit).sum();
    let length = total.min(MAX_TURNS.max(MAX_TURNS_EACH * weights.len()));
    let mut turns = Vec::with_capacity(length);
    for (backend, weight) in (0..).zip(numbers()) {
        let count = ((weight / unit * length + total / 2) / total).max(1);
        // Each turn is in the middle of its part of the round.
        turns.extend((0..count).map(|turn| (((2 * turn + 1) << 16) / count, backend)));
    }
    turns.sort_unstable();
    Some(turns.into_iter().map(|(_, backend)| backend).collect())
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(weights: &[u8]) -> Option<Vec<u32>> {
        turns(&Vec::from_iter(weights.iter().map(|&it| Weight::new(it).unwrap())))
    }

    #[test]
    fn a_round_is_short_and_mixed() {
        assert_eq!(round(&[7, 7, 7]), None);
        assert_eq!(round(&[20, 40, 10]).unwrap(), [1, 0, 1, 2, 1, 0, 1]);
    }

    #[test]
    fn a_long_round_is_scaled_and_leaves_nobody_out() {
        let round = round(&[&[1, 50][..], &[100; 20]].concat()).unwrap();
        let count = |backend| round.iter().filter(|&&turn| turn == backend).count();
        assert_eq!([count(0), count(1), count(2)], [1, 25, 50]);
    }
}
