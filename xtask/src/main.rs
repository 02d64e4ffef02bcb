//! The project's commands: `cargo xtask --help`.

mod arch;
mod build;
mod cargo;
mod earlier;
mod host;
#[cfg(test)]
mod layers;
mod lint;
mod matrix;
mod package;
mod panics;
mod process;
mod programs;
mod setup;
mod suite;
mod test;
mod vm;

use std::{ffi::OsString, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use crate::setup::Need;

/// Builds, tests and packages kube-ebpf-proxy. Each command first installs what it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the tools that building and testing need
    Setup {
        /// Only the tools for these jobs [default: all]
        #[arg(value_enum)]
        needs: Vec<Need>,
    },
    /// Build target/release/proxy-agent
    Build,
    /// Show the agent at work in throwaway namespaces, without Kubernetes
    Demo,
    /// Check formatting, and run clippy on all code
    Lint,
    /// Run the unit tests, the integration tests, and the quick set on older kernels
    Test(test::Options),
    /// Run integration tests, or any command, on other kernels under QEMU
    Vm(vm::Options),
    /// Measure the agent beside kube-proxy and no proxy
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run every kind of fault at random under load, and count what is lost
    #[command(disable_help_flag = true)]
    Soak {
        #[arg(allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Put the agent and kube-proxy under the same heavy loads, and compare what fails
    #[command(disable_help_flag = true)]
    Loads {
        #[arg(allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Build one container image for amd64 and arm64, for `ctr images import` or `docker load`
    Image(package::Options),
    /// Build the release tarballs
    Dist(package::Options),
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Setup { needs } => setup::run(&needs),
        Task::Build => {
            println!("{}", build::release_agent(&[])?.display());
            Ok(())
        }
        Task::Demo => programs::demo(),
        Task::Bench { args } => programs::bench(&args),
        Task::Soak { args } => programs::soak(&args),
        Task::Loads { args } => programs::loads(&args),
        Task::Lint => lint::run(),
        Task::Test(options) => test::run(&options),
        Task::Vm(options) => vm::run(&options),
        Task::Image(options) => package::image(options),
        Task::Dist(options) => package::dist(options),
    }
}
