//! The test programs, and which of their tests run where.

use std::{path::Path, process::Command};

use anyhow::Result;

use crate::{
    build::{AGENT, Build, Executable},
    host,
    process::{Run, command},
};

/// One test program, and what it runs against.
pub struct Suite<'a> {
    program: &'a Executable,
    /// A build of it that runs on this machine, to list the tests.
    native: &'a Executable,
    agent: &'a Path,
    xtask: &'a Path,
}

impl<'a> Suite<'a> {
    /// The unit tests first.
    pub fn all(build: &'a Build) -> Result<Vec<Self>> {
        let (agent, xtask) = (build.program(AGENT)?, build.program("xtask")?);
        let programs = build.0.iter().filter(|program| program.is_test);
        let mut suites: Vec<_> =
            programs.map(|program| Self { program, native: program, agent, xtask }).collect();
        suites.sort_by_key(|suite| (suite.needs_root(), suite.name()));
        Ok(suites)
    }

    /// The same suite in a build for another processor, if that has it.
    pub fn built_as(self, build: &'a Build) -> Option<Self> {
        let program = build.0.iter().find(|it| it.is_test && it.name == self.name())?;
        Some(Self { program, agent: build.program(AGENT).ok()?, ..self })
    }

    pub fn name(&self) -> &'a str {
        &self.program.name
    }

    pub fn needs_root(&self) -> bool {
        self.program.package_dir.ends_with("tests")
    }

    /// Whether a test belongs to the set that every supported kernel must pass.
    pub fn is_quick(&self, test: &str) -> bool {
        self.is_core(test)
            || test.ends_with("_on_every_kernel")
            || (is_vm_only(test) && !test.contains("::slow_"))
    }

    pub fn is_core(&self, test: &str) -> bool {
        (self.name() == "packets" && !test.starts_with(NEEDS_LINUX_6_12))
            || test.starts_with("core::")
    }

    pub fn command(&self) -> Command {
        let mut test = lab_command(&self.program.path, self.agent);
        test.current_dir(&self.program.package_dir)
            .env("CARGO_MANIFEST_DIR", &self.program.package_dir)
            .env("XTASK", self.xtask);
        test
    }

    /// The names of the tests that the harness's arguments select.
    pub fn list(&self, args: &[String]) -> Result<Vec<String>> {
        let listing = command(&self.native.path).arg("--list").args(args).read()?;
        Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(Into::into).collect())
    }
}

/// Older kernels cannot make a test packet whose sum a network card has reported.
pub const NEEDS_LINUX_6_12: &str = "checksum_complete::";

/// Such a test needs modules that the host's kernel may lack, and so is marked as ignored.
pub fn is_vm_only(test: &str) -> bool {
    test.contains("vm_only::")
}

/// Such a test needs a guest in lockdown, which lasts until the guest ends.
pub fn needs_lockdown(test: &str) -> bool {
    test.ends_with("_under_lockdown")
}

/// A program that builds labs, told where the agent and the downloads are.
pub fn lab_command(program: &Path, agent: &Path) -> Command {
    let mut lab = command(program);
    lab.env("PROXY_AGENT", agent).env("XDG_CACHE_HOME", host::cache_home());
    lab
}
