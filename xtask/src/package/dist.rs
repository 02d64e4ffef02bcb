//! The release tarball: the agent, its image, the manual, and the files that the manual refers to.

use std::fs;

use anyhow::Result;

use super::{
    Agent, LICENCES, NAME, VERSION,
    archive::{Archive, DATA, PROGRAM},
    image,
};
use crate::{
    arch::Arch,
    build::AGENT,
    host,
    process::{Run, command},
};

/// Under this name the agent is a plugin of kubectl.
const PLUGIN: &str = "kubectl-ebpf_proxy";
const MANUAL: [&str; 6] =
    ["CHANGELOG.md", "README.md", "SECURITY.md", "deploy", "docs", "examples"];

pub fn name(arch: Arch) -> String {
    format!("{NAME}-{VERSION}-{}-linux", arch.machine())
}

/// `level` is an option of gzip.
pub fn build(agent: &Agent, image: &[u8], level: &str) -> Result<Vec<u8>> {
    let top = name(agent.arch);
    let mut archive = Archive::new();
    archive.copy(format!("{top}/{AGENT}"), PROGRAM, &agent.path)?;
    archive.link(&format!("{top}/{PLUGIN}"), AGENT)?;
    archive.add(format!("{top}/{}", image::file_name()), DATA, image)?;
    for path in LICENCES.into_iter().chain(MANUAL) {
        archive.copy(format!("{top}/{path}"), DATA, &host::workspace().join(path))?;
    }
    let scratch = tempfile::tempdir()?;
    fs::write(scratch.path().join("tar"), archive.finish()?)?;
    command("gzip").args([level, "--no-name", "tar"]).current_dir(&scratch).run()?;
    Ok(fs::read(scratch.path().join("tar.gz"))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tarball_holds_all_that_an_installation_needs() {
        let (agent, folder) = (Agent::at("/bin/sh".into()).unwrap(), tempfile::tempdir().unwrap());
        fs::write(folder.path().join("dist.tar.gz"), build(&agent, b"image", "--fast").unwrap())
            .unwrap();
        command("tar").args(["-xzf", "dist.tar.gz"]).current_dir(&folder).run().unwrap();

        let read =
            |path: &str| fs::read(folder.path().join(name(agent.arch)).join(path)).expect(path);
        assert!(read(AGENT) == fs::read(&agent.path).unwrap() && read(PLUGIN) == read(AGENT));
        assert!(read(&image::file_name()) == b"image");
        for path in [
            "SECURITY.md",
            "docs/install.md",
            "deploy/chart/Chart.yaml",
            "deploy/systemd/kube-ebpf-proxy.service",
            "deploy/monitoring/alerts.yaml",
            "examples/web.yaml",
        ] {
            assert!(!read(path).is_empty(), "{path}");
        }
    }
}
