//! Maglev lookup tables (Eisenbud et al., NSDI 2016).

use bytemuck::bytes_of;
use proxy_common::net::Peer;

use super::rows::digest;

/// Both prime. A table keeps its size as backends come and go, or every flow would move.
const SMALL: usize = 16381;
const LARGE: usize = 65521;

/// Each entry is an index into `backends`. Empty if there is no choice to make, or if there are
/// more backends than a table can spread evenly; the choice is then random.
pub fn table(backends: &[Peer]) -> Vec<u16> {
    let size = match backends.len() {
        count @ 2.. if count <= SMALL / 10 => SMALL,
        count @ 2.. if count <= LARGE / 4 => LARGE,
        _ => return Vec::new(),
    };
    // Each backend walks the table in an order of its own, and they take turns to claim an entry.
    let mut walks: Vec<_> = backends
        .iter()
        .map(|backend| {
            let seed = digest(&[bytes_of(&backend.addr), &backend.port.number.to_be_bytes()]);
            ((seed >> 32) as usize % size, seed as u32 as usize % (size - 1) + 1)
        })
        .collect();
    let mut table = vec![None; size];
    for slot in (0..backends.len()).cycle().take(size) {
        let (position, stride) = &mut walks[slot];
        while table[*position].is_some() {
            *position = (*position + *stride) % size;
        }
        table[*position] = Some(slot as u16);
    }
    table.into_iter().flatten().collect()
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

    #[test]
    fn shares_differ_by_at_most_one_entry() {
        for count in [2, 7, 1638, 1639, 5000] {
            let mut shares = vec![0; count];
            table(&backends(count)).into_iter().for_each(|slot| shares[usize::from(slot)] += 1);
            let (least, most) = (shares.iter().min().unwrap(), shares.iter().max().unwrap());
            assert!(*least > 0 && most - least <= 1, "{count} backends: {least} to {most}");
        }
    }

    #[test]
    fn removing_a_backend_moves_few_flows_of_the_others() {
        for count in [3, 10, 100, 1000] {
            let all = backends(count);
            let rest = [&all[..1], &all[2..]].concat();
            let (before, after) = (table(&all), table(&rest));
            let pairs = before
                .iter()
                .zip(&after)
                .map(|(&a, &b)| (all[usize::from(a)], rest[usize::from(b)]));
            let moved = pairs.filter(|(old, new)| *old != all[1] && old != new).count();
            assert!(
                moved * 100 < before.len() * 3,
                "{count} backends: {moved} of {}",
                before.len()
            );
        }
    }
}
