//! Map access.

use core::ptr;

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    btf_maps::{Array, ArrayOfMaps, HashMap, LruHashMap, PerCpuArray},
    helpers::{bpf_map_delete_elem, bpf_map_lookup_elem, bpf_map_update_elem},
};

/// Memory is taken for each entry as it is added.
pub const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

/// A hash map that the agent can replace with one of another size while programs run.
pub type Table<K, V> = ArrayOfMaps<TableShape<K, V>, 2>;
pub type TableShape<K, V> = HashMap<K, V, 1, ON_DEMAND>;

/// A table's slots. The second holds the old map while the agent moves flows out of it.
const CURRENT: u32 = 0;
const PREVIOUS: u32 = 1;

#[inline(always)]
fn lookup<'a, M, K, V>(map: &M, key: &K) -> Option<&'a mut V> {
    // SAFETY: each caller's map has keys `K` and values `V`. A value's memory stays valid, and of
    // its type, until the program ends.
    unsafe {
        bpf_map_lookup_elem(ptr::from_ref(map).cast_mut().cast(), ptr::from_ref(key).cast())
            .cast::<V>()
            .as_mut()
    }
}

pub trait Lookup<K, V> {
    fn find<'a>(&self, key: &K) -> Option<&'a mut V>;
}

impl<K, V, const N: usize> Lookup<K, V> for LruHashMap<K, V, N> {
    #[inline(always)]
    fn find<'a>(&self, key: &K) -> Option<&'a mut V> {
        lookup(self, key)
    }
}

impl<K, V, const N: usize> Lookup<K, V> for HashMap<K, V, N, ON_DEMAND> {
    #[inline(always)]
    fn find<'a>(&self, key: &K) -> Option<&'a mut V> {
        lookup(self, key)
    }
}

/// For tables that only the agent writes: it fills a new map before it switches.
impl<K, V> Lookup<K, V> for Table<K, V> {
    #[inline(always)]
    fn find<'a>(&self, key: &K) -> Option<&'a mut V> {
        self.get(CURRENT)?.find(key)
    }
}

pub enum InsertError {
    Exists,
    Full,
}

/// For tables that the programs write, whose entries may be in either slot during a resize.
pub trait Tracked<K, V> {
    fn entry<'a>(&self, key: &K) -> Option<&'a mut V>;
    /// The caller has found no [`Self::entry`] for this key.
    fn add(&self, key: &K, value: &V) -> Result<(), InsertError>;
    fn delete(&self, key: &K);
    fn is_resizing(&self) -> bool;
}

impl<K, V> Tracked<K, V> for Table<K, V> {
    #[inline(always)]
    fn entry<'a>(&self, key: &K) -> Option<&'a mut V> {
        self.find(key).or_else(|| self.get(PREVIOUS)?.find(key))
    }

    #[inline(always)]
    fn add(&self, key: &K, value: &V) -> Result<(), InsertError> {
        const EEXIST: i32 = 17;
        let map = ptr::from_ref(self.get(CURRENT).ok_or(InsertError::Full)?).cast_mut().cast();
        let (key, value) = (ptr::from_ref(key).cast(), ptr::from_ref(value).cast());
        // SAFETY: the map has keys `K` and values `V`.
        let result = unsafe { bpf_map_update_elem(map, key, value, BPF_NOEXIST.into()) };
        // Before Linux 6.4 the upper half of the result is undefined.
        match core::hint::black_box(result as i32) {
            0 => Ok(()),
            error if error == -EEXIST => Err(InsertError::Exists),
            _ => Err(InsertError::Full),
        }
    }

    #[inline(always)]
    fn delete(&self, key: &K) {
        for map in [PREVIOUS, CURRENT].into_iter().filter_map(|slot| self.get(slot)) {
            let map = ptr::from_ref(map).cast_mut().cast();
            // SAFETY: the map has keys `K`.
            unsafe { bpf_map_delete_elem(map, ptr::from_ref(key).cast()) };
        }
    }

    #[inline(always)]
    fn is_resizing(&self) -> bool {
        self.get(PREVIOUS).is_some()
    }
}

/// An array with one value.
pub trait Single<V> {
    fn value<'a>(&self) -> Option<&'a mut V>;
}

impl<V> Single<V> for Array<V, 1> {
    #[inline(always)]
    fn value<'a>(&self) -> Option<&'a mut V> {
        lookup(self, &0u32)
    }
}

impl<V> Single<V> for PerCpuArray<V, 1> {
    #[inline(always)]
    fn value<'a>(&self) -> Option<&'a mut V> {
        lookup(self, &0u32)
    }
}
