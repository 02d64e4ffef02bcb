//! `status`: the last sync, the maps, the drops and the attached programs.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use anyhow::Result;
use jiff::Timestamp;
use proxy_common::node::Occupancy;
use serde::Serialize;

use super::{
    Common,
    output::{age, aligned, joined, or_none, seconds_since, table},
};
use crate::{
    bpf::{
        attach::{Attachment, Mechanism},
        clock::timestamp,
    },
    reader::Presence,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    agent: Agent,
    last_sync: Option<Timestamp>,
    services_waiting: u32,
    engine: &'static str,
    /// While it may hold flows of ours.
    conntrack: Option<MapUse>,
    drops: BTreeMap<&'static str, u64>,
    backends: Backends,
    offload: Offload,
    shortcuts: Vec<ShortcutUse>,
    maps: Vec<MapUse>,
    attachments: Vec<Hook>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Agent {
    running: bool,
    last_informed: Option<Timestamp>,
    superseded: bool,
}

#[derive(Serialize)]
struct ShortcutUse {
    name: &'static str,
    on: bool,
    /// What keeps it off.
    observer: Option<String>,
}

#[derive(Serialize)]
struct Backends {
    failing: usize,
    ejected: usize,
}

#[derive(Serialize)]
struct Offload {
    on: bool,
    flows: usize,
    packets: u64,
    refusals: BTreeMap<&'static str, u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MapUse {
    name: &'static str,
    entries: u32,
    max_entries: u32,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Hook {
    target: String,
    hook: &'static str,
    mechanism: Option<&'static str>,
    program: Option<String>,
    program_id: Option<u32>,
}

pub fn run(common: &Common, out: &mut impl Write) -> Result<()> {
    let reader = common.reader()?;
    let stats = reader.stats()?;
    let Presence { is_running, informed_at, has_successor } = reader.presence()?;
    let bad = reader.bad_among(&reader.backend_health()?)?;
    let status = Status {
        agent: Agent { running: is_running, last_informed: informed_at, superseded: has_successor },
        last_sync: timestamp(stats.status.synced_at),
        services_waiting: stats.status.services_waiting,
        engine: stats.engine.name(),
        conntrack: stats.conntrack.map(|it| MapUse::new(("conntrack", it))),
        drops: stats.drops().map(|(reason, count)| (reason.name(), count)).into(),
        backends: Backends {
            failing: bad.iter().filter(|(_, it)| it.is_failing).count(),
            ejected: bad.iter().filter(|(_, it)| it.ejection.is_some()).count(),
        },
        offload: Offload {
            on: stats.offloads,
            flows: reader.offloaded()?.len(),
            packets: stats.counters.packets_offloaded,
            refusals: stats.leases_refused().map(|(reason, count)| (reason.name(), count)).into(),
        },
        shortcuts: (stats.observers.iter().cloned())
            .map(|(it, observer)| ShortcutUse { name: it.name(), on: observer.is_none(), observer })
            .collect(),
        maps: stats.occupancy().map(MapUse::new).into(),
        attachments: reader.attachments()?.into_iter().map(Hook::from).collect(),
    };
    Ok(common.output.print(out, &status, |out| status.print(out))?)
}

impl MapUse {
    fn new((name, Occupancy { used, limit }): (&'static str, Occupancy)) -> Self {
        Self { name, entries: used, max_entries: limit }
    }
}

impl From<Attachment> for Hook {
    fn from(Attachment { target, hook, program }: Attachment) -> Self {
        Self {
            target,
            hook,
            mechanism: program.as_ref().map(|(mechanism, ..)| match mechanism {
                Mechanism::Cgroup => "cgroup",
                Mechanism::Tcx => "tcx",
                Mechanism::Clsact => "clsact",
                Mechanism::Xdp => "xdp",
            }),
            program_id: program.as_ref().map(|&(.., id)| id),
            program: program.map(|(_, name, _)| name),
        }
    }
}

impl Status {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let last_sync = self
            .last_sync
            .map(|at| format!("{at} ({} ago)", age(seconds_since(at, Timestamp::now()))));
        let counts = |counts: &BTreeMap<_, u64>| {
            let counts = counts.iter().filter(|(_, count)| **count > 0);
            joined(counts.map(|(reason, count)| format!("{reason}={count}")))
        };
        let Offload { on, flows, packets, refusals } = &self.offload;
        let offload =
            if *on { format!("on, flows={flows}, packets={packets}") } else { "off".into() };
        let Backends { failing, ejected } = self.backends;
        let facts = [
            ["Agent:".into(), if self.agent.running { "running" } else { "not running" }.into()],
            ["Last sync:".into(), or_none(last_sync)],
            ["Services waiting:".into(), self.services_waiting.to_string()],
            ["NAT engine:".into(), self.engine.into()],
            ["Drops:".into(), counts(&self.drops)],
            ["Backends:".into(), format!("failing={failing}, ejected={ejected}")],
            ["Offload:".into(), offload],
            ["Not offloaded:".into(), counts(refusals)],
        ];
        aligned(out, facts)?;

        writeln!(out)?;
        let shortcuts = self.shortcuts.iter().map(|it| {
            [it.name.into(), if it.on { "on" } else { "off" }.into(), or_none(it.observer.as_ref())]
        });
        table(out, ["SHORTCUT", "STATE", "BECAUSE-OF"], shortcuts)?;

        writeln!(out)?;
        let maps = self.maps.iter().chain(&self.conntrack).map(
            |&MapUse { name, entries, max_entries }| {
                let percent = 100 * u64::from(entries) / u64::from(max_entries.max(1));
                [name.into(), entries.to_string(), max_entries.to_string(), format!("{percent}%")]
            },
        );
        table(out, ["MAP", "ENTRIES", "MAX", "FULL"], maps)?;

        writeln!(out)?;
        let hooks = self.attachments.iter().map(|it| {
            let (program, id) = (or_none(it.program.as_ref()), or_none(it.program_id));
            [or_none(it.mechanism), it.target.clone(), it.hook.into(), program, id]
        });
        table(out, ["ATTACHED-BY", "TARGET", "HOOK", "PROGRAM", "ID"], hooks)
    }
}
