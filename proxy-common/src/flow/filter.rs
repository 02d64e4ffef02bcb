//! Tells most packets that they belong to no flow, without the cost of a hash map.

use super::FlowKey;
use crate::{hash::mix, net::Addr};

const CELL_BITS: u32 = 19;

/// How many passes a mark outlasts. One would do, but for a program that is still writing an older
/// mark over the collector's.
const LIFETIME: u32 = 3;

/// Each key marks a cell as it is added, and again in every pass of the collector. Nothing is ever
/// cleared: marks lapse as passes end. So no race and no crash can hide a flow.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct FlowFilter {
    passes: u32,
    /// Keeps the count, which every packet reads, out of the marks' cache lines.
    _pad: [u32; 31],
    /// The count of passes at which each cell's mark lapses.
    marks: [u32; 1 << CELL_BITS],
}

impl FlowFilter {
    /// False only if the table has no entry for this packet or its answer, at either hook.
    #[inline(always)]
    pub fn may_hold(&self, key: &FlowKey) -> bool {
        self.marks[cell(key)] > self.passes
    }

    #[inline(always)]
    pub fn mark(&mut self, key: &FlowKey) {
        self.marks[cell(key)] = self.passes + LIFETIME;
    }

    /// Call it only when every key in the table has been marked since the last call.
    #[inline(always)]
    pub fn end_pass(&mut self) {
        self.passes += 1;
    }
}

/// The same for both directions, so that a connection touches few cells.
#[inline(always)]
fn cell(key: &FlowKey) -> usize {
    let end = |addr: Addr, port: u16| addr.fold() ^ u64::from(port);
    let ends = end(key.src, key.src_port.number).wrapping_add(end(key.dst, key.dst_port.number));
    (mix(ends) >> (u64::BITS - CELL_BITS)) as usize
}

#[cfg(test)]
mod tests {
    extern crate std;

    use core::net::IpAddr;

    use super::*;
    use crate::net::Port;

    fn keys(client: &str, server: &str) -> impl Iterator<Item = FlowKey> + Clone {
        let [src, dst] = [client, server].map(|ip| ip.parse::<IpAddr>().unwrap().into());
        let key = FlowKey { src, dst, dst_port: Port::new(80), ..FlowKey::default() };
        (30_000..35_000).map(move |port| FlowKey { src_port: Port::new(port), ..key })
    }

    fn with_filter(test: impl FnOnce(&mut FlowFilter)) {
        let mut words = std::vec![0u32; size_of::<FlowFilter>() / 4];
        test(&mut bytemuck::cast_slice_mut(&mut words)[0]);
    }

    #[test]
    fn a_mark_covers_both_directions_until_it_lapses() {
        with_filter(|filter| {
            let key = keys("10.0.0.1", "10.0.0.2").next().unwrap();
            assert!(!filter.may_hold(&key));
            filter.mark(&key);
            for _ in 0..LIFETIME {
                assert!(filter.may_hold(&key) && filter.may_hold(&key.answer()));
                filter.end_pass();
            }
            assert!(!filter.may_hold(&key));
        });
    }

    #[test]
    fn the_flows_of_a_neighbour_mark_few_of_a_clients_cells() {
        for [client, neighbour, server] in
            [["10.0.0.1", "10.0.0.2", "10.1.0.1"], ["fd00::1", "fd00:0:0:1::1", "fd01::1"]]
        {
            with_filter(|filter| {
                keys(neighbour, server).for_each(|key| filter.mark(&key));
                // Even spreading gives 48.
                assert!(keys(client, server).filter(|key| filter.may_hold(key)).count() < 100);
            });
        }
    }
}
