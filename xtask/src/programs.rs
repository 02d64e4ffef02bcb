//! The demo, the benchmark, the soak and the load suite, which are programs of the `tests` crate.

use std::{env, ffi::OsString, fs, path};

use anyhow::Result;

use crate::{
    build::{self, AGENT, Build, KILL_POINTS},
    host,
    process::{Run, command},
    setup::{self, Need},
    suite::lab_command,
};

pub fn demo() -> Result<()> {
    setup::ensure(&[Need::Build, Need::Lab])?;
    // Asking for examples brings in the features that the tests give to dependencies, which then
    // are compiled once for both.
    let targets = ["--workspace", "--bin=demo", "--bin", AGENT, "--examples"];
    let build = Build::new("Building the agent and the demo", &targets)?;
    lab_command(build.program("demo")?, build.program(AGENT)?).run_as_root()
}

pub fn bench(args: &[OsString]) -> Result<()> {
    // Made by the caller, who can then remove the files that root writes into it.
    fs::create_dir_all(host::workspace().join("target/bench"))?;
    run_optimized("bench", "Building the benchmark", (&[Need::Bench], &[]), args)
}

pub fn soak(args: &[OsString]) -> Result<()> {
    run_optimized("soak", "Building the soak", (&[], &[KILL_POINTS]), args)
}

pub fn loads(args: &[OsString]) -> Result<()> {
    run_optimized("loads", "Building the load suite", (&[], &[]), args)
}

/// Runs a release build against `$PROXY_AGENT`, or else the release agent.
fn run_optimized(
    name: &str,
    title: &str,
    (needs, agent_features): (&[Need], &[&str]),
    args: &[OsString],
) -> Result<()> {
    let build = Build::new(title, &["--release", "--package=tests", "--bin", name])?;
    let program = build.program(name)?;
    if args.iter().any(|arg| arg == "--help" || arg == "-h") {
        return command(program).args(args).run();
    }
    setup::ensure(&[&[Need::Lab, Need::Cluster], needs].concat())?;
    let agent = match env::var_os("PROXY_AGENT") {
        Some(other) => path::absolute(other)?,
        None => build::release_agent(agent_features)?,
    };
    lab_command(program, &agent).args(args).current_dir(host::workspace()).run_as_root()
}
