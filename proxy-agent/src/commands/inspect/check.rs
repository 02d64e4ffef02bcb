//! `check`: whether this node can run the proxy.

use std::{io::Write, mem};

use anyhow::{Context, Result, ensure};
use proxy_common::node::{nat::Engine, shortcuts::Shortcut};
use serde::{Deserialize, Serialize};

use super::{
    dry_run::{DryRun, dry_run},
    output::Output,
};
use crate::{
    dataplane::{FlagOverride, flag_override},
    firewall::{
        Ruleset, Watchers,
        findings::{self, Code, Finding, Serving},
    },
    host::Inventory,
    options::{OffloadMode, Options},
    util::logging::{self, LogFormat},
};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    output: Output,

    #[command(flatten, next_help_heading = "The agent's options, as it will get them")]
    options: Options,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grade {
    Pass,
    /// The agent starts, but some traffic may suffer.
    Warn,
    Fail,
    Skip,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Item {
    pub check: String,
    pub result: Grade,
    /// Only a warning about the node's rules, forwarding or devices has a code.
    pub code: Option<Code>,
    /// The message of a problem includes its remedy.
    pub message: String,
}

fn item(check: &'static str, outcome: Result<(Grade, impl Into<String>)>) -> Item {
    let check = check.into();
    match outcome {
        Ok((result, message)) => Item { check, result, code: None, message: message.into() },
        Err(error) => {
            Item { check, result: Grade::Fail, code: None, message: format!("{error:#}") }
        }
    }
}

pub fn run(Arguments { output, options }: &Arguments, out: &mut impl Write) -> Result<()> {
    // What the agent would warn of as it starts goes to standard error here too.
    logging::start(LogFormat::Text, 0);
    let items = examine(options)?;
    output.list(out, &items, ["CHECK", "RESULT", "MESSAGE"], |item| {
        [item.check.clone(), format!("{:?}", item.result), item.message.clone()]
    })?;
    // Opening the maps prints the notice about their age, if an agent has run here.
    let _ = super::open(&options.pins);
    let failed = items.iter().filter(|item| item.result == Grade::Fail).map(|item| &*item.check);
    let failed: Vec<_> = failed.collect();
    ensure!(failed.is_empty(), "this node cannot run the proxy; see {}", failed.join(" and "));
    Ok(())
}

pub fn examine(options: &Options) -> Result<Vec<Item>> {
    let inventory = Inventory::read().context("cannot list the devices")?;
    let mut dry_run = dry_run(options, &inventory);
    let engine = dry_run.engine.iter().flatten().next().copied().unwrap_or_default();
    let offload = match &dry_run.no_offload {
        _ if options.offload == OffloadMode::Off => (Grade::Skip, "not wanted with --offload=off"),
        _ if dry_run.programs.is_none() => (Grade::Skip, UNTRIED),
        Some(warning) => (Grade::Warn, &**warning),
        None => (Grade::Pass, "flows can skip the stack once it has forwarded them"),
    };
    let offload = item("offload", Ok(offload));
    let xdp = options.xdp_devices().zip(mem::take(&mut dry_run.xdp)).map(|(name, outcome)| {
        let warning = format!(
            "outside traffic on {name:?} for other nodes' backends will bypass netfilter, and so \
             the node's firewall; guard NodePorts with --nodeport-source-ranges"
        );
        item("xdp", outcome.map(|()| (Grade::Warn, warning)).with_context(|| format!("{name:?}")))
    });
    let mut items = Vec::from_iter(kernel(dry_run).into_iter().chain([offload]).chain(xdp));
    let unforwarded = findings::unforwarded(inventory.source_addresses());
    items.extend(warnings("forwarding", &unforwarded, "on for the node's families"));
    let serving = Serving { engine, fast_path: options.fast_path, ..Serving::default() };
    let clear = "no chain is closed to Service traffic or misses it, and nothing here is from kube-proxy or needs it";
    items.extend(warnings("firewall", &findings::firewall(&serving, &inventory), clear));
    items.extend(shortcuts(options, engine));
    let unserved = findings::unserved_devices(&inventory);
    items.extend(warnings("devices", &unserved, "the programs can serve each that has an address"));
    Ok(items)
}

fn kernel(dry_run: DryRun) -> [Item; 6] {
    let privileges = dry_run.privileges.map(|()| (Grade::Pass, "CAP_NET_ADMIN and CAP_SYS_ADMIN"));
    let programs = dry_run.programs.map_or(Ok((Grade::Skip, UNTRIED)), |loaded| {
        loaded.map(|()| match &dry_run.no_socket_path {
            Some(warning) => (Grade::Warn, &**warning),
            None => (Grade::Pass, "the kernel accepts the maps and programs"),
        })
    });
    let nat = dry_run.engine.map_or(Ok((Grade::Skip, "needs the privileges")), |engine| {
        engine.map(|engine| match engine {
            Engine::Conntrack => (Grade::Pass, "conntrack records the flows, as with kube-proxy"),
            Engine::Bpf => (Grade::Pass, "the agent's own table records the flows"),
        })
    });
    let cgroup = dry_run.cgroup.map(|root| match root {
        Some(root) => (Grade::Pass, format!("the socket programs attach to {}", root.display())),
        None => (Grade::Skip, "--socket-lb=off does without it".into()),
    });
    let bpffs = dry_run.must_mount_bpffs.map(|must_mount| match must_mount {
        false => (Grade::Pass, "--pin-dir is on a BPF file system"),
        true => (
            Grade::Warn,
            "the agent will mount a BPF file system, which in a container ends with it, and flows \
             then expire only while an agent runs; mount the host's /sys/fs/bpf into the pod",
        ),
    });
    let pins = dry_run.has_pins.map(|has_pins| {
        (Grade::Pass, if has_pins { "the pinned maps can be adopted" } else { "nothing is pinned" })
    });
    [
        item("privileges", privileges),
        item("kernel", programs),
        item("cgroup2", cgroup),
        item("bpffs", bpffs),
        item("pins", pins),
        item("nat", nat),
    ]
}

/// Names what keeps each shortcut off. A shortcut that is off costs only speed, so it is no warning.
fn shortcuts(options: &Options, engine: Engine) -> Vec<Item> {
    let line = |grade, message: String| item("shortcuts", Ok((grade, message)));
    let Ok(rules) = Ruleset::read() else {
        return vec![line(Grade::Skip, "needs netfilter's rules".into())];
    };
    let watchers = Watchers::read();
    let shortcuts =
        Shortcut::ALL.into_iter().filter(|it| engine == Engine::Conntrack || it.is_offload());
    let lines = shortcuts.filter_map(|shortcut| {
        let (name, observer) = (shortcut.name(), rules.observer_of(shortcut, watchers)?);
        Some(match flag_override(options, shortcut) {
            None => line(Grade::Pass, format!("{name} stays off because of {observer}")),
            Some(FlagOverride::Forced) => line(
                Grade::Warn,
                format!("a flag takes {name} past {observer}; use auto if that must apply"),
            ),
            Some(FlagOverride::Off(_)) => return None,
        })
    });
    let lines = Vec::from_iter(lines);
    if lines.is_empty() {
        vec![line(Grade::Pass, "nothing on this node could tell one".into())]
    } else {
        lines
    }
}

fn warnings(check: &'static str, findings: &[Finding], otherwise: &str) -> Vec<Item> {
    if findings.is_empty() {
        return vec![item(check, Ok((Grade::Pass, otherwise)))];
    }
    let warning = |it: &Finding| Item {
        check: check.into(),
        result: Grade::Warn,
        code: Some(it.code),
        message: it.to_string(),
    };
    findings.iter().map(warning).collect()
}

const UNTRIED: &str = "needs the privileges and a NAT engine";
