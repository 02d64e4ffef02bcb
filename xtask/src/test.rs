//! `cargo xtask test`.

use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use crate::{
    arch::Arch,
    build::{Build, KILL_POINTS},
    cargo::cargo,
    earlier, matrix,
    process::{Run, step, through_sudo},
    setup::{self, Need},
    suite::{Suite, Version},
    vm::{self, Kernel, Selection},
};

const THREADS: &str = "RUST_TEST_THREADS";

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,

    /// Leave out the runs on other kernels
    #[arg(long)]
    no_vm: bool,

    /// Run every case in every mode and network, and the whole quick set on each other kernel
    #[arg(long)]
    full: bool,

    /// Test the upgrade from the agent of this git revision [default: from every release]
    #[arg(long, value_name = "REV")]
    upgrade_from: Option<String>,

    /// Arguments for the test harness on this kernel, such as --nocapture or --ignored
    #[arg(last = true, value_name = "HARNESS_ARGS")]
    harness: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::ensure(&[Need::Build, Need::Lab, Need::Cluster, Need::Test, Need::Dist])?;
    let build = Build::everything()?;
    let suites = Suite::all(&build)?;
    let args = [&options.filters[..], &options.harness[..]].concat();
    let earlier_agents = earlier::variable(&suites, &args, options.upgrade_from.as_deref())?;

    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let kernel = Version::parse(&release).context("cannot tell the kernel's version")?;

    // One failure does not hide the next: every part runs.
    let mut outcomes = Vec::new();
    let mut record = |part: String, result: Result<()>| outcomes.push((part, result));
    for suite in &suites {
        let tests = suite.list(&args)?;
        if tests.is_empty() {
            continue;
        }
        let is_short_lab = suite.name() == "lab" && !options.full && options.filters.is_empty();
        if is_short_lab {
            matrix::check_names(&suite.list(&[])?)?;
        }
        let is_left = |test: &&String| is_short_lab && matrix::is_full_only(test);
        let (left, rest): (Vec<_>, Vec<_>) = tests.iter().partition(is_left);
        left.iter().for_each(|test| eprintln!("skipping {test}, which --full runs"));
        let skipped = rest.into_iter().filter(|test| !kernel.can_run(test)).chain(left);
        let skipped = skipped.flat_map(|test| ["--skip", test]);
        let result = step(format!("Testing {}", suite.name()), || {
            let mut test = suite.command();
            test.args(&args).args(skipped).envs(earlier_agents.clone());
            test.env(THREADS, threads()?);
            let sudo = if suite.needs_root() { through_sudo(&test)? } else { None };
            sudo.unwrap_or(test).run_tests()
        });
        record(suite.name().into(), result);
    }
    if args.is_empty() {
        let doc_tests = || cargo().args(["test", "--workspace", "--doc", KILL_POINTS]).run();
        record("documentation".into(), step("Testing the documentation's examples", doc_tests));
    }
    let filters = &options.filters;
    let set =
        if filters.is_empty() && !options.full { Selection::Shared } else { Selection::Quick };
    let guests = vm::for_tests(&Kernel::SUPPORTED, &suites, filters, set, &earlier_agents)?;
    if !options.no_vm && !guests.is_empty() {
        for (kernel, result) in vm::boot(&guests, Arch::of_host(), vm::QUICK_LIMIT)? {
            record(format!("Linux {kernel}"), result);
        }
    }

    ensure!(!outcomes.is_empty(), "no test matches {args:?}");
    for (part, result) in &outcomes {
        eprintln!("{:>6}  {part}", if result.is_ok() { "ok" } else { "FAILED" });
    }
    let failures = outcomes.iter().filter_map(|(_, result)| result.as_ref().err());
    let failures = Vec::from_iter(failures.map(|error| format!("{error:#}")));
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// One more than there are processors, since many tests mostly wait for a timeout.
fn threads() -> Result<String> {
    let usual = thread::available_parallelism()?.get() + 1;
    Ok(env::var(THREADS).unwrap_or(usual.to_string()))
}
