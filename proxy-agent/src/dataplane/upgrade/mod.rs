//! Takes over from a release with earlier versions of some maps.
//!
//! Each step can be repeated, and traffic goes on between any two. The pins show what has been
//! done, so the next agent finishes what a killed one began.

pub mod sysctls;

use std::{fmt, io, os::fd::AsFd, thread, time::Duration};

use anyhow::{Context, Result};
use bytemuck::{bytes_of, checked::try_pod_read_unaligned};
use proxy_common::{
    catalog::{Class, Role, handover_slot},
    flow::{FlowKey, v1},
    settings::Settings,
};

use crate::{
    bpf::{
        map::{self, Folder, Map},
        pins::Pins,
        programs::{self, Loaded, Programs},
        sys::{self, RawMap},
        table,
    },
    util::kill_point,
};

/// The keys of one run of the importer must fit in a page.
const BATCH: usize = 80;

/// Whether a table has a new version, which no program may use before the cluster has filled it.
pub fn awaits_derived_maps(pins: &Pins) -> bool {
    map::ALL
        .iter()
        .any(|map| map.class == Class::Derived && map.is_table && pins.has_earlier_version(map))
}

/// The pinned settings. Before layout 3 each part had a map of its own.
pub fn inherited_settings(pins: &Pins) -> Result<Settings> {
    fn read<V: map::Layout + Default>(pins: &Pins, folder: Folder, name: &str) -> io::Result<V> {
        let path = pins.path(folder, name);
        let map = path.exists().then(|| sys::open_pin(&path).and_then(RawMap::new)).transpose()?;
        let value = map.map(|map| map.get(bytes_of(&0u32))).transpose()?.flatten();
        Ok(value.and_then(|value| try_pod_read_unaligned(&value).ok()).unwrap_or_default())
    }
    let (folder, name) = map::SETTINGS.pin();
    let mut settings: Settings = read(pins, folder, &name)?;
    if pins.check_layout().is_ok_and(|layout| layout < 3) {
        settings.node = read(pins, Folder::Maps, "settings")?;
        settings.offload = read(pins, Folder::Maps, "offload")?;
        settings.dsr = read(pins, Folder::Maps, "dsr")?;
    }
    Ok(settings)
}

/// Before layout 3 these maps had no slot. Each goes into its slot as it is, so that both releases'
/// programs share it.
pub fn fill_new_slots(pins: &Pins) -> Result<()> {
    for spec in [&*map::AFFINITY, &*map::CONNECTIONS] {
        let (slots, earlier) = (pins.open(spec)?, pins.path(Folder::Maps, spec.name));
        if table::contents(&slots)?.is_empty() && earlier.exists() {
            let filled = slots.fill_slot(0, sys::open_pin(&earlier)?.as_fd());
            filled.with_context(|| format!("cannot take over the map {}", spec.name))?;
        }
    }
    Ok(())
}

/// Some flows have found no room in the new table. Traffic goes on, and a later try may succeed.
#[derive(Debug)]
pub struct WaitingFlows(u32);

impl fmt::Display for WaitingFlows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} flows of the earlier release wait for room or memory in the new table; they move \
             as others expire, or once the agent's memory limit is raised",
            self.0
        )
    }
}

impl std::error::Error for WaitingFlows {}

/// Room for twice the flows that an earlier version of the table holds now.
pub fn room_for_inherited_flows(pins: &Pins) -> Result<u32> {
    let Some(slots) = inherited_table(pins)? else { return Ok(0) };
    let (mut entries, mut capacity) = (0, 0);
    for map in table::contents(&slots)? {
        capacity = capacity.max(map.capacity() / 2);
        Map::new(&map::V1_FLOWS, map).scan(|_, _| entries += 1)?;
    }
    Ok(capacity.min(entries))
}

/// The tuples of the node's own flows in an earlier version of the table.
pub fn inherited_node_flows(pins: &Pins) -> Result<Vec<FlowKey>> {
    let mut keys = Vec::new();
    for map in inherited_table(pins)?.as_ref().map(table::contents).transpose()?.unwrap_or_default()
    {
        let is_wanted = |entry: v1::Entry| entry.is_first() && entry.kind == v1::Kind::FromNode;
        Map::new(&map::V1_FLOWS, map)
            .scan(|key, entry| keys.extend(is_wanted(entry).then_some(key)))?;
    }
    Ok(keys)
}

fn inherited_table(pins: &Pins) -> Result<Option<RawMap>> {
    pins.path_of(&map::V1_FLOWS).exists().then(|| pins.open(&map::V1_FLOWS)).transpose()
}

