//! The agent of an earlier revision, to upgrade from.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{
    build::{AGENT, Build},
    cargo, host,
    process::{Run, command},
};

/// The test that needs it.
pub const TEST: &str = "faults::an_earlier_revision_upgrades_and_rolls_back";
/// Tells the test where it is.
pub const VARIABLE: &str = "LAB_EARLIER_AGENT";

pub fn agent(revision: &str) -> Result<PathBuf> {
    let folder = cargo::target_dir()?.join("earlier");
    let (archive, source) = (folder.join("source.tar"), folder.join("source"));
    if source.exists() {
        fs::remove_dir_all(&source)?;
    }
    fs::create_dir_all(&source)?;
    let mut git = command("git");
    git.current_dir(host::workspace()).args(["archive", "--output"]).arg(&archive);
    git.args(["--end-of-options", revision]).run().with_context(|| {
        format!("cannot export {revision:?}; name a commit or tag that this clone has")
    })?;
    // With their commit's time, files would look older than the last revision's build.
    command("tar")
        .args(["--extract", "--touch", "--file"])
        .arg(&archive)
        .current_dir(&source)
        .run()?;

    let manifest = format!("--manifest-path={}", source.join("Cargo.toml").display());
    let target = format!("--target-dir={}", folder.join("target").display());
    let title = format!("Building the agent of {revision}");
    Ok(Build::new(&title, &["--package", AGENT, &manifest, &target])?.program(AGENT)?.into())
}
