//! Packages from Debian.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, ensure};

use super::foreign;
use crate::{
    arch::Arch,
    host,
    process::{Run, command, step},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Install,
    /// Into the cache: for a package that would start a service or displace another package.
    Unpack,
}

pub fn get(packages: &[&str], method: Method) -> Result<()> {
    let names = packages.join(", ");
    refresh_lists(&names)?;
    let root = host::cache("debian");
    match method {
        Method::Install => step(format!("Installing Debian's {names}"), || {
            install(command("apt-get")).args(["--yes", "--no-remove"]).args(packages).run_as_root()
        }),
        Method::Unpack => {
            step(format!("Unpacking Debian's {names} into {}", root.display()), || {
                unpack(packages, &root)
            })
        }
    }
}

/// Makes `root` a tree with only `etc` and `usr`, unless it exists.
pub fn unpack_apart(package: &str, root: &Path) -> Result<()> {
    if root.exists() {
        return Ok(());
    }
    refresh_lists(package)?;
    step(format!("Unpacking Debian's {package} into {}", root.display()), || {
        let staging = host::staging()?;
        let tree = staging.path().join("tree");
        unpack(&[package], &tree)?;
        // On an installed system these are links into `usr`.
        for folder in ["bin", "lib", "sbin"].into_iter().filter(|it| tree.join(it).exists()) {
            command("cp")
                .args(["--archive", "--link", "--force", folder, "usr"])
                .current_dir(&tree)
                .run()?;
        }
        fs::create_dir_all(root.parent().unwrap_or(root))?;
        Ok(fs::rename(tree, root)?)
    })
}

fn unpack(packages: &[&str], root: &Path) -> Result<()> {
    extract(command("apt-get"), &planned(command("apt-get"), packages)?, root)
}

pub(super) fn extract(apt: Command, packages: &[String], root: &Path) -> Result<()> {
    let staging = host::staging()?;
    let files = fetch(apt, packages, staging.path())?;
    files.iter().try_for_each(|file| command("dpkg-deb").arg("--extract").arg(file).arg(root).run())
}

/// Where the libraries of unpacked programs are.
pub fn library_path() -> String {
    let folder = |lib| host::cache(&format!("debian/{lib}/{}-linux-gnu", std::env::consts::ARCH));
    format!("{}:{}", folder("usr/lib").display(), folder("lib").display())
}

fn apt(tool: &str, arch: Arch) -> Command {
    if arch.is_foreign() { foreign::apt(tool, arch) } else { command(tool) }
}

/// The names of the packages that match a regular expression.
pub fn search(arch: Arch, pattern: &str, wanted: &str) -> Result<Vec<String>> {
    if arch.is_foreign() { foreign::refresh_lists(arch) } else { refresh_lists(wanted) }?;
    let found = apt("apt-cache", arch).args(["search", "--names-only", pattern]).read()?;
    Ok(found.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect())
}

/// Fetches package files into an empty folder.
pub fn download(arch: Arch, packages: &[String], folder: &Path) -> Result<Vec<PathBuf>> {
    fetch(apt("apt-get", arch), packages, folder)
}

fn fetch(mut apt: Command, packages: &[String], folder: &Path) -> Result<Vec<PathBuf>> {
    // The folder is private, so apt's own user could not write to it.
    let options = ["download", "--option=APT::Sandbox::User=root"];
    apt.args(options).args(packages).current_dir(folder).run()?;
    fs::read_dir(folder)?.map(|file| Ok(file?.path())).collect()
}

/// These packages, and those that they need and apt does not know as installed.
pub(super) fn planned(apt: Command, packages: &[&str]) -> Result<Vec<String>> {
    let plan = install(apt).args(["--simulate", "--reinstall"]).args(packages).read()?;
    let names = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    Ok(names.map(String::from).collect())
}

fn install(mut apt: Command) -> Command {
    apt.args(["install", "--no-install-recommends", "--option=DPkg::Lock::Timeout=300"]);
    apt.env("DEBIAN_FRONTEND", "noninteractive");
    apt
}

fn refresh_lists(wanted: &str) -> Result<()> {
    static FRESH: AtomicBool = AtomicBool::new(false);
    ensure!(
        host::find("apt-get").is_some(),
        "missing: {wanted} (by Debian's names). There is no apt-get here, so install them yourself"
    );
    if FRESH.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    step("Updating the package lists", || command("apt-get").args(["update", "-q"]).run_as_root())
        .with_context(|| format!("cannot get {wanted}"))
}
