//! `cargo xtask loads`.

mod abandoned;
mod changes;

use std::{process::ExitCode, thread};

use clap::Parser;
use tests::{
    Proxy, Shape,
    stress::{Pattern, Stress, Tally},
};

const LOADS: [Stress; 5] = [
    Stress { pattern: Pattern::ShortConnections, count: 28_000, rate: 1000, ports: None },
    Stress { pattern: Pattern::AbortedUploads, count: 1000, rate: 100, ports: Some(250) },
    Stress { pattern: Pattern::QueriesFromNode, count: 90_000, rate: 2000, ports: None },
    Stress { pattern: Pattern::QueriesFromOutside, count: 90_000, rate: 2000, ports: None },
    Stress { pattern: Pattern::OpenConnections, count: 25_000, rate: 2500, ports: None },
];

/// Puts the agent and kube-proxy under the same heavy loads.
///
/// It fails if the agent fails anything, or takes a second more often than kube-proxy. It also
/// fails if a large flow table delays changes, or if abandoned connections keep their flows.
#[derive(Parser)]
#[command(bin_name = "cargo xtask loads")]
struct Options {
    /// Run only the parts whose names contain one of these, such as queries, changes or abandoned
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,

    /// Use VXLAN and Flannel's masquerade, in place of routed pods and kind's
    #[arg(long)]
    overlay: bool,
}

fn main() -> ExitCode {
    let Options { filters, overlay } = Options::parse();
    let shape = if overlay { Shape::Overlay } else { Shape::Routed };
    let chosen = |name: &str| filters.is_empty() || filters.iter().any(|it| name.contains(it));
    let mut met = Vec::new();
    thread::scope(|scope| {
        // It only waits, for about as long as the rest takes.
        let abandoned = chosen("abandoned").then(|| scope.spawn(|| abandoned::measure(shape)));
        let loads = LOADS.into_iter().filter(|load| chosen(&load.pattern.to_string()));
        for (place, load) in loads.enumerate() {
            if place == 0 {
                println!("{:<22} {:<10} {:>7} {:>6} {:>6}", "", "", "tried", "slow", "failed");
            }
            met.push(compare(load, shape));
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
    let verdicts =
        [("conntrack", Proxy::agent()), ("bpf", Proxy::own_table())].map(|(engine, proxy)| {
            let agent = load.on_agent(shape, proxy);
            let met = agent.failed() == 0 && agent.slow <= kube_proxy.slow;
            print_row("", engine, &agent, verdict(met));
            met
        });
    !verdicts.contains(&false)
}

fn print_row(load: &str, proxy: &str, tally: &Tally, verdict: &str) {
    let (Tally { tried, slow, failures, .. }, failed) = (tally, tally.failed());
    println!("{load:<22} {proxy:<10} {tried:>7} {slow:>6} {failed:>6}  {verdict}");
    failures.iter().for_each(|(cause, count)| println!("{count:>55}  {cause}"));
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}
