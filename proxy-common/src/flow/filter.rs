//! Tells most packets, without a hash map, that they have no flow or which one they have.
//!
//! Each tuple in the table is added to one cell of an array, and subtracted when it goes. A cell
//! with a single tuple therefore spells out that tuple's fingerprint and its flow's id.

use super::{FlowId, FlowKey};
use crate::base::{hash::mix, net::Addr};

const INDEX_BITS: u32 = 18;
const COUNT_BITS: u32 = 24;
const FINGERPRINT_BITS: u32 = 14;
/// How many ids a cell can tell apart.
const MOST_IDS: u32 = 1 << (u64::BITS - COUNT_BITS - FINGERPRINT_BITS);
/// A flow table has twice as many ids as flows.
pub const MOST_FLOWS: u32 = MOST_IDS / 2;

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct FlowFilter {
    /// From the lowest bit: a count of tuples, the sum of their fingerprints, and that of their ids.
    pub cells: [u64; 1 << INDEX_BITS],
}

/// What a cell says of a packet and its answer, at either hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    NoFlow,
    /// This flow or none.
    Only(FlowId),
    Several,
}

/// A tuple's hash. It is the same for both directions, so that a reply's tuple also leads to its
/// request's flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TupleHash(u32);

impl TupleHash {
    pub fn of(key: &FlowKey) -> Self {
        let end = |addr: Addr, port: u16| addr.fold() ^ u64::from(port);
        let ends =
            end(key.src, key.src_port.number).wrapping_add(end(key.dst, key.dst_port.number));
        Self((mix(ends) >> u32::BITS) as u32)
    }

    pub fn index(self) -> usize {
        (self.0 >> FINGERPRINT_BITS) as usize
    }

    fn fingerprint(self) -> u64 {
        u64::from(self.0) % (1 << FINGERPRINT_BITS)
    }

    /// What a tuple of this flow adds to its cell.
    pub fn share(self, flow: FlowId) -> u64 {
        (u64::from(flow.id) << FINGERPRINT_BITS | self.fingerprint()) << COUNT_BITS | 1
    }

    pub fn hint(self, cell: u64) -> Hint {
        let flow = FlowId { id: (cell >> (COUNT_BITS + FINGERPRINT_BITS)) as u32 };
        if cell % (1 << COUNT_BITS) > 1 {
            Hint::Several
        } else if cell == self.share(flow) {
            Hint::Only(flow)
        } else {
            Hint::NoFlow
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use core::net::IpAddr;

    use super::*;
    use crate::base::net::Port;

    fn keys(client: &str, server: &str) -> impl Iterator<Item = FlowKey> {
        let [src, dst] = [client, server].map(|ip| ip.parse::<IpAddr>().unwrap().into());
        let key = FlowKey { src, dst, dst_port: Port::new(80), ..FlowKey::default() };
        (30_000..50_000).map(move |port| FlowKey { src_port: Port::new(port), ..key })
    }

    #[test]
    fn a_cell_names_its_only_flow_in_both_directions() {
        let key = keys("10.0.0.1", "10.0.0.2").next().unwrap();
        let (hash, last) = (TupleHash::of(&key), FlowId { id: MOST_IDS - 1 });
        assert_eq!(TupleHash::of(&key.answer()), hash);
        assert_eq!(hash.hint(0), Hint::NoFlow);
        let (own, other) = (hash.share(last), TupleHash(!hash.0).share(last));
        assert_eq!(hash.hint(other), Hint::NoFlow);
        assert_eq!(hash.hint(own.wrapping_add(other)), Hint::Several);
        assert_eq!(hash.hint(own.wrapping_add(other).wrapping_sub(other)), Hint::Only(last));
    }

    #[test]
    fn the_flows_of_a_neighbour_cost_a_client_few_lookups() {
        for [client, neighbour, server] in
            [["10.0.0.1", "10.0.0.2", "10.1.0.1"], ["fd00::1", "fd00:0:0:1::1", "fd01::1"]]
        {
            let mut cells = std::vec![0u64; 1 << INDEX_BITS];
            for hash in keys(neighbour, server).map(|key| TupleHash::of(&key)) {
                cells[hash.index()] += hash.share(FlowId::default());
            }
            let hashes = keys(client, server).map(|key| TupleHash::of(&key));
            // Even spreading gives 55.
            assert!(hashes.filter(|it| it.hint(cells[it.index()]) != Hint::NoFlow).count() < 100);
        }
    }
}
