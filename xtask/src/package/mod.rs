//! What is shipped: the container image and the release tarballs.

mod archive;
mod dist;
mod image;
mod provenance;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{arch::Arch, build::shipped_agent, cargo, process::step};

const NAME: &str = "kube-ebpf-proxy";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENCES: [&str; 4] = ["LICENSE-APACHE", "LICENSE-GPL2", "LICENSE-MIT", "NOTICE"];

#[derive(clap::Args)]
pub struct Options {
    /// Build only for these processors
    #[arg(long = "arch", value_name = "ARCH", value_enum, default_values_t = Arch::ALL)]
    arches: Vec<Arch>,

    /// Pack this agent instead of building the release ones
    #[arg(long, value_name = "FILE", conflicts_with = "arches")]
    binary: Option<PathBuf>,

    /// Where to write the image, or only this machine's tarball [default: files in target/dist]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

struct Agent {
    arch: Arch,
    path: PathBuf,
}

impl Agent {
    fn at(path: PathBuf) -> Result<Self> {
        let program = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let arch = Arch::of_program(&program);
        Ok(Self {
            arch: arch.with_context(|| {
                format!("{} is not a Linux program for amd64 or arm64", path.display())
            })?,
            path,
        })
    }
}

impl Options {
    /// This machine's comes first.
    fn agents(&self) -> Result<Vec<Agent>> {
        let mut arches =
            Vec::from_iter(Arch::ALL.into_iter().filter(|it| self.arches.contains(it)));
        arches.sort_by_key(|arch| arch.is_foreign());
        match &self.binary {
            Some(path) => Ok(vec![Agent::at(path.clone())?]),
            None => arches.into_iter().map(|arch| Agent::at(shipped_agent(arch)?)).collect(),
        }
    }

    fn write(&self, file_name: &str, archive: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
        let output = match &self.output {
            Some(output) => output.clone(),
            None => folder()?.join(file_name),
        };
        let archive = step(format!("Packing {file_name}"), archive)?;
        (output.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&output, archive))
            .with_context(|| format!("cannot write {}", output.display()))?;
        println!("{}", output.display());
        Ok(())
    }
}

pub fn image(options: Options) -> Result<()> {
    let agents = options.agents()?;
    options.write(&image::file_name(), || image::build(&agents))
}

pub fn dist(options: Options) -> Result<()> {
    let agents = options.agents()?;
    let image = image::build(&agents)?;
    // An agent that is given is most often a debug build, which is large and only for a test.
    let level = if options.binary.is_some() { "--fast" } else { "--best" };
    let mut tarballs = Vec::new();
    for agent in agents.iter().take(if options.output.is_some() { 1 } else { agents.len() }) {
        let name = format!("{}.tar.gz", dist::name(agent.arch));
        options.write(&name, || dist::build(agent, &image, level))?;
        tarballs.push(name);
    }
    if options.output.is_some() { Ok(()) } else { provenance::write(&folder()?, &tarballs) }
}

fn folder() -> Result<PathBuf> {
    Ok(cargo::target_dir()?.join("dist"))
}
