//! Maglev's consistent hashing (Eisenbud et al., NSDI 2016).

use bytemuck::bytes_of;
use proxy_common::{
    base::net::Peer,
    service::{
        MAGLEV_CHUNK, MaglevChunk,
        maglev::{self, Ranking},
    },
};

use crate::util::digest::digest;

/// Both table sizes are prime. A table keeps its size as backends come and go, or every flow would move.
const SMALL: usize = maglev::TABLE_SIZE as usize;
const LARGE: usize = 65521;

/// How far from even, in percent, rankings may put a backend's share. Permutations that happen to
/// resemble each other go further, and their set gets a table.
const MAX_SKEW: usize = 10;

/// How the programs get from a flow's hash to a slot.
pub enum Lookup {
    Rankings(Box<MaglevChunk>),
    Table(Vec<u16>),
}

impl Lookup {
    /// `None` if there is no choice to make, or if there are more backends than a table can spread
    /// evenly; the choice is then random.
    pub fn of(backends: &[Peer]) -> Option<Self> {
        if maglev::is_ranked(backends.len() as u32) {
            let ranking = |backend| Permutation::of(backend, SMALL).invert();
            let rankings = maglev::pack(backends.iter().map(ranking));
            if is_even(&rankings, backends.len()) {
                return Some(Self::Rankings(rankings.into()));
            }
        }
        table(backends, 0..backends.len()).map(Self::Table)
    }

    /// A table in which the backends take `turns`, each an index into `backends`.
    pub fn weighted(backends: &[Peer], turns: &[u32]) -> Option<Self> {
        table(backends, turns.iter().map(|&turn| turn as usize)).map(Self::Table)
    }

    /// Zero for rankings, which need no table.
    pub fn table_size(&self) -> u32 {
        match self {
            Self::Rankings(_) => 0,
            Self::Table(table) => table.len() as u32,
        }
    }

    /// Replaces each backend's index in the table with its entry in `slots`.
    pub fn renumber(&mut self, slots: &[u32]) {
        if let Self::Table(table) = self {
            table.iter_mut().for_each(|entry| *entry = slots[usize::from(*entry)] as u16);
        }
    }

    pub fn chunks(&self) -> Vec<MaglevChunk> {
        let chunk = |part: &[u16]| {
            let mut slots = [0; MAGLEV_CHUNK];
            slots[..part.len()].copy_from_slice(part);
            MaglevChunk { slots }
        };
        match self {
            Self::Rankings(rankings) => vec![**rankings],
            Self::Table(table) => table.chunks(MAGLEV_CHUNK).map(chunk).collect(),
        }
    }
}

/// The order in which a backend wants the entries of a table.
struct Permutation {
    offset: usize,
    skip: usize,
}

impl Permutation {
    fn of(backend: &Peer, size: usize) -> Self {
        let seed = digest(&[bytes_of(&backend.addr), &backend.port.number.to_be_bytes()]);
        Self { offset: (seed >> 32) as usize % size, skip: seed as u32 as usize % (size - 1) + 1 }
    }

    /// Solves `entry = offset + rank * skip` for the rank, in a small table.
    fn invert(&self) -> Ranking {
        // By Fermat's little theorem, the inverse of the skip is its power `SMALL - 2`.
        let factor = (0..=SMALL.ilog2()).rev().fold(1, |power, bit| {
            power * power % SMALL * if (SMALL - 2) >> bit & 1 == 1 { self.skip } else { 1 } % SMALL
        });
        Ranking { factor: factor as u16, term: (factor * (SMALL - self.offset) % SMALL) as u16 }
    }
}

fn is_even(rankings: &MaglevChunk, count: usize) -> bool {
    let mut shares = vec![0; count];
    for entry in 0..maglev::TABLE_SIZE {
        shares[maglev::best_ranked(rankings, entry) as usize] += 1;
    }
    shares.iter().all(|share| SMALL.abs_diff(share * count) * 100 <= SMALL * MAX_SKEW)
}

