//! Maps, whatever their types.

use std::{
    io, iter,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    ptr,
};

use aya_obj::{
    Map,
    generated::{BPF_NOEXIST, bpf_attr, bpf_cmd, bpf_cmd::*, bpf_map_info, bpf_map_type::*},
};

use super::{bpf, bpf_fd, info, open_id, raw, text, zeroed};

/// A map, with the sizes that make calls on it safe.
pub struct RawMap {
    fd: OwnedFd,
    info: bpf_map_info,
    /// What the kernel copies for one value: for a per-CPU map, every CPU's.
    value_size: usize,
}

impl RawMap {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        const PER_CPU_TYPES: [u32; 4] = [5, 6, 10, 21];
        let info: bpf_map_info = info(fd.as_fd())?;
        let mut value_size = info.value_size as usize;
        if PER_CPU_TYPES.contains(&info.type_) {
            let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
            value_size = value_size.next_multiple_of(8) * cpus;
        }
        Ok(Self { fd, info, value_size })
    }

    pub fn with_id(id: u32) -> io::Result<Self> {
        Self::new(open_id(BPF_MAP_GET_FD_BY_ID, id)?)
    }

    /// For a map of maps, `inner` is the template of the maps in its slots.
    pub fn create(
        name: &str,
        definition: &Map,
        btf: BorrowedFd,
        inner: Option<&Self>,
    ) -> io::Result<Self> {
        let mut attr = zeroed::<bpf_attr>();
        // SAFETY: all of the union is zero, which is valid for each member.
        let map = unsafe { &mut attr.__bindgen_anon_1 };
        iter::zip(&mut map.map_name[..15], name.bytes()).for_each(|(to, it)| *to = it as _);
        (map.map_type, map.map_flags) = (definition.map_type(), definition.map_flags());
        (map.key_size, map.value_size) = (definition.key_size(), definition.value_size());
        map.max_entries = definition.max_entries();
        map.inner_map_fd = inner.map_or(0, |inner| raw(inner.fd()));
        let takes_types = inner.is_none() && map.map_type != BPF_MAP_TYPE_RINGBUF as u32;
        if let (Map::Btf(typed), true) = (definition, takes_types) {
            map.btf_fd = raw(btf);
            map.btf_key_type_id = typed.def.btf_key_type_id;
            map.btf_value_type_id = typed.def.btf_value_type_id;
        }
        // SAFETY: there are no pointers.
        Self::new(unsafe { bpf_fd(BPF_MAP_CREATE, &mut attr) }?)
    }

    /// Makes the map read-only for user space.
    pub fn freeze(&self) -> io::Result<()> {
        let mut attr = zeroed::<bpf_attr>();
        attr.__bindgen_anon_2.map_fd = raw(self.fd());
        // SAFETY: there are no pointers.
        unsafe { bpf(BPF_MAP_FREEZE, &mut attr) }.map(drop)
    }

    /// An empty map with this one's name and types.
    pub fn sibling(&self, capacity: u32) -> io::Result<Self> {
        let (btf, mut attr) =
            (open_id(BPF_BTF_GET_FD_BY_ID, self.info.btf_id)?, zeroed::<bpf_attr>());
        // SAFETY: all of the union is zero, which is valid for each member.
        let map = unsafe { &mut attr.__bindgen_anon_1 };
        map.map_type = self.info.type_;
        (map.key_size, map.value_size) = (self.info.key_size, self.info.value_size);
        (map.max_entries, map.map_flags, map.map_name) =
            (capacity, self.info.map_flags, self.info.name);
        map.btf_fd = btf.as_raw_fd() as u32;
        map.btf_key_type_id = self.info.btf_key_type_id;
        map.btf_value_type_id = self.info.btf_value_type_id;
        // SAFETY: there are no pointers.
        Self::new(unsafe { bpf_fd(BPF_MAP_CREATE, &mut attr) }?)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub fn id(&self) -> u32 {
        self.info.id
    }

    pub fn name(&self) -> String {
        text(&self.info.name)
    }

    pub fn capacity(&self) -> u32 {
        self.info.max_entries
    }

    pub fn key_size(&self) -> usize {
        self.info.key_size as usize
    }

    /// How many entries `keys` and, unless it is `None`, `values` make.
    fn count(&self, keys: &[u8], values: Option<&[u8]>) -> io::Result<usize> {
        let count = keys.len().checked_div(self.key_size()).unwrap_or(0);
        let fits = keys.len() == count * self.key_size()
            && values.is_none_or(|values| values.len() == count * self.value_size);
        if fits { Ok(count) } else { Err(io::Error::other("the map has another layout")) }
    }

    fn element(
        &self,
        command: bpf_cmd,
        key: &[u8],
        value: &mut [u8],
        flags: u32,
    ) -> io::Result<()> {
        if self.count(key, Some(value))? != 1 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut attr = zeroed::<bpf_attr>();
        attr.__bindgen_anon_2.map_fd = raw(self.fd());
        attr.__bindgen_anon_2.key = key.as_ptr() as u64;
        attr.__bindgen_anon_2.__bindgen_anon_1.value = value.as_mut_ptr() as u64;
        attr.__bindgen_anon_2.flags = flags.into();
        // SAFETY: the key and the value have the map's sizes.
        unsafe { bpf(command, &mut attr) }.map(drop)
    }

    pub fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let mut value = vec![0; self.value_size];
        match self.element(BPF_MAP_LOOKUP_ELEM, key, &mut value, 0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => result.map(|()| Some(value)),
        }
    }

    /// Adds an entry, unless the key exists.
    pub fn put_if_absent(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match self.element(BPF_MAP_UPDATE_ELEM, key, &mut value.to_vec(), BPF_NOEXIST) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// Returns the call's result, and how many entries it handled.
    ///
    /// # Safety
    /// `keys` and `values` must have room for `count` entries, and `cursors` for a key each.
    unsafe fn batch(
        &self,
        command: bpf_cmd,
        [keys, values]: [*const u8; 2],
        count: usize,
        cursors: [*const u8; 2],
    ) -> (io::Result<i32>, usize) {
        let mut attr = zeroed::<bpf_attr>();
        attr.batch.map_fd = raw(self.fd());
        (attr.batch.keys, attr.batch.values) = (keys as u64, values as u64);
        (attr.batch.in_batch, attr.batch.out_batch) = (cursors[0] as u64, cursors[1] as u64);
        attr.batch.count = count as u32;
        // SAFETY: the caller guarantees the pointers, and `batch` is the member that was written.
        unsafe { (bpf(command, &mut attr), attr.batch.count as usize) }
    }

    /// Writes entries in order, up to the first that fails.
    pub fn put(&self, keys: &[u8], values: &[u8]) -> io::Result<()> {
        let (count, data) = (self.count(keys, Some(values))?, [keys.as_ptr(), values.as_ptr()]);
        // SAFETY: both slices hold `count` entries, and the command only reads them.
        unsafe { self.batch(BPF_MAP_UPDATE_BATCH, data, count, [ptr::null(); 2]) }.0.map(drop)
    }

    /// Keys that are missing already are no error.
    pub fn delete(&self, mut keys: &[u8]) -> io::Result<()> {
        loop {
            let (count, data) = (self.count(keys, None)?, [keys.as_ptr(), ptr::null()]);
            // SAFETY: `keys` holds `count` keys, and the command only reads them.
            match unsafe { self.batch(BPF_MAP_DELETE_BATCH, data, count, [ptr::null(); 2]) } {
                (Err(error), done) if error.kind() == io::ErrorKind::NotFound && done < count => {
                    keys = &keys[(done + 1) * self.key_size()..];
                }
                (result, _) => return result.map(drop),
            }
        }
    }

    /// Puts a map into an array of maps, or a program into an array of programs. For a map, the
    /// call returns only once every program that was running has ended.
    pub fn fill_slot(&self, slot: u32, fd: BorrowedFd) -> io::Result<()> {
        let value = &mut fd.as_raw_fd().to_ne_bytes();
        self.element(BPF_MAP_UPDATE_ELEM, &slot.to_ne_bytes(), value, 0)
    }

    /// Empties a slot of an array of maps or programs, which has no batch deletion.
    pub fn clear_slot(&self, slot: u32) -> io::Result<()> {
        let (key, mut attr) = (slot.to_ne_bytes(), zeroed::<bpf_attr>());
        if self.count(&key, None)? != 1 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        attr.__bindgen_anon_2.map_fd = raw(self.fd());
        attr.__bindgen_anon_2.key = key.as_ptr() as u64;
        // SAFETY: the key has the map's size.
        match unsafe { bpf(BPF_MAP_DELETE_ELEM, &mut attr) } {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Visits every entry, holding only a few in memory at a time.
    pub fn scan(&self, mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        const CHUNK: usize = 1024;
        let (key_size, value_size) = (self.key_size().max(1), self.value_size.max(1));
        let (mut keys, mut values) = (vec![0; CHUNK * key_size], vec![0; CHUNK * value_size]);
        let (mut cursor, mut started) = (vec![0u8; key_size.max(8)], false);
        loop {
            let data = [keys.as_mut_ptr().cast_const(), values.as_mut_ptr().cast_const()];
            let next = cursor.as_mut_ptr().cast_const();
            let cursors = [if started { next } else { ptr::null() }, next];
            // SAFETY: the buffers have room for `CHUNK` entries, and the cursor for a key.
            let (result, count) = unsafe { self.batch(BPF_MAP_LOOKUP_BATCH, data, CHUNK, cursors) };
            let finished = match result {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                result => result.is_err(),
            };
            let entries = keys.chunks(key_size).zip(values.chunks(value_size));
            entries.take(count).try_for_each(|(key, value)| visit(key, value))?;
            if finished {
                return Ok(());
            }
            started = true;
        }
    }
}
