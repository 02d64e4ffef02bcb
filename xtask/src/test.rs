//! `cargo xtask test`.

use anyhow::{Context, Result, ensure};

use crate::{
    build::Build,
    cargo::cargo,
    earlier,
    process::{Run, step},
    setup::{self, Need},
    suite::{NEEDS_LINUX_6_12, Suite},
    vm::{self, Kernel, Selection},
};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,

    /// Leave out the runs on other kernels
    #[arg(long)]
    no_vm: bool,

    /// Also upgrade from the agent of this git revision, under load, and roll back
    #[arg(long, value_name = "REV")]
    upgrade_from: Option<String>,

    /// Arguments for the test harness on this kernel, such as --nocapture or --ignored
    #[arg(last = true, value_name = "HARNESS_ARGS")]
    harness: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::ensure(&[Need::Build, Need::Lab, Need::Cluster, Need::Test])?;
    let build = Build::everything()?;
    let suites = Suite::all(&build)?;
    let earlier_agent = options.upgrade_from.as_deref().map(earlier::agent).transpose()?;
    let args = [&options.filters[..], &options.harness[..]].concat();

    let mut skipped = Vec::new();
    if !kernel_is_at_least([6, 12])? {
        eprintln!("skipping {NEEDS_LINUX_6_12}, which needs Linux 6.12");
        skipped.extend(["--skip", NEEDS_LINUX_6_12]);
    }

    // One failure does not hide the next: every part runs.
    let mut outcomes = Vec::new();
    let mut record = |part: String, result: Result<()>| {
        outcomes.push((part, result.inspect_err(|error| eprintln!("error: {error:#}")).is_ok()));
    };
    for suite in &suites {
        if suite.list(&args)?.is_empty() {
            continue;
        }
        let result = step(format!("Testing {}", suite.name()), || {
            let mut test = suite.command();
            test.args(&args).args(&skipped);
            if suite.needs_root() { test.run_as_root() } else { test.run() }
        });
        record(suite.name().into(), result);
    }
    if let Some(agent) = earlier_agent {
        let lab = suites.iter().find(|suite| suite.name() == "lab").context("no lab tests")?;
        let args = ["--ignored", "--exact", earlier::TEST].map(String::from);
        ensure!(!lab.list(&args)?.is_empty(), "there is no test {}", earlier::TEST);
        let upgrade = || lab.command().args(args).env(earlier::VARIABLE, agent).run_as_root();
        record("upgrade".into(), step("Testing the upgrade", upgrade));
    }
    if args.is_empty() {
        let doc_tests = || cargo().args(["test", "--workspace", "--doc"]).run();
        record("documentation".into(), step("Testing the documentation's examples", doc_tests));
    }
    let jobs = vm::test_jobs(&suites, &options.filters, Selection::Quick)?;
    if !options.no_vm && !jobs.is_empty() {
        let results = vm::run_jobs(&Kernel::SUPPORTED, &jobs, vm::QUICK_LIMIT)?;
        for (kernel, result) in Kernel::SUPPORTED.into_iter().zip(results) {
            record(format!("Linux {kernel}"), result);
        }
    }

    ensure!(!outcomes.is_empty(), "no test matches {args:?}");
    for (part, passed) in &outcomes {
        eprintln!("{:>6}  {part}", if *passed { "ok" } else { "FAILED" });
    }
    ensure!(outcomes.iter().all(|(_, passed)| *passed), "some tests failed");
    Ok(())
}

fn kernel_is_at_least(version: [u32; 2]) -> Result<bool> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    Ok(numbers.take(2).ge(version))
}
