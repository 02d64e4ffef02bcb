//! Every map. Names stay within the kernel's 15 characters.

use aya_ebpf::{
    Global,
    btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, SkStorage},
    macros::btf_map,
};
use proxy_common::{
    event::{Counters, Event},
    flow::{Flow, FlowFilter, FlowKey, FragmentKey, FragmentPorts},
    net::{Addr, IfIndex, Peer, Seconds},
    node::{Device, LocalAddress, Settings, Status},
    service::{
        Affinity, AffinityKey, EndpointKey, EndpointState, Frontend, FrontendKey, MaglevChunk,
        ServiceId, ServiceLabel, SlotKey, SourceRange,
    },
    socket::{Binding, UdpBindings},
};

use crate::{
    kernel::{ON_DEMAND, Table, TableShape},
    packet::Work,
};

/// Declares a [`Table`]. The agent creates the hash map inside it, copying the type information of
/// the otherwise unused shape.
macro_rules! tables {
    ($($table:ident $slots:literal, $shape:ident $name:literal: $key:ty => $value:ty;)*) => {$(
        #[btf_map(name = $slots)]
        pub static $table: Table<$key, $value> = Table::new();
        #[btf_map(name = $name)]
        static $shape: TableShape<$key, $value> = TableShape::new();
    )*};
}

tables! {
    FRONTENDS "frontends_slots", FRONTENDS_SHAPE "frontends": FrontendKey => Frontend;
    BACKENDS "backends_slots", BACKENDS_SHAPE "backends": SlotKey => Peer;
    MAGLEV "maglev_slots", MAGLEV_SHAPE "maglev": SlotKey => MaglevChunk;
    ENDPOINTS "endpoints_slots", ENDPOINTS_SHAPE "endpoints": EndpointKey => EndpointState;
    SERVICES "services_slots", SERVICES_SHAPE "services": ServiceId => ServiceLabel;
    DEVICES "devices_slots", DEVICES_SHAPE "devices": IfIndex => Device;
    ADDRESSES "addresses_slots", ADDRESSES_SHAPE "addresses": Addr => LocalAddress;
    FLOWS "flows_slots", FLOWS_SHAPE "flows": FlowKey => Flow;
}

#[btf_map(name = "flow_filter")]
pub static FLOW_FILTER: Array<FlowFilter, 1> = Array::new();

#[btf_map(name = "source_ranges")]
pub static SOURCE_RANGES: LpmTrie<SourceRange, bool, { 1 << 20 }> = LpmTrie::new();

#[btf_map(name = "affinity")]
pub static AFFINITY: LruHashMap<AffinityKey, Affinity, 65536> = LruHashMap::new();

/// Round-robin positions.
#[btf_map(name = "cursors")]
pub static CURSORS: LruHashMap<ServiceId, u64, 16384> = LruHashMap::new();

#[btf_map(name = "connections")]
pub static CONNECTIONS: HashMap<ServiceId, u64, 131072, ON_DEMAND> = HashMap::new();

#[btf_map(name = "fragments")]
pub static FRAGMENTS: LruHashMap<FragmentKey, FragmentPorts, 8192> = LruHashMap::new();

#[btf_map(name = "settings")]
pub static SETTINGS: Array<Settings, 1> = Array::new();

#[btf_map(name = "status")]
static STATUS: Array<Status, 1> = Array::new();

#[btf_map(name = "counters")]
pub static COUNTERS: PerCpuArray<Counters, 1> = PerCpuArray::new();

/// Events flow until this time, which a listener keeps pushing back.
#[btf_map(name = "trace_until")]
pub static TRACE_UNTIL: Array<Seconds, 1> = Array::new();

#[btf_map(name = "events")]
pub static EVENTS: RingBuf<Event, { 1 << 19 }> = RingBuf::new();

#[btf_map(name = "tcp_sockets")]
pub static TCP_SOCKETS: SkStorage<Binding> = SkStorage::new();

#[btf_map(name = "udp_sockets")]
pub static UDP_SOCKETS: SkStorage<UdpBindings> = SkStorage::new();

#[btf_map(name = "work")]
pub static WORK: PerCpuArray<Work, 1> = PerCpuArray::new();

/// Set by the agent as it loads the programs.
#[unsafe(no_mangle)]
pub static FAST_PATH: Global<u8> = Global::new(0);
