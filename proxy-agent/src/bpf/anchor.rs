//! Keeps the dataplane alive when the BPF file system ends with the agent's container, as in
//! kubeadm's DaemonSet.
//!
//! The programs are attached without links, so their hooks hold them. Each packet program holds
//! every map, and the map `anchor` lists the pins. The next agent finds the program on the loopback
//! device, and pins everything again.

use std::{
    collections::BTreeMap,
    fs, io,
    os::{fd::AsFd, unix::fs::symlink},
    path::{Component, Path},
};

use anyhow::{Context, Result, bail};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use proxy_common::features::anchor::{PinText, Pinned};

use super::{
    attach, heartbeat,
    map::{self, Folder, Map},
    pins::{LAYOUT, Pins},
    preflight::{self, USUAL_BPFFS},
    sys::{self, Program, RawMap},
    table,
};
use crate::util::kill_point;

/// Brings the anchor map's list of pins up to date.
pub fn record(pins: &Pins) -> Result<()> {
    if !pins.is_anchored() {
        return Ok(());
    }
    let (mut wanted, mut notes) = (BTreeMap::new(), vec![LAYOUT.to_owned()]);
    for spec in map::ALL {
        let (folder, name) = spec.pin();
        let pinned = Pinned { map_id: pins.open(spec)?.id(), ..Pinned::default() };
        wanted.insert(encode(&format!("{}/{name}", folder.name()))?, pinned);
    }
    let undo = Folder::Undo.name();
    notes.extend(pins.names(Folder::Undo)?.iter().map(|name| format!("{undo}/{name}")));
    for path in notes {
        let note = encode(&fs::read_link(pins.root().join(&path))?.to_string_lossy())?;
        wanted.insert(encode(&path)?, Pinned { map_id: 0, note });
    }
    let (list, mut strays) = (pins.map(&map::ANCHOR)?, Vec::new());
    list.scan(|path, pinned| match wanted.get(&path) {
        Some(same) if *same == pinned => _ = wanted.remove(&path),
        Some(_) => {}
        // An earlier release's map is listed for as long as it is pinned.
        None if pins.root().join(decode(path)).symlink_metadata().is_ok() => {}
        None => strays.push(path),
    })?;
    strays.iter().try_for_each(|path| list.delete(path))?;
    wanted.iter().try_for_each(|(path, pinned)| list.put(path, pinned))?;
    kill_point::reached("anchor-recorded");
    Ok(())
}

/// Fills an unused pin directory from the anchor, if the node has one.
pub fn take_over(pins: &Pins) -> Result<()> {
    let Some(anchor) = Anchor::find()? else { return Ok(()) };
    anchor.restore(pins)?;
    // The lock on the pin directory is not shared with another container, but the heartbeat is.
    if heartbeat::is_beating(pins)? {
        pins.remove_all()?;
        bail!("another proxy-agent serves this node from a container of its own; stop it first");
    }
    tracing::info!("found the earlier agent's maps through its programs");
    Ok(())
}

/// The pins at `pin_dir`, or else those of the anchor, in a place that only this process sees.
pub fn find_pins(pin_dir: &Path) -> Result<Pins> {
    let pins = Pins::at(pin_dir);
    let may_look = !pins.exist() && preflight::privileges().is_ok();
    let Some(anchor) = may_look.then(Anchor::find).transpose()?.flatten() else { return Ok(pins) };
    let (no_text, private) = (None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE);
    unshare(CloneFlags::CLONE_NEWNS)
        .and_then(|()| mount(no_text, "/", no_text, private, no_text))
        .context("cannot make a mount namespace, for a look at the attached programs' maps")?;
    preflight::mount_bpffs()?;
    let pins = Pins::at(&Path::new(USUAL_BPFFS).join("kube-ebpf-proxy"));
    anchor.restore(&pins)?;
    Ok(pins)
}

struct Anchor {
    /// Holding the program keeps its maps alive until they are pinned again.
    program: Program,
    list: BTreeMap<String, Pinned>,
}

impl Anchor {
    fn find() -> Result<Option<Self>> {
        let find = || {
            for program in attach::on_loopback()? {
                for id in program.map_ids()? {
                    let (map, mut list) = (RawMap::with_id(id)?, BTreeMap::new());
                    if map.name() == map::ANCHOR.name {
                        Map::new(&map::ANCHOR, map)
                            .scan(|path, it| _ = list.insert(decode(path), it))?;
                    }
                    if list.contains_key(LAYOUT) {
                        return Ok(Some(Self { program, list }));
                    }
                }
            }
            io::Result::Ok(None)
        };
        find().context("cannot look for an earlier agent's programs")
    }

    fn restore(mut self, pins: &Pins) -> Result<()> {
        pins.create_folders()?;
        // The layout comes last, since it says that the directory is in use.
        let layout = self.list.remove_entry(LAYOUT);
        for (path, pinned) in self.list.into_iter().chain(layout) {
            let is_inside =
                Path::new(&path).components().all(|it| matches!(it, Component::Normal(_)));
            let place = pins.root().join(&path);
            let restored = match pinned.map_id {
                _ if !is_inside || place.symlink_metadata().is_ok() => Ok(()),
                0 => symlink(decode(pinned.note), place),
                id => match RawMap::with_id(id) {
                    // The map went with an agent that had yet to attach a program that holds it.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                    map => map.and_then(|map| sys::pin(map.fd(), &place)),
                },
            };
            restored.with_context(|| format!("cannot pin {path:?} again"))?;
        }
        for spec in map::ALL.iter().filter(|spec| pins.path_of(spec).exists()) {
            table::publish(spec, pins)?;
        }
        Ok(pins.pin(Folder::Programs, &self.program.name, self.program.fd.as_fd())?)
    }
}

fn encode(text: &str) -> Result<PinText> {
    let mut bytes = [0; size_of::<PinText>()];
    let place = bytes.get_mut(..text.len());
    place
        .with_context(|| format!("{text:?} is too long for the list of pins"))?
        .copy_from_slice(text.as_bytes());
    Ok(PinText { bytes: bytemuck::cast(bytes) })
}

fn decode(text: PinText) -> String {
    String::from_utf8_lossy(text.bytes.as_flattened()).trim_end_matches('\0').into()
}
