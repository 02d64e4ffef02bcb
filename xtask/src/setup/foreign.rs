//! Debian's packages for another processor. The machine's own package lists stay as they are.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use super::debian;
use crate::{
    arch::Arch,
    host,
    process::{Run, command, step},
};

/// What the core set runs on a lab's hosts.
const USERLAND: [&str; 19] = [
    "base-files",
    "bpftool",
    "busybox-static",
    "conntrack",
    "coreutils",
    "dash",
    "ethtool",
    "findutils",
    "grep",
    "iproute2",
    "iptables",
    "kmod",
    "mount",
    "netbase",
    "nftables",
    "sed",
    "tar",
    "util-linux",
    "wireguard-tools",
];

fn folder(arch: Arch) -> PathBuf {
    host::cache(&format!("debian-{arch}"))
}

/// Points one of apt's tools at that processor's lists, with nothing installed.
pub fn apt(tool: &str, arch: Arch) -> Command {
    let mut apt = command(tool);
    let lists = folder(arch).join("lists");
    for option in [
        format!("APT::Architecture={arch}"),
        format!("APT::Architectures={arch}"),
        format!("Dir::State::Lists={}", lists.display()),
        "Dir::State::status=/dev/null".into(),
        "Dir::Cache::pkgcache=".into(),
        "Dir::Cache::srcpkgcache=".into(),
        "APT::Sandbox::User=root".into(),
    ] {
        apt.args(["--option", &option]);
    }
    apt
}

pub fn refresh_lists(arch: Arch) -> Result<()> {
    fs::create_dir_all(folder(arch).join("lists/partial"))?;
    step(format!("Fetching Debian's lists for {arch}"), || {
        apt("apt-get", arch).args(["update", "-q"]).run()
    })
}

/// The root file system of a guest.
pub fn userland(arch: Arch) -> Result<PathBuf> {
    let root = folder(arch).join("root");
    if !root.exists() {
        refresh_lists(arch)?;
        let staging = host::staging()?;
        let tree = staging.path().join("tree");
        step(format!("Unpacking Debian's tools for {arch} into {}", root.display()), || {
            unpack(arch, &tree)
        })?;
        fs::rename(tree, &root)?;
    }
    Ok(root)
}

fn unpack(arch: Arch, tree: &Path) -> Result<()> {
    let packages = debian::planned(apt("apt-get", arch), &USERLAND)?;
    debian::extract(apt("apt-get", arch), &packages, tree)
}
