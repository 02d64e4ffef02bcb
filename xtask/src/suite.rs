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
        self.name() == "packets" || test.starts_with("core::")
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

/// A kernel's major and minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version([u32; 2]);

impl Version {
    /// From a release such as `6.1.0-18-amd64`.
    pub fn parse(release: &str) -> Option<Self> {
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().ok());
        Some(Self([numbers.next()??, numbers.next()??]))
    }

    /// Whether the kernel has what the test needs. One that it lacks is reported as skipped.
    pub fn can_run(self, test: &str) -> bool {
        let lacking = NEEDS.iter().find(|(part, _, since)| test.contains(part) && self < *since);
        let report = |(_, what, Self([major, minor])): &&(_, &str, _)| {
            eprintln!("skipping {test}, which needs {what} of Linux {major}.{minor}");
        };
        lacking.inspect(report).is_none()
    }
}

/// A part of some tests' names, what those tests need, and the first kernel that has it.
const NEEDS: [(&str, &str, Version); 2] = [
    ("_beside_tcx", "the TCX links", Version([6, 6])),
    ("checksum_complete::", "the test packets with a card's checksum", Version([6, 12])),
];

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_test_is_skipped_only_before_the_kernel_that_it_needs() {
        let runs_on = |release| Version::parse(release).unwrap().can_run("a::none_beside_tcx");
        assert_eq!(
            ["6.1.0-18-amd64", "6.6", "6.12", "7.0.1"].map(runs_on),
            [false, true, true, true]
        );
        assert_eq!(Version::parse("linux.deb"), None);
    }
}
