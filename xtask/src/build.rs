//! Compiling the workspace.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    arch::Arch,
    cargo::cargo,
    process::{Run, step},
    setup::{self, Need},
};

pub const AGENT: &str = "proxy-agent";
/// Only the tests and the soak build the agent with this.
pub const KILL_POINTS: &str = "--features=proxy-agent/kill-points";

/// A program that cargo has built.
pub struct Executable {
    /// The name of its cargo target.
    pub name: String,
    pub path: PathBuf,
    pub package_dir: PathBuf,
    pub is_test: bool,
}

pub struct Build(pub Vec<Executable>);

impl Build {
    pub fn new(title: &str, args: &[&str]) -> Result<Self> {
        Self::with(title, &mut cargo(), args)
    }

    /// Programs that need no library, and so run on any distribution.
    pub fn standalone(title: &str, arch: Arch, args: &[&str]) -> Result<Self> {
        let (mut cargo, target) = (cargo(), arch.target());
        let setting =
            |name| format!("CARGO_TARGET_{}_{name}", target.to_uppercase().replace('-', "_"));
        cargo.env(setting("RUSTFLAGS"), "-Ctarget-feature=+crt-static");
        if arch.is_foreign() {
            setup::toolchain::ensure_cross(arch)?;
            cargo.env(setting("LINKER"), arch.compiler());
        }
        Self::with(
            &format!("{title} for {arch}"),
            &mut cargo,
            &[args, &["--target", &target]].concat(),
        )
    }

    pub fn with(title: &str, cargo: &mut Command, args: &[&str]) -> Result<Self> {
        setup::ensure(&[Need::Build])?;
        let messages = step(title, || {
            cargo.args(["build", "--message-format=json-render-diagnostics"]).args(args).read()
        })?;
        Ok(Self(messages.lines().filter_map(executable).collect()))
    }

    /// All programs and tests at once, so that their dependencies are compiled only once.
    pub fn everything() -> Result<Self> {
        Self::new(
            "Building the agent and the tests",
            &["--workspace", "--all-targets", KILL_POINTS],
        )
    }

    pub fn program(&self, name: &str) -> Result<&Path> {
        let found = self.0.iter().find(|program| program.name == name && !program.is_test);
        Ok(&found.with_context(|| format!("cargo did not build {name}"))?.path)
    }
}

fn executable(message: &str) -> Option<Executable> {
    let message: Value = serde_json::from_str(message).ok()?;
    Some(Executable {
        name: message["target"]["name"].as_str()?.into(),
        path: message["executable"].as_str()?.into(),
        package_dir: Path::new(message["manifest_path"].as_str()?).parent()?.into(),
        is_test: message["profile"]["test"].as_bool()?,
    })
}

pub fn release_agent(features: &[&str]) -> Result<PathBuf> {
    let args = [&["--release", "--package", AGENT], features].concat();
    let build = Build::new("Building the release agent", &args)?;
    Ok(build.program(AGENT)?.into())
}

pub fn shipped_agent(arch: Arch) -> Result<PathBuf> {
    let build =
        Build::standalone("Building the static agent", arch, &["--release", "--package", AGENT])?;
    Ok(build.program(AGENT)?.into())
}
