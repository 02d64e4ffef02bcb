//! Creates the maps that the object defines, or adopts those that are pinned.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
};

use aya_obj::{EbpfSectionKind, Map};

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

fn pin_of(symbol: &str, pins: &Pins) -> Option<PathBuf> {
    if symbol == map::V1_FLOWS_SYMBOL {
        return Some(pins.path_of(&map::V1_FLOWS)).filter(|inherited| inherited.exists());
    }
    map::ALL.iter().find(|spec| spec.symbol() == symbol).map(|spec| pins.path_of(spec))
}
