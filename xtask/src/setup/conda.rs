//! Packages from conda-forge.

use std::path::Path;

use anyhow::{Context, Result};

use crate::{
    host,
    process::{Run, command, step},
};

pub fn install(prefix: &Path, packages: &[&str]) -> Result<()> {
    run(prefix, packages, &[])
}

pub fn install_alone(prefix: &Path, package: &str) -> Result<()> {
    run(prefix, &[package], &["--no-deps"])
}

fn run(prefix: &Path, packages: &[&str], options: &[&str]) -> Result<()> {
    let names = packages.join(", ");
    let micromamba = host::find("micromamba").with_context(|| {
        format!("missing: {names}. Install them yourself, or install micromamba to have it done")
    })?;
    step(format!("Installing {names} from conda-forge into {}", prefix.display()), || {
        command(micromamba)
            .arg(if prefix.join("conda-meta").exists() { "install" } else { "create" })
            .args(["--yes", "--override-channels", "--channel=conda-forge", "--prefix"])
            .arg(prefix)
            .args(options)
            .args(packages)
            .run()
    })
}
