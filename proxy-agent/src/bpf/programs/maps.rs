//! Creates the maps that the object defines, or adopts those that are pinned.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
};

use aya_obj::{EbpfSectionKind, Map, generated::bpf_map_type::BPF_MAP_TYPE_LRU_HASH};

use crate::bpf::{
    map,
    pins::Pins,
    sys::{self, RawMap},
};

pub fn open(
    symbol: &str,
    definition: &Map,
    btf: BorrowedFd,
    pins: Option<&Pins>,
) -> io::Result<OwnedFd> {
    let path = pins.and_then(|pins| pin_of(symbol, pins));
    if let Some(path) = path.as_ref().filter(|path| path.exists()) {
        return sys::open_pin(path);
    }
    let inner = definition.inner().map(|inner| RawMap::create(symbol, &inner, btf, None));
    let processors = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
    let definition = &with_room_for(processors, definition);
    let map = RawMap::create(symbol, definition, btf, inner.transpose()?.as_ref())?;
    if !definition.data().is_empty() {
        map.put(&0u32.to_ne_bytes(), definition.data())?;
    }
    if definition.section_kind() == EbpfSectionKind::Rodata {
        // The verifier treats the values of a frozen map as constants.
        map.freeze()?;
    }
    let fd = map.fd().try_clone_to_owned()?;
    path.map(|path| sys::pin(fd.as_fd(), &path)).transpose()?;
    Ok(fd)
}

/// An LRU map lends each processor 128 free entries, and evicts live ones to do so.
fn with_room_for(processors: u32, definition: &Map) -> Map {
    const FOR_EACH: u32 = 128;
    let mut definition = definition.clone();
    if definition.map_type() == BPF_MAP_TYPE_LRU_HASH as u32 {
        definition.set_max_entries(definition.max_entries() + FOR_EACH * processors);
    }
    definition
}

fn pin_of(symbol: &str, pins: &Pins) -> Option<PathBuf> {
    if symbol == map::V1_FLOWS_SYMBOL {
        return Some(pins.path_of(&map::V1_FLOWS)).filter(|inherited| inherited.exists());
    }
    map::ALL.iter().find(|spec| spec.symbol() == symbol).map(|spec| pins.path_of(spec))
}

#[cfg(test)]
mod tests {
    use aya_obj::Object;

    use super::*;
    use crate::bpf::programs::OBJECT;

    #[test]
    fn only_lru_maps_grow_with_the_processors() {
        let maps = Object::parse(OBJECT).unwrap().maps;
        let sizes = |name: &str| [1, 128].map(|it| with_room_for(it, &maps[name]).max_entries());
        assert_eq!(sizes("chosen"), [8192 + 128, 8192 + 128 * 128]);
        assert_eq!(sizes("leases"), [16384; 2]);
    }
}
