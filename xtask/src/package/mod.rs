//! What is shipped: the container image and the release tarball.

mod archive;
mod dist;
mod image;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{build::release_agent, cargo, process::step};

const NAME: &str = "kube-ebpf-proxy";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENCES: [&str; 3] = ["LICENSE-APACHE", "LICENSE-GPL2", "LICENSE-MIT"];

#[derive(clap::Args)]
pub struct Options {
    /// Pack this agent instead of building the release one
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,

    /// Where to write the archive [default: a file in target/dist]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn image(options: Options) -> Result<()> {
    pack(options, &image::file_name(), image::build)
}

pub fn dist(options: Options) -> Result<()> {
    pack(options, &format!("{}.tar.gz", dist::name()), dist::build)
}

fn pack(options: Options, file_name: &str, build: fn(&Path) -> Result<Vec<u8>>) -> Result<()> {
    let agent = options.binary.map_or_else(release_agent, Ok)?;
    let program = fs::read(&agent).with_context(|| format!("cannot read {}", agent.display()))?;
    ensure!(program.starts_with(b"\x7fELF"), "{} is not a Linux program", agent.display());
    let output = match options.output {
        Some(output) => output,
        None => cargo::target_dir()?.join("dist").join(file_name),
    };
    let archive = step(format!("Packing {}", agent.display()), || build(&agent))?;
    (output.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(&output, archive))
        .with_context(|| format!("cannot write {}", output.display()))?;
    println!("{}", output.display());
    Ok(())
}
