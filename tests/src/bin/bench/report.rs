//! The results as Markdown tables, JSON and plots.

use std::{collections::BTreeMap, ffi::OsStr, fs, path::Path, process::Command, thread};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;
use tests::{agent_binary, kubernetes_binary};

use crate::{
    Options,
    figures::{Figure, Figures, Measure, rounded},
    plot,
    scene::{Contender, Part, Scene},
    targets::{Base, Verdict, verdicts},
    traffic::Route,
};

const PLOTS: [(&str, Measure); 7] = [
    ("cluster-ip-connection", Measure::connection(Route::ClusterIp)),
    ("cluster-ip-round-trip", Measure::round_trip(Route::ClusterIp)),
    ("node-port-connection", Measure::connection(Route::NodePort)),
    ("node-port-round-trip", Measure::round_trip(Route::NodePort)),
    ("start", Measure::Start),
    ("change", Measure::Change),
    ("memory", Measure::PeakRss),
];

/// The machine, the versions and the options: what it takes to repeat a run.
#[derive(Serialize)]
pub struct Environment(BTreeMap<&'static str, String>);

pub fn environment(options: &Options) -> Result<Environment> {
    let version = |program: &OsStr| -> Result<String> {
        let output = Command::new(program).arg("--version").output();
        let output = output.with_context(|| format!("cannot run {}", program.display()))?;
        Ok(String::from_utf8(output.stdout)?.trim().into())
    };
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let cores = thread::available_parallelism()?;
    Ok(Environment(BTreeMap::from([
        ("agent", version(agent_binary().as_ref())?),
        ("iptables", version("iptables-legacy".as_ref())?),
        ("kernel", fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().into()),
        ("kube-proxy", version(kubernetes_binary("kube-proxy").as_ref())?),
        ("load before the run", fs::read_to_string("/proc/loadavg")?.split(' ').take(1).collect()),
        ("nft", version("nft".as_ref())?),
        ("options", serde_json::to_string(options)?),
        ("processor", format!("{}, {cores} cores", model.map_or("unknown", |(_, name)| name))),
    ])))
}

pub fn write(folder: &Path, environment: &Environment, figures: &Figures) -> Result<()> {
    let figure = |figure: &Figure| {
        json!({
            "scene": figure.scene,
            "measure": figure.measure,
            "contender": figure.contender,
            "unit": figure.measure.unit(),
            "median": figure.median(),
            "quartiles": figure.quartiles(),
            "samples": figure.samples,
        })
    };
    let results = json!({
        "environment": environment,
        "figures": figures.all.iter().map(figure).collect::<Vec<_>>(),
        "programs": figures.programs,
        "targets": verdicts(figures),
    });
    let save = |name: &str, content: String| {
        let file = folder.join(name);
        fs::write(&file, content).with_context(|| format!("cannot write {}", file.display()))
    };
    save("results.json", format!("{results:#}\n"))?;
    save("results.md", tables(environment, figures))?;
    for (name, measure) in PLOTS {
        save(&format!("{name}.svg"), plot::bars(figures, measure))?;
    }
    Ok(())
}

pub fn tables(environment: &Environment, figures: &Figures) -> String {
    let facts = environment.0.iter().map(|(name, value)| vec![name.to_string(), value.clone()]);
    let mut text = table("Environment", &["", ""], facts);
    text += "Each figure is a median, ± half the distance between its quartiles.\n\n";
    for scene in figures.scenes() {
        text += &scene_table(figures, scene);
        text += &baseline_table(figures, scene);
        text += &rate_table(figures, scene);
    }
    text += &program_table(figures);
    let head = ["Target", "Cluster", "Measured", "At most", ""];
    text + &table("Targets", &head, verdicts(figures).iter().map(verdict_row))
}

fn scene_table(figures: &Figures, scene: Scene) -> String {
    let cell = |figure: &Figure| match (rounded(figure.median()), figure.quartiles()) {
        (median, _) if figure.samples.len() == 1 => median,
        (median, [low, high]) => format!("{median} ±{:.0}%", 50.0 * (high - low) / figure.median()),
    };
    let contenders = figures.contenders(scene);
    let row = |measure: Measure| {
        let agent = figures.get(scene, measure, Contender::Agent);
        let all = contenders.iter().map(|&who| figures.get(scene, measure, who));
        let cells = all.map(|figure| figure.map(cell).unwrap_or_default());
        let ratios = [Base::NoProxy, Base::Best].map(|base| {
            let ratio = agent.and_then(|agent| base.ratio(figures, agent).1);
            ratio.filter(|it| it.is_finite()).map(|it| format!("{it:.3}")).unwrap_or_default()
        });
        [format!("{measure}, {}", measure.unit())].into_iter().chain(cells).chain(ratios).collect()
    };
    let names = contenders.iter().map(|contender| contender.name());
    let head: Vec<_> =
        [""].into_iter().chain(names).chain(["agent ÷ no proxy", "÷ best"]).collect();
    table(&scene.to_string(), &head, figures.measures(scene).into_iter().map(row))
}

/// Empty without `--baseline`.
fn baseline_table(figures: &Figures, scene: Scene) -> String {
    let ratio = |measure, who: Contender| {
        let baseline = figures.get(scene, measure, who.baseline()?)?;
        Some(format!("{:.3}", figures.get(scene, measure, who)?.ratio_to(baseline)))
    };
    let row = |measure: Measure| {
        let fast = ratio(measure, Contender::AgentFastPath).unwrap_or_default();
        Some(vec![
            format!("{measure}, {}", measure.unit()),
            ratio(measure, Contender::Agent)?,
            fast,
        ])
    };
    let rows: Vec<_> = figures.measures(scene).into_iter().filter_map(row).collect();
    if rows.is_empty() {
        return String::new();
    }
    let head = ["", "agent ÷ baseline", "with --fast-path"];
    table(&format!("{scene}, against the baseline"), &head, rows.into_iter())
}

/// Empty but for the edge.
fn rate_table(figures: &Figures, scene: Scene) -> String {
    if scene.part != Part::Edge {
        return String::new();
    }
    let contenders = figures.contenders(scene);
    let row = |measure: Measure| {
        let all = contenders.iter().filter_map(|&who| figures.get(scene, measure, who));
        [measure.to_string()].into_iter().chain(all.map(|it| rounded(1e3 / it.median()))).collect()
    };
    let head = Vec::from_iter([""].into_iter().chain(contenders.iter().map(|it| it.name())));
    table(
        "The same in millions of packets a second",
        &head,
        figures.measures(scene).into_iter().map(row),
    )
}

/// Of the first scene. The JSON has all.
fn program_table(figures: &Figures) -> String {
    let Some(scene) = figures.programs.first().map(|cost| cost.scene) else { return String::new() };
    let rows = figures.programs.iter().filter(|cost| cost.scene == scene).map(|cost| {
        let (instructions, runs) = (cost.instructions.to_string(), cost.runs.to_string());
        vec![
            cost.measure.to_string(),
            cost.program.clone(),
            instructions,
            runs,
            rounded(cost.nanoseconds),
        ]
    });
    let head = ["", "Program", "Instructions", "Runs", "ns a run"];
    table(&format!("The agent's programs, {scene}"), &head, rows)
}

fn verdict_row(verdict: &Verdict) -> Vec<String> {
    let outcome = match verdict.met {
        Some(true) => "met",
        Some(false) => "MISSED",
        None => "set for another size",
    };
    vec![
        verdict.measure.to_string(),
        format!("{}; {}", verdict.scene, verdict.contender.name()),
        format!("{:.3} × {}", verdict.value, verdict.relative_to),
        rounded(verdict.limit),
        outcome.into(),
    ]
}

/// Markdown that also lines up in a terminal.
fn table(title: &str, head: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let head: Vec<_> = head.iter().map(|&name| name.to_owned()).collect();
    let mut rows: Vec<_> = [head].into_iter().chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    format!("### {title}\n\n{}\n", rows.iter().map(line).collect::<String>())
}
