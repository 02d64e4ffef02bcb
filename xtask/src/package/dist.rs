//! The release tarball: the agent, its image, the manual, and the files that the manual refers to.

use std::{env, fs, path::Path};

use anyhow::Result;

use super::{
    LICENCES, NAME, VERSION,
    archive::{Archive, DATA, PROGRAM},
    image,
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
    archive.add(format!("{top}/{}", image::file_name()), DATA, &image::build(agent)?)?;
    for path in LICENCES.into_iter().chain(MANUAL) {
        archive.copy(format!("{top}/{path}"), DATA, &host::workspace().join(path))?;
    }
    let scratch = tempfile::tempdir()?;
    fs::write(scratch.path().join("tar"), archive.finish()?)?;
    command("gzip").args(["--best", "--no-name", "tar"]).current_dir(&scratch).run()?;
    Ok(fs::read(scratch.path().join("tar.gz"))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tarball_holds_all_that_an_installation_needs() {
        let (program, folder) = (Path::new("/bin/sh"), tempfile::tempdir().unwrap());
        fs::write(folder.path().join("dist.tar.gz"), build(program).unwrap()).unwrap();
        command("tar").args(["-xzf", "dist.tar.gz"]).current_dir(&folder).run().unwrap();

        let read = |path: &str| fs::read(folder.path().join(name()).join(path)).expect(path);
        assert!(read(AGENT) == fs::read(program).unwrap());
        assert!(read(&image::file_name()) == image::build(program).unwrap());
        for path in ["docs/install.md", "deploy/chart/Chart.yaml", "examples/web.yaml"] {
            assert!(!read(path).is_empty(), "{path}");
        }
    }
}
