//! `cargo xtask vm`: this machine's files and programs, on another kernel. A guest with another
//! processor gets Debian's programs for that.

mod initramfs;
mod kernel;
mod qemu;

use std::{env, ffi::OsString, process::Command, thread, time::Duration};

use anyhow::{Context, Result, ensure};

pub use self::kernel::Kernel;
use crate::{
    arch::Arch,
    build::{Build, KILL_POINTS},
    earlier,
    matrix::is_in_guests_share,
    process::{command, step},
    setup::{self, Need},
    suite::{Suite, Version, is_vm_only, needs_lockdown},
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

    /// The guest's processor. Another than this machine's runs the core set, unless filters say more
    #[arg(long, value_enum, default_value_t = Arch::of_host())]
    arch: Arch,

    /// Stop a guest after this long
    #[arg(long, value_name = "MINUTES", default_value_t = 120)]
    timeout: u32,

    /// Run this as the guest's root instead of tests. What it writes is discarded
    #[arg(last = true, conflicts_with_all = ["filters", "all"])]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Selection {
    /// A part of the quick set, shared out by [`is_in_guests_share`].
    Shared,
    Quick,
    /// What needs only the agent and a few of Debian's tools.
    Core,
    All,
}

/// A kernel's name, and the commands to run on it.
pub struct Guest<'a> {
    kernel: &'a str,
    jobs: Vec<Command>,
}

impl Guest<'_> {
    /// For all later jobs: a kernel never leaves lockdown.
    fn lock_down(&mut self) {
        const SCRIPT: &str = "mount -t securityfs security /sys/kernel/security
            echo confidentiality > /sys/kernel/security/lockdown";
        let mut job = command("sh");
        job.args(["-ec", SCRIPT]);
        self.jobs.push(job);
    }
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
        if options.arch.is_foreign() {
            let targets = [
                "--package=tests",
                "--package=proxy-agent",
                "--bin=proxy-agent",
                "--test=*",
                KILL_POINTS,
            ];
            let foreign =
                Build::standalone("Building the agent and the tests", options.arch, &targets)?;
            let suites =
                suites.into_iter().filter_map(|suite| suite.built_as(&foreign)).collect::<Vec<_>>();
            let selection = if quick { Selection::Core } else { selection };
            for_tests(&options.kernels, &suites, &options.filters, selection, &None)?
        } else {
            let earlier_agents = earlier::variable(&suites, &options.filters, None)?;
            for_tests(&options.kernels, &suites, &options.filters, selection, &earlier_agents)?
        }
    };
    ensure!(!guests.is_empty(), "no integration test matches {:?}", options.filters);
    let limit = Duration::from_secs(60) * options.timeout;
    boot(&guests, options.arch, limit)?.into_iter().try_for_each(|(_, result)| result)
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
    let mut last_jobs: Vec<_> = kernels.iter().map(|_| Vec::new()).collect();
    for suite in suites.iter().filter(|suite| suite.needs_root()) {
        let ignored = suite.list(&["--ignored".into()])?;
        let mut tests = suite.list(filters)?;
        tests.retain(|test| is_vm_only(test) || !ignored.contains(test));
        tests.retain(|test| match set {
            Selection::Shared | Selection::Quick => suite.is_quick(test),
            Selection::Core => suite.is_core(test),
            Selection::All => true,
        });
        let job = |tests: Vec<&String>| {
            let mut job = suite.command();
            // A guest that is stopped would take captured failures with it.
            job.args(["--no-capture", "--include-ignored", "--exact"]).args(&tests);
            job.envs(variable.clone());
            (!tests.is_empty()).then_some(job)
        };
        for (turn, guest) in guests.iter_mut().enumerate() {
            let is_its = |test: &&String| {
                set != Selection::Shared || is_in_guests_share(suite.name(), test, turn == 0)
            };
            let can_run =
                |test: &&String| Version::parse(guest.kernel).is_none_or(|it| it.can_run(test));
            let its = tests.iter().filter(is_its).filter(can_run);
            let (last, first) = its.partition(|test| needs_lockdown(test));
            guest.jobs.extend(job(first));
            last_jobs[turn].extend(job(last));
        }
    }
    for (guest, jobs) in guests.iter_mut().zip(last_jobs).filter(|(_, jobs)| !jobs.is_empty()) {
        guest.lock_down();
        guest.jobs.extend(jobs);
    }
    guests.retain(|guest| !guest.jobs.is_empty());
    Ok(guests)
}

/// Runs the guests side by side. Returns each one's kernel and result.
pub fn boot<'a>(
    guests: &[Guest<'a>],
    arch: Arch,
    limit: Duration,
) -> Result<Vec<(&'a str, Result<()>)>> {
    setup::ensure(&[Need::Vm])?;
    let emulator = &setup::qemu(arch)?;
    let userland = arch.is_foreign().then(|| setup::foreign::userland(arch)).transpose()?;
    let kernels: Vec<_> =
        guests.iter().map(|guest| Kernel::get(guest.kernel, arch)).collect::<Result<_>>()?;
    let run = |Guest { kernel: name, jobs }: &Guest, kernel: &Kernel| {
        let scratch = tempfile::tempdir()?;
        let initramfs = initramfs::build(kernel, userland.as_deref(), jobs, scratch.path())?;
        qemu::boot(name, (emulator, arch), kernel, &initramfs, limit)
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
