//! `cargo xtask soak`.

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use tests::faults::soak::Soak;

/// Runs every kind of fault at random under load, and fails if any traffic is lost.
///
/// From six minutes on, it also fails if the agent's memory or the flow table keeps growing.
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Options {
    /// How long to go on starting faults
    #[arg(long, value_name = "N", default_value = "20", value_parser = minutes)]
    minutes: Duration,

    /// Repeats the faults of an earlier run [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// New TCP connections a second
    #[arg(long, value_name = "N", default_value_t = 1100)]
    #[arg(value_parser = clap::value_parser!(u32).range(10..=1500))]
    rate: u32,
}

fn minutes(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse::<f64>()? * 60.0)?)
}

fn main() -> ExitCode {
    let Options { minutes, seed, rate } = Options::parse();
    let seed = seed.unwrap_or_else(|| fastrand::u32(..).into());
    let report = Soak { length: minutes, seed, rate }.run();
    if report.losses.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
