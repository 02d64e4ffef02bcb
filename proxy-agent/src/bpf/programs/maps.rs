//! Creates the maps that the object defines, or adopts those that are pinned.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
};

use aya_obj::{EbpfSectionKind, Map, generated::bpf_map_type::BPF_MAP_TYPE_LRU_HASH};
use proxy_common::features::flow_cache;

use crate::{
    bpf::{
        map,
        pins::Pins,
        sys::{self, RawMap},
    },
    options::Options,
};

/// Gives a map the size that this node needs.
pub fn fit(symbol: &str, definition: &mut Map, options: &Options) -> io::Result<()> {
    // A table's shape has one entry, and holds none.
    if definition.map_type() == BPF_MAP_TYPE_LRU_HASH as u32 && definition.max_entries() > 1 {
        definition.set_max_entries(lru_capacity(definition.max_entries())?);
    }
    if flow_cache::MAPS.contains(&symbol) && !options.has_xdp() {
        definition.set_max_entries(1);
    }
    Ok(())
}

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
pub fn lru_capacity(entries: u32) -> io::Result<u32> {
    const FOR_EACH: u32 = 128;
    let processors = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
    Ok(entries + FOR_EACH * processors)
}

fn pin_of(symbol: &str, pins: &Pins) -> Option<PathBuf> {
    if symbol == map::V1_FLOWS_SYMBOL {
        return Some(pins.path_of(&map::V1_FLOWS)).filter(|inherited| inherited.exists());
    }
    map::ALL.iter().find(|spec| spec.symbol() == symbol).map(|spec| pins.path_of(spec))
}
