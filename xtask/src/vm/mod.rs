//! `cargo xtask vm`: this machine's files and programs, on another kernel.

mod initramfs;
mod kernel;
mod qemu;

use std::{env, ffi::OsString, process::Command, thread, time::Duration};

use anyhow::{Context, Result, ensure};

pub use self::kernel::Kernel;
use crate::{
    build::Build,
    earlier,
    process::{command, step},
    setup::{self, Need},
    suite::{Suite, is_vm_only},
};

/// Far more than the quick set takes: only a hung guest meets it.
pub const QUICK_LIMIT: Duration = Duration::from_secs(30 * 60);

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
    /// The quick set, but each test that only needs a guest's modules runs on one kernel.
    Shared,
    Quick,
    All,
}

/// A kernel's name, and the commands to run on it.
pub struct Guest<'a> {
    kernel: &'a str,
    jobs: Vec<Command>,
}

pub fn run(options: &Options) -> Result<()> {
    let guests = if let [program, args @ ..] = &options.command[..] {
        let folder = env::current_dir()?;
        let guests = options.kernels.iter().map(|kernel| {
            let mut job = command(program);
            job.args(args).current_dir(&folder);
            Guest { kernel, jobs: vec![job] }
        });
        guests.collect()
    } else {
        setup::ensure(&[Need::Build, Need::Lab, Need::Cluster, Need::Test])?;
        let quick = options.filters.is_empty() && !options.all;
        let selection = if quick { Selection::Quick } else { Selection::All };
        let build = Build::everything()?;
        let suites = Suite::all(&build)?;
        let earlier_agents = earlier::variable(&suites, &options.filters, None)?;
        for_tests(&options.kernels, &suites, &options.filters, selection, &earlier_agents)?
    };
    ensure!(!guests.is_empty(), "no integration test matches {:?}", options.filters);
    let limit = Duration::from_secs(60) * options.timeout;
    boot(&guests, limit)?.into_iter().try_for_each(|(_, result)| result)
}

/// The guests that run the chosen integration tests. There are none if no test is chosen.
pub fn for_tests<'a>(
    kernels: &'a [impl AsRef<str>],
    suites: &[Suite],
    filters: &[String],
    set: Selection,
    variable: &Option<(&str, OsString)>,
) -> Result<Vec<Guest<'a>>> {
    let mut guests: Vec<_> =
        kernels.iter().map(|kernel| Guest { kernel: kernel.as_ref(), jobs: Vec::new() }).collect();
    for suite in suites.iter().filter(|suite| suite.needs_root()) {
        let ignored = suite.list(&["--ignored".into()])?;
        let mut tests = suite.list(filters)?;
        tests.retain(|test| is_vm_only(test) || !ignored.contains(test));
        tests.retain(|test| set == Selection::All || suite.is_quick(test));
        let (dealt, common): (Vec<_>, Vec<_>) =
            tests.iter().partition(|test| set == Selection::Shared && is_vm_only(test));
        for (turn, guest) in guests.iter_mut().enumerate() {
            let share = dealt.iter().skip(turn).step_by(kernels.len());
            let tests: Vec<_> = common.iter().chain(share).collect();
            if !tests.is_empty() {
                let mut job = suite.command();
                // A guest that is stopped would take captured failures with it.
                job.args(["--no-capture", "--include-ignored", "--exact"]).args(tests);
                job.envs(variable.clone());
                guest.jobs.push(job);
            }
        }
    }
    guests.retain(|guest| !guest.jobs.is_empty());
    Ok(guests)
}

/// Runs the guests side by side. Returns each one's kernel and result.
pub fn boot<'a>(guests: &[Guest<'a>], limit: Duration) -> Result<Vec<(&'a str, Result<()>)>> {
    ensure!(env::consts::ARCH == "x86_64", "guests run this machine's programs, on x86-64 only");
    setup::ensure(&[Need::Vm])?;
    let kernels: Vec<_> =
        guests.iter().map(|guest| Kernel::get(guest.kernel)).collect::<Result<_>>()?;
    let run = |Guest { kernel: name, jobs }: &Guest, kernel: &Kernel| {
        let scratch = tempfile::tempdir()?;
        let initramfs = initramfs::build(kernel, jobs, scratch.path())?;
        qemu::boot(name, kernel, &initramfs, scratch.path(), limit)
            .with_context(|| format!("on Linux {name}"))
    };
    step("Running in virtual machines", || {
        thread::scope(|scope| {
            let threads: Vec<_> = (guests.iter().zip(&kernels))
                .map(|(guest, kernel)| (guest.kernel, scope.spawn(move || run(guest, kernel))))
                .collect();
            (threads.into_iter())
                .map(|(name, it)| Ok((name, it.join().ok().context("a guest's thread panicked")?)))
                .collect()
        })
    })
}
