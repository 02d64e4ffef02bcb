//! Lets XDP find an encapsulated flow in one cache line, where the flow table takes up to five.
//!
//! An entry stands in for the flow only while a packet would leave its record as it is: in the same
//! second and epoch, and for TCP at the same sequence number. So only a SYN has to remove it.
//! It needs no lock, since its checksum covers all that a reader takes from it.

use crate::{
    base::{
        hash::mix,
        net::{Addr, Peer, Seconds},
    },
    flow::{FlowKey, Segment, Signal},
    layout,
    node::Epoch,
};

/// The maps' names. They are not pinned, and have their size only on a node with XDP.
pub const MAPS: [&str; 2] = ["xdp_flows", "xdp_backends"];
pub const BUCKETS: usize = 1 << 16;
pub const DESTINATIONS: usize = 1 << 14;

layout! {
    /// Where a flow's packets go. Many flows share one, so it stays in the processor's cache.
    pub struct Destination [40] {
        pub backend: Peer,
        pub node: Addr,
    }
}

impl Destination {
    fn digest(&self) -> u64 {
        mix(mix(self.node.fold() ^ u64::from(self.backend.port.number)) ^ self.backend.addr.fold())
    }

    pub fn is(&self, other: &Self) -> bool {
        self.backend.is(&other.backend) && self.node == other.node
    }

    pub fn slot(&self) -> DestinationSlot {
        DestinationSlot { index: self.digest() as u16 % DESTINATIONS as u16 }
    }
}

layout! {
    pub struct DestinationSlot [2] {
        pub index: u16,
    }
}

layout! {
    pub struct CachedFlow [16] {
        pub checksum: u64,
        pub second: Seconds,
        pub fingerprint: u16,
        pub destination: DestinationSlot,
    }
}

/// One cache line.
#[repr(C)]
#[derive(Default)]
pub struct CachedFlows {
    pub flows: [CachedFlow; 4],
}

/// All that a packet must have in common with the one that made an entry.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CacheKey {
    tuple: u64,
    seq_and_epoch: u64,
    now: Seconds,
}

impl CacheKey {
    /// Whether repeating this segment would tell its flow nothing new.
    pub fn suits(segment: &Segment) -> bool {
        segment.signal == Signal::Datagram
            || (segment.signal == Signal::Ack && segment.seq == segment.next)
    }

    /// The secret meets each word of the tuple, so that no client can pose as another.
    pub fn new(key: &FlowKey, segment: &Segment, epoch: Epoch, now: Seconds, secret: u64) -> Self {
        let keyed = |addr: Addr, seed: u64| {
            let [high, low]: [u64; 2] = bytemuck::cast(addr);
            mix(mix(high ^ seed) ^ low)
        };
        let ports = u64::from(key.src_port.number) << 24 | u64::from(key.dst_port.number) << 8;
        let seq = if segment.signal == Signal::Ack { segment.seq.number } else { 0 };
        Self {
            tuple: mix(keyed(key.src, secret).wrapping_add(ports | key.protocol as u64))
                ^ keyed(key.dst, !secret),
            seq_and_epoch: u64::from(seq) << 32 | u64::from(epoch.number),
            now,
        }
    }

    pub fn bucket(&self) -> u32 {
        self.tuple as u32 % BUCKETS as u32
    }

    fn fingerprint(&self) -> u16 {
        (self.tuple >> 48) as u16
    }

    fn checksum(&self, destination: &Destination) -> u64 {
        mix(mix(self.tuple ^ self.seq_and_epoch) ^ u64::from(self.now.seconds))
            ^ destination.digest()
    }
}

impl CachedFlow {
    /// Whether the packet is to go there. Another flow may have overwritten the destination's slot.
    pub fn leads_to(&self, key: &CacheKey, destination: &Destination) -> bool {
        self.checksum == key.checksum(destination)
    }
}

impl CachedFlows {
    pub fn candidate(&self, key: &CacheKey) -> Option<CachedFlow> {
        let is_its = |it: &&CachedFlow| (it.fingerprint, it.second) == (key.fingerprint(), key.now);
        self.flows.iter().find(is_its).copied()
    }

    pub fn remove(&mut self, key: &CacheKey) {
        for place in self.flows.iter_mut().filter(|it| it.fingerprint == key.fingerprint()) {
            *place = CachedFlow::default();
        }
    }

