//! `cargo xtask vm`: this machine's files and programs, on another kernel.

mod initramfs;
mod kernel;
mod qemu;

use std::{env, ffi::OsString, process::Command, thread, time::Duration};

use anyhow::{Context, Result, ensure};

pub use self::kernel::Kernel;
use crate::{
    build::Build,
    process::{command, step},
    setup::{self, Need},
    suite::{Suite, is_vm_only},
};

/// Far more than the quick set takes: only a hung guest meets it.
pub const QUICK_LIMIT: Duration = Duration::from_secs(20 * 60);

#[derive(clap::Args)]
pub struct Options {
    /// Run the integration tests whose names contain one of these [default: the quick set]
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,

    /// Run every integration test. Slow without KVM
    #[arg(long, conflicts_with = "filters")]
    all: bool,

    /// A series that Debian packages, a kernel's .deb file, or a kernel image with 9p over virtio
    #[arg(long = "kernel", value_name = "KERNEL", default_values = Kernel::SUPPORTED)]
    kernels: Vec<String>,

    /// Stop a guest after this long
    #[arg(long, value_name = "MINUTES", default_value_t = 120)]
    timeout: u32,

    /// Run this as the guest's root instead of tests. What it writes is discarded
    #[arg(last = true, conflicts_with_all = ["filters", "all"])]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Selection {
    Quick,
    All,
}

pub fn run(options: &Options) -> Result<()> {
    let jobs = if let [program, args @ ..] = &options.command[..] {
        let mut job = command(program);
        job.args(args).current_dir(env::current_dir()?);
        vec![job]
    } else {
        setup::ensure(&[Need::Build, Need::Lab, Need::Cluster, Need::Test])?;
        let quick = options.filters.is_empty() && !options.all;
        let selection = if quick { Selection::Quick } else { Selection::All };
        test_jobs(&Suite::all(&Build::everything()?)?, &options.filters, selection)?
    };
    ensure!(!jobs.is_empty(), "no integration test matches {:?}", options.filters);
    let limit = Duration::from_secs(60) * options.timeout;
    run_jobs(&options.kernels, &jobs, limit)?.into_iter().collect()
}

/// The commands that run the chosen integration tests.
pub fn test_jobs(suites: &[Suite], filters: &[String], set: Selection) -> Result<Vec<Command>> {
    let mut jobs = Vec::new();
    for suite in suites.iter().filter(|suite| suite.needs_root()) {
        let ignored = suite.list(&["--ignored".into()])?;
        let mut tests = suite.list(filters)?;
        tests.retain(|test| is_vm_only(test) || !ignored.contains(test));
        tests.retain(|test| set == Selection::All || suite.is_quick(test));
        if !tests.is_empty() {
            let mut job = suite.command();
            // A guest that is stopped would take captured failures with it.
            job.args(["--no-capture", "--include-ignored", "--exact"]).args(tests);
            jobs.push(job);
        }
    }
    Ok(jobs)
}

/// Boots the kernels side by side and runs every job on each. Returns each kernel's result.
pub fn run_jobs(
    kernels: &[impl AsRef<str>],
    jobs: &[Command],
    limit: Duration,
) -> Result<Vec<Result<()>>> {
    ensure!(env::consts::ARCH == "x86_64", "guests run this machine's programs, on x86-64 only");
    setup::ensure(&[Need::Vm])?;
    let named = kernels.iter().map(|name| Ok((name.as_ref(), Kernel::get(name.as_ref())?)));
    let kernels = named.collect::<Result<Vec<_>>>()?;
    let run = |(name, kernel): &(&str, Kernel)| {
        let scratch = tempfile::tempdir()?;
        let initramfs = initramfs::build(kernel, jobs, scratch.path())?;
        qemu::boot(name, kernel, &initramfs, scratch.path(), limit)
            .with_context(|| format!("on Linux {name}"))
    };
    step("Running in virtual machines", || {
        thread::scope(|scope| {
            let guests: Vec<_> =
                kernels.iter().map(|kernel| scope.spawn(move || run(kernel))).collect();
            guests
                .into_iter()
                .map(|guest| guest.join().ok().context("a guest's thread panicked"))
                .collect()
        })
    })
}
