//! `cargo xtask soak`.

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use tests::{Proxy, faults::soak::Soak};

/// Runs every kind of fault at random under load, and fails if any traffic is lost.
///
/// For the last two fifths of the time one agent lives through churn, and must not leak. From six
/// minutes on, the soak also fails if the flow table keeps growing.
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Options {
    /// How long to run
    #[arg(long, value_name = "N", default_value = "20", value_parser = minutes)]
    minutes: Duration,

    /// Repeats the faults of an earlier run [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// New TCP connections a second
    #[arg(long, value_name = "N", default_value_t = 1100)]
    #[arg(value_parser = clap::value_parser!(u32).range(10..=1500))]
    rate: u32,

    /// The agent's NAT engine
    #[arg(long, value_name = "ENGINE", default_value = "conntrack", value_parser = ["conntrack", "bpf"])]
    nat: String,
}

fn minutes(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse::<f64>()? * 60.0)?)
}

fn main() -> ExitCode {
    let Options { minutes, seed, rate, nat } = Options::parse();
    let seed = seed.unwrap_or_else(|| fastrand::u32(..).into());
    let report =
        Soak { proxy: Proxy::agent().flag(format!("--nat={nat}")), length: minutes, seed, rate }
            .run();
    if report.losses.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