    /// Evicts no entry of this second, or flows in turn would all miss.
    pub fn add(&mut self, key: &CacheKey, destination: &Destination) {
        let (second, fingerprint) = (key.now, key.fingerprint());
        let (checksum, destination) = (key.checksum(destination), destination.slot());
        let is_free = |it: &&mut CachedFlow| it.second != second || it.fingerprint == fingerprint;
        if let Some(place) = self.flows.iter_mut().find(is_free) {
            *place = CachedFlow { checksum, second, fingerprint, destination };
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use core::net::IpAddr;
    use std::vec::Vec;

    use super::*;
    use crate::{
        base::net::{Port, Protocol},
        flow::Seq,
    };

    const NOW: Seconds = Seconds::new(100);
    const SECRET: u64 = 0x0123_4567_89ab_cdef;

    fn addr(text: &str) -> Addr {
        text.parse::<IpAddr>().unwrap().into()
    }

    fn tuple() -> FlowKey {
        let (src, dst) = (addr("2001:db8::1"), addr("2001:db8:1::1"));
        let (src_port, dst_port) = (Port::new(40_000), Port::new(80));
        FlowKey { src, dst, src_port, dst_port, protocol: Protocol::Tcp, ..FlowKey::default() }
    }

    fn ack(number: u32) -> Segment {
        let seq = Seq { number };
        Segment { seq, next: seq, signal: Signal::Ack, ..Segment::default() }
    }

    fn key_of(tuple: FlowKey) -> CacheKey {
        CacheKey::new(&tuple, &ack(7), Epoch::default(), NOW, SECRET)
    }

    fn destination() -> Destination {
        Destination { backend: Peer::new(addr("fd00::7"), Port::new(8080)), node: addr("fd01::2") }
    }

    fn finds(bucket: &CachedFlows, key: &CacheKey, destination: &Destination) -> bool {
        bucket.candidate(key).is_some_and(|it| it.leads_to(key, destination))
    }

    #[test]
    fn an_entry_holds_for_one_tuple_number_epoch_second_and_destination() {
        let (key, mut bucket) = (key_of(tuple()), CachedFlows::default());
        bucket.add(&key, &destination());
        assert!(finds(&bucket, &key, &destination()));
        let entry = bucket.flows[0];
        bucket.remove(&key);
        assert!(!finds(&bucket, &key, &destination()));
        for other in [
            key_of(FlowKey { src: addr("2001:db8::2"), ..tuple() }),
            key_of(FlowKey { src: addr("2001:db9::1"), ..tuple() }),
            key_of(FlowKey { dst: addr("2001:db8:1::2"), ..tuple() }),
            key_of(FlowKey { src_port: Port::new(40_001), ..tuple() }),
            key_of(FlowKey { dst_port: Port::new(81), ..tuple() }),
            key_of(FlowKey { protocol: Protocol::Udp, ..tuple() }),
            key_of(tuple().answer()),
            CacheKey::new(&tuple(), &ack(8), Epoch::default(), NOW, SECRET),
            CacheKey::new(&tuple(), &ack(7), Epoch { number: 1 }, NOW, SECRET),
            CacheKey::new(&tuple(), &ack(7), Epoch::default(), Seconds::new(101), SECRET),
        ] {
            assert!(!entry.leads_to(&other, &destination()), "{other:?}");
        }
        for other in [
            Destination { node: addr("fd01::3"), ..destination() },
            Destination { backend: Peer::new(addr("fd00::8"), Port::new(8080)), ..destination() },
            Destination { backend: Peer::new(addr("fd00::7"), Port::new(8081)), ..destination() },
        ] {
            assert!(!entry.leads_to(&key, &other), "{other:?}");
        }
    }

    #[test]
    fn only_datagrams_and_bare_acknowledgements_are_cached() {
        let suits = |signal| CacheKey::suits(&Segment { signal, ..ack(7) });
        let cached = Vec::from_iter(Signal::ALL.into_iter().filter(|&it| suits(it)));
        assert_eq!(cached, [Signal::Datagram, Signal::Ack]);
        assert!(!CacheKey::suits(&Segment { next: Seq { number: 8 }, ..ack(7) }));
    }

    #[test]
    fn nearly_all_of_100_000_flows_find_room_each_second() {
        let mut buckets = Vec::from_iter((0..BUCKETS).map(|_| CachedFlows::default()));
        for (now, client) in [(NOW, 0), (Seconds::new(101), 2)] {
            let keys = (0..100_000u32).map(|flow| {
                let src = Addr::from_words([1, 0, 0, client + flow % 2]);
                let tuple = FlowKey { src, src_port: Port::new((flow / 2) as u16), ..tuple() };
                CacheKey { now, ..key_of(tuple) }
            });
            keys.clone().for_each(|it| buckets[it.bucket() as usize].add(&it, &destination()));
            let missed =
                keys.filter(|it| !finds(&buckets[it.bucket() as usize], it, &destination()));
            // Even spreading gives 1,700.
            assert!(missed.count() < 2000);
        }
    }
}
