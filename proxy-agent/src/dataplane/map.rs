//! Typed access to the maps, and their names.

use std::{io, marker::PhantomData};

use bytemuck::{CheckedBitPattern, NoUninit, bytes_of, checked::try_pod_read_unaligned};
use proxy_common::{
    event::Counters,
    flow::{Flow, FlowKey},
    net::{Addr, IfIndex, Peer, Seconds},
    node::{Device, LocalAddress, Settings, Status},
    service::{
        Affinity, AffinityKey, EndpointKey, EndpointState, Frontend, FrontendKey, MaglevChunk,
        ServiceId, ServiceLabel, SlotKey, SourceRange,
    },
};

use super::sys::RawMap;

/// A map's name, tied to the types of its keys and values.
pub struct Schema<K, V> {
    pub name: &'static str,
    types: PhantomData<fn() -> (K, V)>,
}

const fn schema<K, V>(name: &'static str) -> Schema<K, V> {
    Schema { name, types: PhantomData }
}

pub const FRONTENDS: Schema<FrontendKey, Frontend> = schema("frontends");
pub const BACKENDS: Schema<SlotKey, Peer> = schema("backends");
pub const MAGLEV: Schema<SlotKey, MaglevChunk> = schema("maglev");
pub const ENDPOINTS: Schema<EndpointKey, EndpointState> = schema("endpoints");
pub const SERVICES: Schema<ServiceId, ServiceLabel> = schema("services");
pub const SOURCE_RANGES: Schema<SourceRangeKey, bool> = schema("source_ranges");
pub const AFFINITY: Schema<AffinityKey, Affinity> = schema("affinity");
pub const DEVICES: Schema<IfIndex, Device> = schema("devices");
pub const ADDRESSES: Schema<Addr, LocalAddress> = schema("addresses");
pub const FLOWS: Schema<FlowKey, Flow> = schema("flows");
pub const CONNECTIONS: Schema<ServiceId, u64> = schema("connections");
pub const SETTINGS: Schema<u32, Settings> = schema("settings");
pub const STATUS: Schema<u32, Status> = schema("status");
pub const COUNTERS: Schema<u32, Counters> = schema("counters");
pub const TRACE_UNTIL: Schema<u32, Seconds> = schema("trace_until");

/// The maps that can be replaced with larger ones.
pub const TABLES: [&str; 8] = [
    FRONTENDS.name,
    BACKENDS.name,
    MAGLEV.name,
    ENDPOINTS.name,
    SERVICES.name,
    DEVICES.name,
    ADDRESSES.name,
    FLOWS.name,
];
pub const FIXED: [&str; 9] = [
    SOURCE_RANGES.name,
    AFFINITY.name,
    CONNECTIONS.name,
    SETTINGS.name,
    STATUS.name,
    COUNTERS.name,
    TRACE_UNTIL.name,
    "cursors",
    "fragments",
];
/// Pinned, but not for dumping.
pub const INTERNAL: [&str; 4] = ["events", "flow_filter", "tcp_sockets", "udp_sockets"];

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct SourceRangeKey {
    pub prefix_len: u32,
    pub range: SourceRange,
}

pub trait Layout: NoUninit + CheckedBitPattern {}
impl<T: NoUninit + CheckedBitPattern> Layout for T {}

pub struct Map<K, V> {
    raw: RawMap,
    types: PhantomData<fn() -> (K, V)>,
}

impl<K: Layout, V: Layout> Map<K, V> {
    pub fn new(_: &Schema<K, V>, raw: RawMap) -> Self {
        Self { raw, types: PhantomData }
    }

    /// Anyone privileged can write to a map. An entry that makes no sense reads as missing.
    pub fn get(&self, key: &K) -> io::Result<Option<V>> {
        Ok(self.raw.get(bytes_of(key))?.and_then(|value| try_pod_read_unaligned(&value).ok()))
    }

    pub fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.raw.put(bytes_of(key), bytes_of(value))
    }

    pub fn delete(&self, key: &K) -> io::Result<()> {
        self.raw.delete(bytes_of(key))
    }

    pub fn scan(&self, mut visit: impl FnMut(K, V)) -> io::Result<()> {
        self.raw.scan(|key, value| {
            if let (Ok(key), Ok(value)) =
                (try_pod_read_unaligned(key), try_pod_read_unaligned(value))
            {
                visit(key, value);
            }
            Ok(())
        })
    }
}

/// An array with one value.
impl<V: Layout + Default> Map<u32, V> {
    pub fn read(&self) -> io::Result<V> {
        Ok(self.get(&0)?.unwrap_or_default())
    }

    pub fn write(&self, value: &V) -> io::Result<()> {
        self.put(&0, value)
    }
}

impl Map<u32, Counters> {
    /// Sums the counters of all CPUs.
    pub fn total(&self) -> io::Result<Counters> {
        let mut total = [0u64; size_of::<Counters>() / 8];
        for cpu in self.raw.get(bytes_of(&0u32))?.unwrap_or_default().chunks(size_of::<Counters>())
        {
            for (sum, count) in total.iter_mut().zip(cpu.chunks_exact(8)) {
                *sum = sum.wrapping_add(bytemuck::pod_read_unaligned(count));
            }
        }
        Ok(bytemuck::checked::cast(total))
    }
}