/// Whether the earlier release knew no tags. Such a release would leave our nftables rules to go
/// stale, so it must not come back once they are written.
pub fn is_from_release_without_tags(pins: &Pins) -> bool {
    pins.has_earlier_version(&map::CURSORS)
}

/// Has the verifier check the programs of a migration, while the earlier release can still go on.
pub fn load(pins: &Pins, programs: &mut Programs) -> Result<()> {
    if inherited_table(pins)?.is_some() {
        programs
            .load(|role| matches!(role, Role::Packet(..) | Role::Handover(..) | Role::Importer))?;
        kill_point::reached("upgrade-loaded");
    }
    Ok(())
}

/// Migrates the live maps. `attach` puts the programs that it is given on every device. Afterwards
/// the devices have hand-over programs, which work, and the caller replaces them with the real ones.
pub fn migrate(
    pins: &Pins,
    programs: &mut Programs,
    attach: impl FnOnce(&mut Programs) -> Result<()>,
) -> Result<()> {
    let Some(inherited) = inherited_table(pins)? else { return Ok(pins.raise_layout()?) };
    let (slots, is_handed_over) = (pins.open(&map::HANDOVER)?, pins.map(&map::HANDED_OVER)?);
    load(pins, programs)?;
    for &(role, name) in programs::CATALOG {
        let Role::Packet(hook, link) = role else { continue };
        slots.fill_slot(handover_slot(hook, link, true), programs.get(role)?.fd())?;
        // Until the hand-over, the pinned programs are the earlier release's. Some may be missing,
        // because it loaded them only on demand.
        if !is_handed_over.read()?
            && let Ok(earlier) = sys::open_pin(&pins.path(Folder::Programs, name))
        {
            slots.fill_slot(handover_slot(hook, link, false), earlier.as_fd())?;
        }
    }

    programs.is_handing_over = true;
    let attached = attach(programs);
    programs.is_handing_over = false;
    attached?;
    kill_point::reached("upgrade-attached");

    // The new table must expire its flows from the first, in case this agent gets no further.
    programs.start_collector()?;
    pins.raise_layout()?;
    is_handed_over.write(&true)?;
    kill_point::reached("upgrade-switched");

    let maps = table::contents(&inherited)?;
    if let Some(current) = maps.first() {
        // Rewriting the slot waits for the earlier programs that are still opening flows.
        inherited.fill_slot(0, current.fd())?;
    }
    let mut count = 0;
    for map in maps {
        count += import(&Map::new(&map::V1_FLOWS, map), programs.get(Role::Importer)?)?;
    }
    kill_point::reached("upgrade-imported");
    tracing::info!("took over {count} flows of layout 1");
    Ok(())
}

/// Returns how many flows were left to import. The programs have imported those that had traffic.
fn import(entries: &Map<FlowKey, v1::Entry>, importer: &Loaded) -> Result<usize> {
    /// The kernel's allocator may fail a burst, and then refills its caches.
    const PASSES: usize = 20;
    let (mut total, mut failures) = (None, 0);
    for _ in 0..PASSES {
        let mut keys = Vec::new();
        entries.scan(|key, entry| keys.extend(entry.is_first().then_some(key)))?;
        let total = *total.get_or_insert(keys.len());
        failures = 0;
        for batch in keys.chunks(BATCH) {
            let mut packet = vec![0; v1::BATCH_HEADER as usize];
            batch.iter().for_each(|key| packet.extend(bytes_of(key)));
            failures += sys::run(importer.fd(), &packet).context("cannot run the importer")?;
            kill_point::reached("upgrade-importing");
        }
        if failures == 0 {
            return Ok(total);
        }
        thread::sleep(Duration::from_millis(50));
    }
    Err(WaitingFlows(failures).into())
}

/// Drops the earlier versions, once no attached program needs them.
pub fn finish(pins: &Pins) -> Result<()> {
    if let Some(inherited) = inherited_table(pins)? {
        // Our programs keep the outer map alive, so its slots are emptied to free the old table.
        (0..inherited.capacity()).try_for_each(|slot| inherited.clear_slot(slot))?;
    }
    for map in map::ALL {
        for earlier in map.earlier_versions() {
            let (folder, name) = earlier.pin();
            pins.remove(folder, &name)?;
        }
        if map.version > 1 {
            table::publish(map, pins)?;
        }
    }
    // Layout 2 was the last to have these maps.
    ["first_calls", "nat", "offload", "dsr"]
        .iter()
        .try_for_each(|it| pins.remove(Folder::Maps, it))?;
    let slots = pins.open(&map::HANDOVER)?;
    (0..slots.capacity()).try_for_each(|slot| slots.clear_slot(slot))?;
    Ok(())
}
