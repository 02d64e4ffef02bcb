//! Compiling and linting the workspace.

use std::{
    env::{self, consts::ARCH},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    host,
    process::{Run, command, step},
    setup::{self, Need},
};

pub const AGENT: &str = "proxy-agent";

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
        setup::ensure(&[Need::Build])?;
        let messages = step(title, || {
            cargo().args(["build", "--message-format=json-render-diagnostics"]).args(args).read()
        })?;
        Ok(Self(messages.lines().filter_map(executable).collect()))
    }

    /// All programs and tests at once, so that their dependencies are compiled only once.
    pub fn everything() -> Result<Self> {
        Self::new("Building the agent and the tests", &["--workspace", "--all-targets"])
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

pub fn release_agent() -> Result<PathBuf> {
    let build = Build::new("Building the release agent", &["--release", "--package", AGENT])?;
    Ok(build.program(AGENT)?.into())
}

pub fn target_dir() -> Result<PathBuf> {
    let metadata = cargo().args(["metadata", "--format-version=1", "--no-deps"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    Ok(metadata["target_directory"].as_str().context("cargo names no target folder")?.into())
}

pub fn lint() -> Result<()> {
    const DENY: [&str; 2] = ["--", "--deny=warnings"];
    step("Checking the formatting", || cargo().args(["fmt", "--all", "--check"]).run())?;
    setup::ensure(&[Need::Build])?;
    step("Linting the host's code", || {
        cargo().args(["clippy", "--workspace", "--all-targets"]).args(DENY).run()
    })?;
    step("Linting the kernel programs", || {
        cargo()
            .args(["clippy", "--package=proxy-ebpf", "--all-features", "--profile=bpf"])
            .args(["-Zbuild-std=core", "--target=bpfel-unknown-none", "--target-dir"])
            .arg(target_dir()?.join("ebpf"))
            .args(DENY)
            .env("RUSTC_BOOTSTRAP", "1")
            .env("RUSTFLAGS", format!("-Ctarget-cpu=v3 --cfg=bpf_target_arch=\"{ARCH}\""))
            .run()
    })
}

pub fn cargo() -> Command {
    let mut cargo = command(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(host::workspace());
    // `cargo run` describes xtask in these. Build scripts watch them, and would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}
