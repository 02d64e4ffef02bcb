//! The demo and the benchmark, which are programs of the `tests` crate.

use std::{env, ffi::OsString, fs, path};

use anyhow::Result;

use crate::{
    cargo::{self, AGENT, Build},
    host,
    process::{Run, command},
    setup::{self, Need},
    suite::lab_command,
};

pub fn demo() -> Result<()> {
    setup::ensure(&[Need::Build, Need::Lab])?;
    let build = Build::new("Building the agent and the demo", &["--workspace", "--bins"])?;
    lab_command(build.program("demo")?, build.program(AGENT)?).run_as_root()
}

pub fn bench(args: &[OsString]) -> Result<()> {
    let options = ["--release", "--package=tests", "--bin=bench"];
    let build = Build::new("Building the benchmark", &options)?;
    let bench = build.program("bench")?;
    if args.iter().any(|arg| arg == "--help" || arg == "-h") {
        return command(bench).args(args).run();
    }
    setup::ensure(&[Need::Lab, Need::Cluster])?;
    let agent = match env::var_os("PROXY_AGENT") {
        Some(other) => path::absolute(other)?,
        None => cargo::release_agent()?,
    };
    // Made by the caller, who can then remove the files that root writes into it.
    fs::create_dir_all(host::workspace().join("target/bench"))?;
    lab_command(bench, &agent).args(args).current_dir(host::workspace()).run_as_root()
}
