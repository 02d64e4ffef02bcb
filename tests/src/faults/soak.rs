//! All faults in a random order, and then one long-lived agent, under load.

use std::{collections::BTreeMap, iter, time::Duration};

use super::{
    Fault::{self, *},
    KillPoint::*,
    Outage, Scene,
    inspect::{SERVICE_MAPS, entries, flow_entries, metric},
    leaks::outlive_churn,
};
use crate::{
    load::{Report, Running, Traffic},
    offload,
};

/// Each fault, with how often it occurs before any is repeated.
const DECK: [(Fault, usize); 26] = [
    (KillAt(AttachEgressDone), 1),
    (KillAt(SyncSetsWritten), 1),
    (KillAt(SyncFrontendSwitched), 1),
    (KillAt(SyncBeforePrune), 1),
    (KillAt(ResizePrepared), 1),
    (KillAt(ResizeSwitched), 1),
    (KillAt(ResizeMoved), 1),
    (KillDuringStart, 8),
    (KillDuringSync, 8),
    (ChangedPrograms, 1),
    (ChangedMapSizes, 1),
    (UnknownLayout, 1),
    (SecondAgent, 1),
    (Api(Outage::Down), 1),
    (Api(Outage::Slow), 1),
    (Api(Outage::Silent), 1),
    (Api(Outage::Gone), 1),
    (Api(Outage::Throttled), 1),
    (Api(Outage::Unauthorized), 1),
    (Scaling, 1),
    (FullFlowTable, 1),
    (ExhaustedPorts, 1),
    (FullServiceMap, 1),
    (DeviceChurn, 1),
    (LostNetlinkEvents, 1),
    (Tampering, 1),
];
/// Of the time. Most faults restart the agent, so the rest goes to one that lives.
const SHARE_OF_FAULTS: f64 = 0.6;
/// A silent cut is left out when less time remains.
const SILENT_CUT: Duration = Duration::from_secs(80);
const SAMPLES: u32 = 20;
/// In a shorter run, the first third may end before flows expire as fast as they open.
const LONG_ENOUGH_FOR_A_TREND: Duration = Duration::from_secs(6 * 60);

/// What must not grow with time.
struct Sample {
    at: Duration,
    flow_entries: u64,
}

pub struct Soak {
    pub proxy: crate::Proxy,
    pub length: Duration,
    /// Decides the faults, their order and their parameters.
    pub seed: u64,
    /// New TCP connections a second.
    pub rate: u32,
}

impl Soak {
    /// Prints its progress and its result. Panics if a fault breaks another guarantee than the load's.
    pub fn run(&self) -> Report {
        println!(
            "seed {}, {:?}, {} new TCP connections a second\n",
            self.seed, self.length, self.rate
        );
        let scene = Scene::with_api_server(self.proxy.clone(), self.seed);
        let mut survived = BTreeMap::<Fault, u32>::new();
        let mut samples = Vec::new();
        let report = scene.load().rate(self.rate).during(|load| {
            let columns = ["seconds", "connections", "lost", "kills", "RSS KiB", "flows"];
            print_row(columns.into_iter().chain(SERVICE_MAPS));
            let mut next_sample = Duration::ZERO;
            let mut sample_if_due = || {
                if load.elapsed() >= next_sample {
                    samples.push(sample(&scene, load));
                    next_sample += self.length / SAMPLES;
                }
            };
            for fault in self.faults() {
                sample_if_due();
                let remaining = self.length.mul_f64(SHARE_OF_FAULTS).saturating_sub(load.elapsed());
                if remaining.is_zero() {
                    break;
                }
                if fault != Api(Outage::Silent) || remaining >= SILENT_CUT {
                    *survived.entry(fault).or_default() += u32::from(survives(&scene, load, fault));
                }
            }
            outlive_churn(&scene, load, self.length, sample_if_due);
        });
        println!("\n{report}\n\n{:<32} {:>8}", "fault", "survived");
        for (fault, _) in DECK {
            println!("{fault:<32} {:>8}", survived.get(&fault).unwrap_or(&0));
        }
        println!(
            "\n{} connections made, {} lost, {} SYNs resent, {} stalls, {} faults survived, {} kills",
            connections(&report),
            report.losses.len(),
            report.syns_resent(),
            report.stalls(),
            survived.values().sum::<u32>(),
            scene.kills(),
        );
        println!("{} packets were offloaded", offload::packets(scene.node()));
        offload::assert_used(scene.node());
        if self.length >= LONG_ENOUGH_FOR_A_TREND {
            assert!(!grows(&samples, self.length), "flows pile up");
        }
        report
    }

