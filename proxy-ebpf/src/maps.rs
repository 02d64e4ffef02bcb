//! The maps of `proxy_common`'s catalog, and those that are not pinned.

use aya_ebpf::btf_maps::{
    Array, ArrayOfMaps, LpmTrie, LruHashMap, PerCpuArray, ProgramArray, RingBuf, SkStorage,
};
use proxy_common::{
    catalog::*,
    features::flow_cache::{self, CachedFlows, Destination},
};

use crate::kernel::{ALIGNED, Hash, LruShape, LruTable, Table, TableShape, Timer};

macro_rules! map {
    ($static:ident, $name:expr, $type:ty) => {
        #[unsafe(link_section = ".maps")]
        #[unsafe(export_name = $name)]
        pub static $static: $type = <$type>::new();
    };
}

/// Declares the map behind a [`crate::kernel::Scratch`]. It is not pinned.
macro_rules! scratch {
    ($static:ident, $name:literal, $type:ty) => {
        #[allow(unsafe_code, reason = "a map needs a section and a symbol")]
        const $static: $crate::kernel::Scratch<$type> = {
            use aya_ebpf::btf_maps::PerCpuArray;

            #[unsafe(link_section = ".maps")]
            #[unsafe(export_name = $name)]
            static MAP: PerCpuArray<$crate::kernel::Guarded<$type>, 1> = PerCpuArray::new();
            $crate::kernel::Scratch(&MAP)
        };
    };
}
pub(crate) use scratch;

macro_rules! map_of_kind {
    // The agent creates the hash map in the slot, with the types of the otherwise unused shape.
    (Table, $static:ident, $name:literal, $_:literal, $key:ty, $value:ty) => {
        #[allow(dead_code, reason = "only tools read some")]
        pub const $static: Table<$key, $value> = {
            map!(SHAPE, $name, TableShape<$key, $value>);
            map!(SLOTS, concat!($name, "_slots"), ArrayOfMaps<TableShape<$key, $value>, 2>);
            Table(&SLOTS)
        };
    };
    (LruTable, $static:ident, $name:literal, $_:literal, $key:ty, $value:ty) => {
        pub const $static: LruTable<$key, $value> = {
            map!(SHAPE, $name, LruShape<$key, $value>);
            map!(SLOTS, concat!($name, "_slots"), ArrayOfMaps<LruShape<$key, $value>, 2>);
            LruTable(&SLOTS)
        };
    };
    (Hash, $static:ident, $name:literal, $size:literal, $key:ty, $value:ty) => {
        map!($static, $name, Hash<$key, $value, $size>);
    };
    (Lru, $static:ident, $name:literal, $size:literal, $key:ty, $value:ty) => {
        map!($static, $name, LruHashMap<$key, $value, $size>);
    };
    (Trie, $static:ident, $name:literal, $size:literal, $key:ty, $value:ty) => {
        map!($static, $name, LpmTrie<<$key as TrieKey>::Prefix, $value, $size>);
    };
    (Array, $static:ident, $name:literal, $size:literal, $_:ty, $value:ty) => {
        map!($static, $name, Array<$value, $size>);
    };
    (PerCpu, $static:ident, $name:literal, $size:literal, $_:ty, $value:ty) => {
        map!($static, $name, PerCpuArray<$value, $size>);
    };
    (Timer, $static:ident, $name:literal, $size:literal, $_:ty, $value:ty) => {
        map!($static, $name, Array<Timer<$value>, $size>);
    };
    (Ring, $static:ident, $name:literal, $size:literal, $_:ty, $value:ty) => {
        map!($static, $name, RingBuf<$value, $size>);
    };
    (Sockets, $static:ident, $name:literal, $_size:literal, $_:ty, $value:ty) => {
        map!($static, $name, SkStorage<$value>);
    };
    (Programs, $static:ident, $name:literal, $size:literal, $_key:ty, $_value:ty) => {
        map!($static, $name, ProgramArray<$size>);
    };
}

macro_rules! maps {
    ($($static:ident = $name:literal, $_class:ident $_version:literal, $_folder:ident:
        $kind:ident[$size:literal] $key:ty => $value:ty;)*) => {
        $(map_of_kind!($kind, $static, $name, $size, $key, $value);)*
    };
}

proxy_common::for_each_map!(maps);

// The agent binds this to the pinned table of version 1, if there is one. Otherwise it is empty.
map_of_kind!(Table, V1_FLOWS, "v1_flows", 1, FlowKey, v1::Entry);

map!(XDP_FLOWS, "xdp_flows", Array<CachedFlows, { flow_cache::BUCKETS }, ALIGNED>);
map!(XDP_BACKENDS, "xdp_backends", Array<Destination, { flow_cache::DESTINATIONS }>);
