//! The release tarball: the agent, the manual, and the files that the manual refers to.

use std::{env, fs, path::Path};

use anyhow::Result;

use super::{
    LICENCES, NAME, VERSION,
    archive::{Archive, DATA, PROGRAM},
};
use crate::{
    build::AGENT,
    host,
    process::{Run, command},
};

const MANUAL: [&str; 4] = ["README.md", "deploy", "docs", "examples"];

pub fn name() -> String {
    format!("{NAME}-{VERSION}-{}-linux", env::consts::ARCH)
}

pub fn build(agent: &Path) -> Result<Vec<u8>> {
    let top = name();
    let mut archive = Archive::new();
    archive.copy(format!("{top}/{AGENT}"), PROGRAM, agent)?;
    for path in LICENCES.into_iter().chain(MANUAL) {
        archive.copy(format!("{top}/{path}"), DATA, &host::workspace().join(path))?;
    }
    let scratch = tempfile::tempdir()?;
    fs::write(scratch.path().join("tar"), archive.finish()?)?;
    command("gzip").args(["--best", "--no-name", "tar"]).current_dir(&scratch).run()?;
    Ok(fs::read(scratch.path().join("tar.gz"))?)
}
