//! Map access.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_NOEXIST},
    btf_maps::{Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray},
    helpers::{bpf_map_delete_elem, bpf_map_lookup_elem, bpf_map_update_elem},
};
use proxy_common::{base::platform::Shared, flow::table::InsertError};

use super::Handle;

/// An array with this flag begins at a page, so that no value of 64 bytes takes two cache lines.
pub const ALIGNED: usize = BPF_F_MMAPABLE as usize;

/// Memory is taken for each entry as it is added.
pub type Hash<K, V, const N: usize> = HashMap<K, V, N, { BPF_F_NO_PREALLOC as usize }>;
pub type TableShape<K, V> = Hash<K, V, 1>;

/// A hash map that the agent can replace with one of another size while programs run.
#[repr(transparent)]
pub struct Table<K: 'static, V: 'static>(pub &'static ArrayOfMaps<TableShape<K, V>, 2>);

impl<K, V> Table<K, V> {
    pub fn current(&self) -> Option<&'static TableShape<K, V>> {
        self.0.get(0)
    }

    /// The old map, while flows move out of it.
    pub fn previous(&self) -> Option<&'static TableShape<K, V>> {
        self.0.get(1)
    }
}

pub type LruShape<K, V> = LruHashMap<K, V, 1>;

/// As [`Table`], for a map that evicts. Such a map takes all of its memory as it is created.
#[repr(transparent)]
pub struct LruTable<K: 'static, V: 'static>(pub &'static ArrayOfMaps<LruShape<K, V>, 2>);

impl<K, V> LruTable<K, V> {
    pub fn current(&self) -> Option<&'static LruShape<K, V>> {
        self.0.get(0)
    }
}

pub(super) fn raw<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

/// # Safety
/// `map` must have keys `K` and values `V`.
unsafe fn lookup<K, V>(map: *mut c_void, key: &K) -> Option<Handle<V>> {
    // SAFETY: the caller guarantees the types.
    unsafe { Handle::new(bpf_map_lookup_elem(map, raw(key)).cast()) }
}

pub trait Lookup<K, V> {
    fn find(&self, key: &K) -> Option<Handle<V>>;

    fn copy_of(&self, key: &K) -> Option<V>
    where
        V: Copy,
    {
        Some(self.find(key)?.read(|value| *value))
    }
}

impl<K, V, const N: usize> Lookup<K, V> for LruHashMap<K, V, N> {
    fn find(&self, key: &K) -> Option<Handle<V>> {
        // SAFETY: these are the map's types.
        unsafe { lookup(raw(self), key) }
    }
}

impl<K, V, const N: usize> Lookup<K, V> for Hash<K, V, N> {
    fn find(&self, key: &K) -> Option<Handle<V>> {
        // SAFETY: these are the map's types.
        unsafe { lookup(raw(self), key) }
    }
}

impl<V, const N: usize, const FLAGS: usize> Lookup<u32, V> for Array<V, N, FLAGS> {
    fn find(&self, index: &u32) -> Option<Handle<V>> {
        // SAFETY: these are the map's types.
        unsafe { lookup(raw(self), index) }
    }
}

/// Finds the longest prefix of a whole key. The key is passed in words, since aya's packed key is
/// copied by bytes.
pub fn longest_match<P, V, const N: usize, const W: usize>(
    trie: &LpmTrie<P, V, N>,
    words: [u32; W],
) -> Option<Handle<V>> {
    #[repr(C)]
    struct Key<const W: usize>(u32, [u32; W]);
    const { assert!(size_of::<P>() == 4 * W) };
    // SAFETY: the key has the trie's size, and `V` is its value.
    unsafe { lookup(raw(trie), &Key(32 * W as u32, words)) }
}

/// For tables that only the agent writes: it fills a new map before it switches.
impl<K, V> Lookup<K, V> for Table<K, V> {
    fn find(&self, key: &K) -> Option<Handle<V>> {
        self.current()?.find(key)
    }
}

pub trait Update<K, V> {
    /// Inserts an entry, and never replaces one.
    fn add(&self, key: &K, value: &V) -> Result<(), InsertError>;
    /// Returns whether there was an entry.
    fn delete(&self, key: &K) -> bool;
}

impl<K, V, const N: usize> Update<K, V> for Hash<K, V, N> {
    fn add(&self, key: &K, value: &V) -> Result<(), InsertError> {
        const E2BIG: i32 = 7;
        const ENOMEM: i32 = 12;
        // SAFETY: these are the map's types.
        let result =
            unsafe { bpf_map_update_elem(raw(self), raw(key), raw(value), BPF_NOEXIST.into()) };
        // Before Linux 6.4 the upper half of the result is undefined.
        match core::hint::black_box(result as i32).wrapping_neg() {
            0 => Ok(()),
            E2BIG => Err(InsertError::Full),
            ENOMEM => Err(InsertError::NoMemory),
            _ => Err(InsertError::Exists),
        }
    }

    fn delete(&self, key: &K) -> bool {
        // SAFETY: the map has keys `K`.
        unsafe { bpf_map_delete_elem(raw(self), raw(key)) as i32 == 0 }
    }
}

/// An array with one value.
pub trait Single<V> {
    fn value(&self) -> Option<Handle<V>>;
}

impl<V> Single<V> for Array<V, 1> {
    fn value(&self) -> Option<Handle<V>> {
        self.find(&0)
    }
}

impl<V> Single<V> for PerCpuArray<V, 1> {
    fn value(&self) -> Option<Handle<V>> {
        // SAFETY: these are the map's types.
        unsafe { lookup(raw(self), &0u32) }
    }
}
