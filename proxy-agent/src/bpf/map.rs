//! Typed access to the maps of the catalog.

use std::{io, marker::PhantomData, net::IpAddr, ops::Deref};

use bytemuck::{CheckedBitPattern, NoUninit, bytes_of, checked::try_pod_read_unaligned};
use ipnet::IpNet;
pub use proxy_common::catalog::SourceRangeKey;
use proxy_common::catalog::*;

use super::sys::RawMap;

/// A part of the pin directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Folder {
    Maps,
    Internal,
    Programs,
    Links,
    Undo,
}

impl Folder {
    pub(super) const ALL: [Self; 5] =
        [Self::Links, Self::Programs, Self::Maps, Self::Internal, Self::Undo];

    pub fn name(self) -> &'static str {
        match self {
            Self::Maps => "maps",
            Self::Internal => "internal",
            Self::Programs => "programs",
            Self::Links => "links",
            Self::Undo => "undo",
        }
    }
}

/// A map of the catalog.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub name: &'static str,
    pub class: Class,
    pub version: u32,
    /// The folder in which tools find the map.
    pub folder: Folder,
    /// Whether programs reach it through a slot, so that it can be replaced with a larger one.
    pub is_table: bool,
}

impl Spec {
    /// The map's name in the programs. For a table, it is the name of the outer map with the slots.
    pub fn symbol(&self) -> String {
        format!("{}{}", self.name, if self.is_table { "_slots" } else { "" })
    }

    /// Where this version is pinned. Each version has its own path, so two can coexist during an
    /// upgrade.
    pub fn pin(&self) -> (Folder, String) {
        match self.version {
            1 if !self.is_table => (self.folder, self.symbol()),
            1 => (Folder::Internal, self.symbol()),
            version => (Folder::Internal, format!("{}-v{version}", self.symbol())),
        }
    }

    pub fn earlier_versions(&self) -> impl Iterator<Item = Self> {
        (0..self.version).map(|version| Self { version, ..*self })
    }
}

/// A map, tied to the types of its keys and values.
pub struct Schema<K, V> {
    spec: Spec,
    types: PhantomData<fn() -> (K, V)>,
}

impl<K, V> Deref for Schema<K, V> {
    type Target = Spec;

    fn deref(&self) -> &Spec {
        &self.spec
    }
}

macro_rules! schemas {
    ($($static:ident = $name:literal, $class:ident $version:literal, $folder:ident:
        $kind:ident[$_size:literal] $key:ty => $value:ty;)*) => {
        $(pub static $static: Schema<$key, $value> = Schema {
            spec: Spec {
                name: $name,
                class: Class::$class,
                version: $version,
                folder: Folder::$folder,
                is_table: matches!(stringify!($kind).as_bytes(), b"Table" | b"LruTable"),
            },
            types: PhantomData,
        };)*
        pub static ALL: &[Spec] = &[$($static.spec),*];
    };
}

proxy_common::for_each_map!(schemas);

/// The flow table of layout 1. The programs know it by another name.
pub static V1_FLOWS: Schema<FlowKey, v1::Entry> =
    Schema { spec: Spec { version: 1, ..FLOWS.spec }, types: PhantomData };
pub const V1_FLOWS_SYMBOL: &str = "v1_flows_slots";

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

    /// An invalid value reads as missing, since any privileged process can write to a map.
    pub fn get(&self, key: &K) -> io::Result<Option<V>> {
        Ok(self.raw.get(bytes_of(key))?.and_then(|value| try_pod_read_unaligned(&value).ok()))
    }

    pub fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.raw.put(bytes_of(key), bytes_of(value))
    }

    /// Adds an entry, unless the key exists.
    pub fn put_if_absent(&self, key: &K, value: &V) -> io::Result<()> {
        self.raw.put_if_absent(bytes_of(key), bytes_of(value))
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

/// A map's one value, and the agent's copy of it.
pub struct Cached<V> {
    map: Map<u32, V>,
    pub value: V,
}

impl<V: Layout + Default> Cached<V> {
    pub fn adopt(map: Map<u32, V>) -> io::Result<Self> {
        Ok(Self { value: map.read()?, map })
    }

    pub fn update(&mut self, change: impl FnOnce(&mut V)) -> io::Result<()> {
        change(&mut self.value);
        self.map.write(&self.value)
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

/// The set that a key of the source ranges belongs to, and its range.
pub fn source_range(key: &SourceRangeKey) -> (SetId, Option<IpNet>) {
    let set = SetId { id: u64::from_ne_bytes(key.range.set) };
    (set, range(key.range.source, SourceRange::BITS.saturating_sub(key.prefix_len)))
}

/// The range of an LPM trie's key, whose last `host_bits` bits are not part of the prefix.
pub fn range(octets: [u8; 16], host_bits: u32) -> Option<IpNet> {
    let network = IpAddr::from(Addr { octets });
    IpNet::new(network, IpNet::from(network).max_prefix_len().saturating_sub(host_bits as u8)).ok()
}
