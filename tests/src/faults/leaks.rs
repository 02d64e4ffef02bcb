//! One agent lives through much churn, and must hold no more at the end than early on.

use std::{collections::BTreeMap, fs, time::Duration};

use nix::unistd::Pid;

use super::{
    Fault, Scene,
    api::wait_until_healthy,
    crowd::Crowd,
    inspect::{PIN_DIR, SERVICE_MAPS, pinned},
};
use crate::{Daemon, Family, Protocol, Service, eventually, load::Running};

/// However short the time. The first half of the rounds sets the limits.
const FEWEST_ROUNDS: usize = 2;
const SERVICES: u16 = 20;
const ENDPOINTS: u32 = 100;
/// Above those of the scene's own Services.
const FIRST_NUMBER: u16 = 100;
const NODE_MAPS: [&str; 3] = ["source_ranges", "devices", "addresses"];
/// The heap needs some rounds to reach its working size.
const ROUNDS_FOR_A_TREND: usize = 10;

/// What the agent holds between rounds, when the cluster and the node are as they were.
type Holdings = BTreeMap<&'static str, u64>;
const RSS: &str = "KiB of RSS";

/// Churns the cluster and the devices until the load, which churns the flows, is `end` old.
pub fn outlive_churn(scene: &Scene, load: &Running, end: Duration, mut after_round: impl FnMut()) {
    scene.restart(&scene.proxy);
    let (began, kills, mut rounds) = (load.elapsed(), scene.kills(), Vec::new());
    while load.elapsed() < end || rounds.len() < FEWEST_ROUNDS {
        churn_services(scene, rounds.len());
        Fault::DeviceChurn.inject(scene, load);
        rounds.push(holdings(scene));
        after_round();
    }
    assert_eq!(scene.kills(), kills, "the agent was replaced");
    let limits = limits(&rounds);
    // A leak stays, while a connection or a thread that is in use goes.
    let last = eventually("the agent to hold no more than it did early on", || {
        let now = holdings(scene);
        excess(&now, &limits).map_or(Ok(now), Err)
    });
    println!("\none agent, {} rounds of churn in {:.0?}", rounds.len(), load.elapsed() - began);
    println!("{:<16} {:>12} {:>12} {:>12}", "", "first round", "at the end", "at most");
    for (name, figure) in last {
        let limit = limits.get(name).map_or("too few rounds".into(), u64::to_string);
        println!("{name:<16} {:>12} {figure:>12} {limit:>12}", rounds[0][name]);
    }
}

/// Services come, change and go, under names that no earlier round has used.
fn churn_services(scene: &Scene, round: usize) {
    let guard = scene.bystander.ip(Family::V4);
    let services = || -> Vec<Service> {
        let service = |place| {
            let name = format!("churn-{round}-{place}");
            let service = Service::new(&name, FIRST_NUMBER + place, scene.lab.protocols());
            let first = scene.pick(0..Crowd::SIZE - ENDPOINTS);
            scene.crowd.behind(
                service.exposed().source_ranges(vec![guard.into()]),
                first..first + ENDPOINTS,
            )
        };
        (0..SERVICES).map(service).collect()
    };
    let (created, changed) = (services(), services());
    scene.lab.apply_all(&created);
    for service in &created {
        scene.bystander.wait_for_answer(Protocol::Tcp, service.load_balancer(Family::V4));
    }
    scene.lab.apply_all(&changed);
    // This ends the watches, and the agent must open new ones.
    scene.relay().set(None);
    scene.change_cluster();
    changed.iter().for_each(|service| scene.lab.delete(service));
    scene.wait_until_maps_equal_cluster();
    wait_until_healthy(scene);
}

fn holdings(scene: &Scene) -> Holdings {
    let node = scene.node();
    let pid = node.with_daemon(Daemon::pid).expect("the agent ended");
    let listed = |folder| {
        let entries = fs::read_dir(format!("/proc/{pid}/{folder}")).expect("reading /proc");
        entries.count() as u64
    };
    let entries = |map| {
        let rows = pinned::<Vec<serde::de::IgnoredAny>>(node, "map dump", &format!("maps/{map}"));
        (map, rows[0].len() as u64)
    };
    let process = [
        ("descriptors", listed("fd")),
        ("threads", listed("task")),
        ("pins", node.sh(&format!("ls -R {PIN_DIR}")).lines().count() as u64),
        (RSS, resident_kib(pid)),
    ];
    process.into_iter().chain(SERVICE_MAPS.into_iter().chain(NODE_MAPS).map(entries)).collect()
}

/// Not from the metrics, whose every scrape keeps a thread of the agent's pool alive.
fn resident_kib(pid: Pid) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("reading /proc");
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).expect("reading VmRSS")
}

/// The peaks of the first half. Memory, which the allocator returns as it likes, gets 5% more.
fn limits(rounds: &[Holdings]) -> Holdings {
    let early = &rounds[..rounds.len() / 2];
    let limit = |&name| {
        let peak = early.iter().map(|round| round[name]).max()?;
        match name {
            RSS => (rounds.len() >= ROUNDS_FOR_A_TREND).then_some((name, peak + peak / 20)),
            _ => Some((name, peak)),
        }
    };
    rounds[0].keys().filter_map(limit).collect()
}

fn excess(now: &Holdings, limits: &Holdings) -> Option<String> {
    let (name, limit) = limits.iter().find(|&(name, &limit)| now[name] > limit)?;
    Some(format!("{name}: {} is more than {limit}", now[name]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaks(name: &'static str, figure: impl Fn(u64) -> u64) -> bool {
        let rounds: Vec<_> = (0..40).map(|round| Holdings::from([(name, figure(round))])).collect();
        excess(&rounds[39], &limits(&rounds)).is_some()
    }

    #[test]
    fn steady_growth_is_a_leak_and_warming_up_is_not() {
        assert!(leaks("descriptors", |round| 50 + round / 30));
        assert!(!leaks("descriptors", |round| 50 + round % 2));
        assert!(leaks(RSS, |round| 20_000 + 100 * round));
        assert!(!leaks(RSS, |round| 15_000 + 1000 * round.min(5) + round));
    }
}
