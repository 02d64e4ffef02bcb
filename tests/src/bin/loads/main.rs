//! `cargo xtask loads`.

mod abandoned;
mod changes;

use std::{process::ExitCode, thread};

use clap::{Parser, value_parser};
use tests::{
    Shape,
    stress::{Pattern, Stress, Tally, exceeds_beyond_chance},
};

const LOADS: [Stress; 8] = [
    Stress { pattern: Pattern::ShortConnections, count: 28_000, rate: 1000, ports: None },
    Stress { pattern: Pattern::AbortedUploads, count: 1000, rate: 100, ports: Some(250) },
    Stress { pattern: Pattern::QueriesFromNode, count: 90_000, rate: 2000, ports: None },
    Stress { pattern: Pattern::QueriesFromOutside, count: 90_000, rate: 2000, ports: None },
    Stress { pattern: Pattern::OpenConnections, count: 25_000, rate: 2500, ports: None },
    // There are 64,512 source ports. Conntrack keeps a closed connection or a UDP stream for 120 s,
    // and another UDP flow for 30.
    Stress { pattern: Pattern::ConnectionsBeyondPorts, count: 70_000, rate: 1000, ports: None },
    Stress { pattern: Pattern::LookupsBeyondPorts, count: 70_000, rate: 1000, ports: None },
    // By default the table has at most 262,144 entries.
    Stress { pattern: Pattern::LookupsBeyondTable, count: 300_000, rate: 5000, ports: None },
];

/// Puts the agent and kube-proxy under the same heavy loads.
///
/// The run fails if the agent fails anything, or takes a second more often than kube-proxy. It also
/// fails if a large flow table delays changes, or if abandoned connections keep their flows.
#[derive(Parser)]
#[command(bin_name = "cargo xtask loads")]
struct Options {
    /// Run only the parts whose names contain one of these, such as queries, beyond or changes
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,

    /// Use VXLAN and Flannel's masquerade, in place of routed pods and kind's
    #[arg(long)]
    overlay: bool,

    /// Shorten the loads that are compared with kube-proxy to this share, for a trial
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=100))]
    percent: u32,
}

fn main() -> ExitCode {
    let Options { filters, overlay, percent } = Options::parse();
    let shape = if overlay { Shape::Overlay } else { Shape::Routed };
    let chosen = |name: &str| filters.is_empty() || filters.iter().any(|it| name.contains(it));
    let mut met = Vec::new();
    thread::scope(|scope| {
        // The abandoned load only waits, for about as long as the rest takes.
        let abandoned = chosen("abandoned").then(|| scope.spawn(|| abandoned::measure(shape)));
        let loads = LOADS.into_iter().filter(|load| chosen(&load.pattern.to_string()));
        for (place, load) in loads.enumerate() {
            if place == 0 {
                println!("{:39}   tried   slow failed a second processor each", "");
            }
            met.push(compare(Stress { count: load.count * percent / 100, ..load }, shape));
        }
        if chosen("changes") {
            met.push(changes::report());
        }
        met.extend(abandoned.map(|thread| abandoned::report(&thread.join().unwrap())));
    });
    if met.is_empty() {
        eprintln!("error: no part matches {filters:?}");
    }
    if met.is_empty() || met.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn compare(load: Stress, shape: Shape) -> bool {
    let kube_proxy = load.on_kube_proxy(shape);
    print_row(&load.pattern.to_string(), "kube-proxy", &kube_proxy, "");
    let judge = |engine, agent: Tally, is_slower: fn(u32, u32) -> bool| {
        let met = agent.failed() == 0 && !is_slower(agent.slow, kube_proxy.slow);
        print_row("", engine, &agent, verdict(met));
        met
    };
    judge("conntrack", load.on_conntrack(shape), exceeds_beyond_chance)
        & judge("bpf", load.on_own_table(shape), |own, other| own > other)
}

fn print_row(load: &str, proxy: &str, tally: &Tally, verdict: &str) {
    let (Tally { tried, slow, failures, took, processor, .. }, failed) = (tally, tally.failed());
    let rate = f64::from(*tried) / took.as_secs_f64();
    let each = processor.as_secs_f64() * 1e3 / f64::from(*tried);
    println!(
        "{load:<28} {proxy:<10} {tried:>7} {slow:>6} {failed:>6} {rate:>8.0} {each:>11.3} ms  {verdict}"
    );
    failures.iter().for_each(|(cause, count)| println!("{count:>61}  {cause}"));
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}