    fn faults(&self) -> impl Iterator<Item = Fault> {
        let mut random = fastrand::Rng::with_seed(self.seed);
        let shuffled = move || {
            let copies = |(fault, count)| iter::repeat_n(fault, count);
            let mut deck: Vec<_> = DECK.into_iter().flat_map(copies).collect();
            random.shuffle(&mut deck);
            deck
        };
        iter::repeat_with(shuffled).flatten()
    }
}

fn survives(scene: &Scene, load: &Running, fault: Fault) -> bool {
    let (began, lost) = (load.elapsed(), load.report().losses.len());
    fault.inject(scene, load);
    // An exchange that hangs is a loss of this fault, not of the next.
    load.wait_for_traffic();
    let losses = load.report().losses.split_off(lost);
    if let Some(first) = losses.first() {
        println!("{fault}, from {began:.2?}: lost {}, the first {first}", losses.len());
        first.port.inspect(|&port| print_traces(scene, port));
    }
    losses.is_empty()
}

/// A loss may never happen again, and what the nodes know of its flow expires within minutes.
fn print_traces(scene: &Scene, port: u16) {
    for node in scene.lab.nodes() {
        let entries = node.sh(&format!("conntrack -L | grep -w {port} || true"));
        println!("conntrack on {}:\n{entries}", node.name());
    }
}

fn connections(report: &Report) -> u64 {
    report.answered(Traffic::NewTcp)
}

/// Also prints it, as a row.
fn sample(scene: &Scene, load: &Running) -> Sample {
    let node = scene.node();
    let (flow_entries, report) = (flow_entries(node), load.report());
    let (at, rss_kib) = (load.elapsed(), metric(node, "process_resident_memory_bytes") / 1024);
    let figures = [
        at.as_secs(),
        connections(&report),
        report.losses.len() as u64,
        scene.kills().into(),
        rss_kib,
        flow_entries,
    ];
    print_row(figures.into_iter().chain(SERVICE_MAPS.map(|map| entries(node, map))));
    Sample { at, flow_entries }
}

/// Whether the whole last third of a run is over a quarter above the peak of the first. Faults make
/// single samples swing by half, while a steady leak doubles the figure.
fn grows(samples: &[Sample], length: Duration) -> bool {
    let figure = |sample: &Sample| sample.flow_entries;
    let early = samples.iter().filter(|sample| sample.at <= length / 3).map(figure).max();
    let late = samples.iter().filter(|sample| sample.at >= length * 2 / 3).map(figure).min();
    late.expect("a sample at the end") > early.expect("a sample at the start") * 5 / 4
}

fn print_row(cells: impl Iterator<Item = impl std::fmt::Display>) {
    println!("{}", cells.map(|cell| format!("{cell:>12}")).collect::<String>());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leak_is_growth_and_a_swing_is_not() {
        for (figures, expected) in [
            ([0, 10, 20, 30, 40, 50, 60], true),
            ([30, 35, 40, 48, 52, 55, 60], true),
            ([1, 40, 28, 61, 61, 35, 61], false),
            ([17, 17, 17, 18, 19, 19, 19], false),
        ] {
            let sample = |(at, flow_entries)| Sample { at: Duration::from_secs(at), flow_entries };
            let samples: Vec<_> = (0..).zip(figures).map(sample).collect();
            let found = grows(&samples, Duration::from_secs(6));
            assert_eq!(found, expected, "{figures:?}");
        }
    }
}
