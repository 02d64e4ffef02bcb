//! The agents of earlier revisions, which the upgrade tests start from.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use crate::{
    build::{AGENT, Build},
    cargo, host,
    process::{Run, command},
    suite::Suite,
};

/// The commit of every release. The latest is first, since it shares most with today's build.
const RELEASES: [&str; 2] =
    ["b57923d4db84a2413b0b8d1ca8bbb445b5086615", "d06fc4e50937c321bdfdcd109fc3fc62b71ae769"];
/// Tells the tests where the agents are, as a list like `PATH`.
const VARIABLE: &str = "LAB_EARLIER_AGENTS";
/// The tests that need them.
const MODULE: &str = "upgrade::";

/// The variable that names the agent of `revision`, or else those of all releases. It is `None`,
/// and nothing is built, if the harness's `args` select no upgrade test.
pub fn variable(
    suites: &[Suite],
    args: &[String],
    revision: Option<&str>,
) -> Result<Option<(&'static str, OsString)>> {
    let tests = suites.iter().map(|suite| suite.list(args)).collect::<Result<Vec<_>>>()?;
    if !tests.iter().flatten().any(|test| test.starts_with(MODULE)) {
        return Ok(None);
    }
    let revisions = revision.map_or(RELEASES.into(), |revision| vec![revision]);
    let agents = revisions.into_iter().map(agent).collect::<Result<Vec<_>>>()?;
    Ok(Some((VARIABLE, env::join_paths(agents)?)))
}

/// Each commit is built once, for all checkouts.
fn agent(revision: &str) -> Result<PathBuf> {
    let commit = resolve(revision)?;
    let folder = host::cache("earlier").join(&commit);
    let cached = folder.join(AGENT);
    if !cached.exists() {
        let staging = host::staging()?;
        let staged = staging.path().join(AGENT);
        fs::copy(build(&commit)?, &staged)?;
        fs::create_dir_all(folder)?;
        fs::rename(staged, &cached)?;
    }
    Ok(cached)
}

fn resolve(revision: &str) -> Result<String> {
    let name = format!("{revision}^{{commit}}");
    match git(&["rev-parse", "--quiet", "--verify", "--end-of-options", &name]) {
        Ok(commit) => Ok(commit),
        Err(_) if is_shallow()? => bail!(
            "the upgrade tests build {revision}, which this shallow clone lacks; \
             run `git fetch --unshallow`"
        ),
        Err(_) => bail!("this clone has no commit or tag {revision:?} to upgrade from"),
    }
}

fn is_shallow() -> Result<bool> {
    let answer = git(&["rev-parse", "--is-shallow-repository"]);
    Ok(answer.context("the upgrade tests need a git clone, to build earlier releases")? == "true")
}

fn git(args: &[&str]) -> Result<String> {
    Ok(command("git").current_dir(host::workspace()).args(args).read()?.trim().into())
}

fn build(commit: &str) -> Result<PathBuf> {
    let folder = cargo::target_dir()?.join("earlier");
    let source = folder.join("source");
    export(commit, &source)?;
    let manifest = format!("--manifest-path={}", source.join("Cargo.toml").display());
    let target = folder.join("target");
    if !target.exists() {
        seed(&target)?;
    }
    let target = format!("--target-dir={}", target.display());
    let title = format!("Building the agent of {commit:.7}");
    // With the features that the tests give to dependencies, which the seed has.
    let args = ["--workspace", "--bin", AGENT, "--examples", &manifest, &target];
    Ok(Build::new(&title, &args)?.program(AGENT)?.into())
}

/// Most dependencies are today's, and so is `core` for BPF. A copy, since cargo would take one
/// revision's crates for the other's.
fn seed(target: &Path) -> Result<()> {
    const PARTS: [&str; 4] = ["debug/.fingerprint", "debug/build", "debug/deps", "ebpf"];
    fs::create_dir_all(target)?;
    command("cp")
        .args(["--archive", "--parents", "--reflink=auto"])
        .args(PARTS)
        .arg(target)
        .current_dir(cargo::target_dir()?)
        .run()
}

fn export(commit: &str, source: &Path) -> Result<()> {
    if source.exists() {
        fs::remove_dir_all(source)?;
    }
    fs::create_dir_all(source)?;
    let archive = source.with_extension("tar");
    git(&["archive", &format!("--output={}", archive.display()), commit])?;
    // With their commit's time, files would look older than the last revision's build.
    command("tar").args(["--extract", "--touch", "--file"]).arg(&archive).current_dir(source).run()
}