/// Each entry is an index into `backends`. `None` for too few or too many of them.
fn table(backends: &[Peer], turns: impl Iterator<Item = usize> + Clone) -> Option<Vec<u16>> {
    let size = match backends.len() {
        count @ 2.. if count <= SMALL / 10 => SMALL,
        count @ 2.. if count <= LARGE / 4 => LARGE,
        _ => return None,
    };
    let mut walks: Vec<_> = backends.iter().map(|backend| Permutation::of(backend, size)).collect();
    const FREE: u16 = u16::MAX;
    let mut table = vec![FREE; size];
    // The backends take turns to claim the next free entry of their permutations.
    for slot in turns.cycle().take(size) {
        let Permutation { offset: entry, skip } = &mut walks[slot];
        while table[*entry] != FREE {
            *entry += *skip;
            *entry -= if *entry >= size { size } else { 0 };
        }
        table[*entry] = slot as u16;
    }
    Some(table)
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    fn backends(count: usize) -> Vec<Peer> {
        (0..count)
            .map(|n| SocketAddr::from(([10, 0, (n >> 8) as u8, n as u8], 80)).into())
            .collect()
    }

    /// The backend of each entry, as the programs would find it.
    fn choices(backends: &[Peer]) -> Vec<Peer> {
        let slots: Vec<usize> = match Lookup::of(backends).unwrap() {
            Lookup::Table(table) => table.into_iter().map(usize::from).collect(),
            Lookup::Rankings(rankings) => (0..maglev::TABLE_SIZE)
                .map(|entry| maglev::best_ranked(&rankings, entry) as usize)
                .collect(),
        };
        slots.into_iter().map(|slot| backends[slot]).collect()
    }

    #[test]
    fn small_sets_rarely_need_a_table_and_are_even_either_way() {
        let mut tables = 0;
        for set in backends(1500).chunks(5) {
            tables += usize::from(Lookup::of(set).unwrap().table_size() > 0);
            let choices = choices(set);
            for backend in set {
                let share = choices.iter().filter(|choice| *choice == backend).count();
                assert!(share.abs_diff(SMALL / 5) <= SMALL / 50, "{backend:?} has {share}");
            }
        }
        assert!(tables <= 3, "{tables} of 300 sets have a table");
    }

    #[test]
    fn backends_whose_permutations_run_in_step_get_a_table() {
        let mut by_skip = std::collections::HashMap::new();
        let twins = backends(1000).into_iter().find_map(|backend| {
            let Permutation { offset, skip } = Permutation::of(&backend, SMALL);
            let (twin, twins_offset) = by_skip.insert(skip, (backend, offset))?;
            let factor = usize::from(Permutation { offset, skip }.invert().factor);
            let lead = (SMALL + offset - twins_offset) * factor % SMALL;
            (lead < SMALL / 4).then_some([twin, backend])
        });
        assert_eq!(Lookup::of(&twins.unwrap()).unwrap().table_size(), SMALL as u32);
    }

    #[test]
    fn rankings_nearly_agree_with_the_table() {
        for (count, per_mille) in [(2, 1), (5, 10), (10, 20), (32, 35)] {
            let all = backends(count);
            assert_eq!(Lookup::of(&all).unwrap().table_size(), 0);
            let pairs = choices(&all).into_iter().zip(table(&all, 0..count).unwrap());
            let differ = pairs.filter(|&(choice, slot)| choice != all[usize::from(slot)]).count();
            assert!(differ * 1000 <= SMALL * per_mille, "{count} backends: {differ}");
        }
    }

    #[test]
    fn shares_differ_by_at_most_one_entry() {
        for count in [2, 7, 1638, 1639, 5000] {
            let mut shares = vec![0; count];
            table(&backends(count), 0..count)
                .unwrap()
                .into_iter()
                .for_each(|slot| shares[usize::from(slot)] += 1);
            let (least, most) = (shares.iter().min().unwrap(), shares.iter().max().unwrap());
            assert!(*least > 0 && most - least <= 1, "{count} backends: {least} to {most}");
        }
    }

    #[test]
    fn weights_set_the_shares_and_move_few_flows_between_the_others() {
        let all = backends(3);
        let [even, uneven] =
            [&[0, 1, 2][..], &[2, 0, 1, 2]].map(|it| table(&all, it.iter().copied()).unwrap());
        let share = |slot| uneven.iter().filter(|&&it| it == slot).count() * 100 / SMALL;
        assert_eq!([share(0), share(1), share(2)], [24, 24, 50]);
        let moved = even.iter().zip(&uneven).filter(|&(old, new)| old != new && *new != 2);
        assert!(moved.count() * 100 < SMALL * 3);
    }

    #[test]
    fn removing_a_backend_moves_few_flows_of_the_others() {
        // With 33, the table gives way to rankings.
        for count in [3, 10, 32, 33, 100, 1000] {
            let all = backends(count);
            let (before, after) = (choices(&all), choices(&[&all[..1], &all[2..]].concat()));
            let pairs = before.iter().zip(&after);
            let moved = pairs.filter(|&(old, new)| *old != all[1] && old != new).count();
            assert!(moved * 100 < SMALL * 3, "{count} backends: {moved} of {SMALL}");
        }
    }
}
