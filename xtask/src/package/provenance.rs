//! What lets others check a release: its bill of materials, and the checksums of its files.

use std::{fs, path::Path};

use anyhow::Result;

use super::{NAME, VERSION};
use crate::{
    cargo::cargo,
    host,
    process::{Run, command},
    setup::{self, Need},
};

const CHECKSUMS: &str = "SHA256SUMS";

/// `files` are in `folder`, and get their companions there.
pub fn write(folder: &Path, files: &[String]) -> Result<()> {
    setup::ensure(&[Need::Dist])?;
    let (scratch, sbom) = (tempfile::tempdir()?, format!("{NAME}-{VERSION}.cdx.json"));
    fs::write(scratch.path().join("Cargo.lock"), shipped_packages()?)?;
    let listing = command("syft")
        .args(["scan", "dir:.", "--quiet", "--output=cyclonedx-json", "--select-catalogers=-file"])
        .args(["--source-name", NAME, "--source-version", VERSION])
        .env("SYFT_CHECK_FOR_APP_UPDATE", "false")
        .current_dir(&scratch)
        .read()?;
    fs::write(folder.join(&sbom), listing)?;
    let sums = command("sha256sum").args(files).arg(&sbom).current_dir(folder).read()?;
    fs::write(folder.join(CHECKSUMS), format!("{}\n", sums.trim_end()))?;
    [&sbom, CHECKSUMS].iter().for_each(|name| println!("{}", folder.join(name).display()));
    Ok(())
}

/// `Cargo.lock` without the packages that only build or test the agent and its programs.
fn shipped_packages() -> Result<String> {
    let tree = cargo()
        .args([
            "tree",
            "--package=proxy-agent",
            "--package=proxy-ebpf",
            "--edges=normal,no-proc-macro",
        ])
        .args(["--prefix=none", "--format={p}"])
        .read()?;
    let entry = |line: &str| {
        let (name, rest) = line.split_once(" v")?;
        Some(format!("\nname = \"{name}\"\nversion = \"{}\"\n", rest.split(' ').next()?))
    };
    let shipped = Vec::from_iter(tree.lines().filter_map(entry));
    let lock = fs::read_to_string(host::workspace().join("Cargo.lock"))?;
    let packages =
        lock.split("[[package]]").filter(|it| shipped.iter().any(|start| it.starts_with(start)));
    Ok(packages.fold("version = 4\n".into(), |text, package| text + "[[package]]" + package))
}

#[cfg(test)]
#[test]
fn the_bill_names_what_is_shipped_and_the_checksums_hold() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.tar.gz"), "a").unwrap();
    write(folder.path(), &["a.tar.gz".into()]).unwrap();
    let checked =
        command("sha256sum").args(["--check", CHECKSUMS]).current_dir(&folder).read().unwrap();
    assert_eq!(checked.matches(": OK").count(), 2);
    let sbom =
        fs::read_to_string(folder.path().join(format!("{NAME}-{VERSION}.cdx.json"))).unwrap();
    let has = |name| sbom.contains(&format!("\"pkg:cargo/{name}@"));
    assert_eq!(
        ["aya", "aya-ebpf", "rustls", "proptest", "ureq"].map(has),
        [true, true, true, false, false]
    );
}
