//! What the kernel says about the maps and programs of one node's agent.

use std::{collections::BTreeSet, fs};

use anyhow::{Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use tests::{Node, faults::inspect::PIN_DIR};

use crate::control::pid;

const INSTRUCTION_BYTES: u64 = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct MapId(u64);

#[derive(Deserialize)]
struct Map {
    id: MapId,
    bytes_memlock: u64,
}

/// The run counts grow only while statistics are enabled.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Program {
    pub id: u32,
    pub name: String,
    pub run_cnt: u64,
    pub run_time_ns: u64,
    bytes_xlated: u64,
    map_ids: Vec<MapId>,
}

impl Program {
    /// As loaded, after the verifier's rewriting.
    pub fn instructions(&self) -> u64 {
        self.bytes_xlated / INSTRUCTION_BYTES
    }
}

pub fn programs(node: &Node) -> Result<Vec<Program>> {
    programs_using(node, &held_maps(node)?)
}

pub fn map_bytes(node: &Node) -> Result<f64> {
    let mut ids = held_maps(node)?;
    ids.extend(programs_using(node, &ids)?.into_iter().flat_map(|program| program.map_ids));
    let maps = show::<Map>(node, "map")?.into_iter().filter(|map| ids.contains(&map.id));
    Ok(maps.map(|map| map.bytes_memlock).sum::<u64>() as f64)
}

/// Counts the keys of a pinned hash map.
pub fn entries(node: &Node, map: &str) -> Result<usize> {
    let dump = format!("bpftool -j map dump pinned {PIN_DIR}/maps/{map}");
    // With BTF, each row has its key twice, and only the raw one is a list.
    Ok(node.sh(&format!(r#"{dump} | tr , '\n' | grep -c '"key":\['"#)).trim().parse()?)
}

/// The number after `name:` in a file of `/proc`.
pub fn field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

/// The kernel lists the whole machine's programs; a node's are those that use its maps.
fn programs_using(node: &Node, maps: &BTreeSet<MapId>) -> Result<Vec<Program>> {
    let mut programs = show::<Program>(node, "prog")?;
    programs.retain(|program| program.map_ids.iter().any(|id| maps.contains(id)));
    Ok(programs)
}

/// The maps that the agent has pinned or open.
fn held_maps(node: &Node) -> Result<BTreeSet<MapId>> {
    let pinned =
        node.sh(&format!("find {PIN_DIR}/maps -type f -exec bpftool -j map show pinned {{}} ';'"));
    let pinned = serde_json::Deserializer::from_str(&pinned).into_iter::<Map>();
    let mut ids = pinned.map(|map| Ok(map?.id)).collect::<Result<BTreeSet<_>>>()?;
    ensure!(!ids.is_empty(), "{} has no map in {PIN_DIR}", node.name());
    for file in fs::read_dir(format!("/proc/{}/fdinfo", pid(node)?))? {
        ids.extend(
            field(&fs::read_to_string(file?.path()).unwrap_or_default(), "map_id").map(MapId),
        );
    }
    Ok(ids)
}

fn show<T: DeserializeOwned>(node: &Node, kind: &str) -> Result<Vec<T>> {
    Ok(serde_json::from_str(&node.sh(&format!("bpftool -j {kind} show")))?)
}
