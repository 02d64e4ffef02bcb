//! `cargo xtask bench`: the agent beside kube-proxy and no proxy. `docs/performance.md` has the method.

mod api_load;
mod balance;
mod commands;
mod control;
mod edge;
mod figures;
mod kernel;
mod limits;
mod plot;
mod report;
mod ruleset;
mod scene;
mod servers;
mod stage;
mod stopwatch;
mod targets;
mod traffic;
mod workload;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};

use crate::{
    figures::Figures,
    scene::{Contender, Part, Scene},
    stage::Stage,
};

/// Measures no proxy, kube-proxy and the agent side by side. The defaults take a few minutes.
#[derive(Parser, serde::Serialize)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Take the defaults of the published run, which is far longer
    #[arg(long)]
    full: bool,

    /// Numbers of Services at which to compare the proxies [--full: 10,1000,10000]
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "10,1000")]
    #[arg(default_value_if("full", "true", "10,1000,10000"))]
    #[arg(value_parser = value_parser!(u32).range(10..=30_000))]
    services: Vec<u32>,

    /// Services for the agent alone, on manifests. It also runs with a tenth [--full: 100000]
    #[arg(long, value_name = "N", default_value = "10000")]
    #[arg(default_value_if("full", "true", "100000"))]
    #[arg(value_parser = value_parser!(u32).range(100..=1_000_000))]
    manifest_services: u32,

    /// Endpoints of the one large Service
    #[arg(long, value_name = "N", default_value = "5000")]
    #[arg(value_parser = value_parser!(u32).range(1..=8000))]
    endpoints: u32,

    /// Also measure this other build of the agent, and give the ratios of the two
    #[arg(long, value_name = "PATH", value_parser = program)]
    baseline: Option<PathBuf>,

    /// Run only these parts
    #[arg(long, value_name = "PART,...", value_delimiter = ',', value_enum)]
    only: Vec<Part>,

    /// Measure these contenders only
    #[arg(long, value_name = "CONTENDER,...", value_delimiter = ',', value_enum)]
    contenders: Vec<Contender>,

    /// Measure traffic on these routes only
    #[arg(long, value_name = "ROUTE,...", value_delimiter = ',', value_enum)]
    routes: Vec<traffic::Route>,

    /// Measure these kinds of traffic only
    #[arg(long, value_name = "WORKLOAD,...", value_delimiter = ',', value_enum)]
    workloads: Vec<workload::Workload>,

    /// Rounds of each measure of traffic [--full: 51]
    #[arg(long, value_name = "N", default_value = "21", default_value_if("full", "true", "51"))]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000))]
    rounds: u32,

    /// Cold starts of each proxy, each followed by three endpoint changes [--full: 3]
    #[arg(long, value_name = "N", default_value = "1", default_value_if("full", "true", "3"))]
    #[arg(value_parser = value_parser!(u32).range(1..=100))]
    starts: u32,

    /// How long to watch the idle proxies [--full: 120]
    #[arg(long, value_name = "SECONDS", default_value = "5")]
    #[arg(default_value_if("full", "true", "120"), value_parser = value_parser!(u32).range(1..))]
    idle: u32,

    /// Folder for the tables, the JSON and the plots
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    #[serde(skip)]
    output: PathBuf,
}

/// Absolute, because the nodes run programs from `/`.
fn program(path: &str) -> Result<PathBuf> {
    let path = fs::canonicalize(path)?;
    ensure!(path.is_file(), "it is not a file");
    Ok(path)
}

fn main() -> Result<()> {
    let options = Options::parse();
    let output = &options.output;
    fs::create_dir_all(output).with_context(|| format!("cannot create {}", output.display()))?;
    let environment = report::environment(&options)?;
    let mut figures = Figures::default();
    for scene in Scene::all(&options) {
        eprintln!("{scene}");
        if scene.part == Part::Edge {
            edge::measure(scene, &options, &mut figures)?;
        } else if scene.part == Part::Balance {
            balance::measure(scene, &options, &mut figures);
        } else {
            let stage = Stage::new(scene, scene.contenders(&options));
            control::measure(&stage, &options, &mut figures)?;
            limits::measure(&stage, &mut figures)?;
            traffic::measure(&stage, &options, &mut figures)?;
            commands::measure(&stage, &mut figures);
            ruleset::measure(&stage, &mut figures)?;
        }
        // After every scene, so that a long run that fails leaves what it had.
        report::write(output, &environment, &figures)?;
    }
    println!("\n{}", report::tables(&environment, &figures));
    eprintln!("These tables, every sample and the plots are in {}", output.display());
    Ok(())
}
