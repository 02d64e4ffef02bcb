//! Checks what the node must offer. Each error names its remedy.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    mount::{MsFlags, mount},
    sys::statfs::{BPF_FS_MAGIC, CGROUP2_SUPER_MAGIC, statfs},
};

pub const USUAL_BPFFS: &str = "/sys/fs/bpf";
const BPFFS_REMEDY: &str =
    "mount one with `mount -t bpf bpf /sys/fs/bpf`, and choose a --pin-dir on it";

pub fn privileges() -> Result<()> {
    const NEEDED: [(&str, u32); 2] = [("CAP_NET_ADMIN", 12), ("CAP_SYS_ADMIN", 21)];
    let status =
        fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status")?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective =
        effective.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    let missing: Vec<_> =
        NEEDED.iter().filter(|(_, bit)| effective >> bit & 1 == 0).map(|it| it.0).collect();
    ensure!(
        missing.is_empty(),
        "missing {}; run as root, or in a privileged container",
        missing.join(" and ")
    );
    Ok(())
}

/// The packet programs keep their locals for each processor, and spin on each other's locks. Both
/// rely on bottom halves excluding each other, which real-time kernels gave up in Linux 6.18.
pub fn preemption() -> Result<()> {
    let kernel = nix::sys::utsname::uname().context("cannot ask for the kernel's version")?;
    check_preemption(&kernel.release().to_string_lossy(), &kernel.version().to_string_lossy())
}

fn check_preemption(release: &str, build: &str) -> Result<()> {
    let numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    ensure!(
        !build.split(' ').any(|word| word == "PREEMPT_RT") || numbers.take(2).lt([6u32, 18]),
        "Linux {release} with PREEMPT_RT lets one packet's program interrupt another's, which would \
         mix up their flows; boot a kernel without PREEMPT_RT, or one before 6.18"
    );
    Ok(())
}

/// Whether `pin_dir` is, or would be created, on a BPF file system.
pub fn is_on_bpffs(pin_dir: &Path) -> bool {
    let nearest = pin_dir.ancestors().find_map(|path| statfs(path).ok());
    nearest.is_some_and(|stats| stats.filesystem_type() == BPF_FS_MAGIC)
}

/// Whether the agent would have to mount a BPF file system, which it does only at `/sys/fs/bpf`.
pub fn must_mount_bpffs(pin_dir: &Path) -> Result<bool> {
    let missing = !is_on_bpffs(pin_dir);
    ensure!(
        !missing || pin_dir.starts_with(USUAL_BPFFS),
        "{} is not on a BPF file system; {BPFFS_REMEDY}",
        pin_dir.display()
    );
    Ok(missing)
}

/// Mounts a BPF file system in the usual place if the pins need one there. Returns whether it did.
pub fn ensure_bpffs(pin_dir: &Path) -> Result<bool> {
    let must_mount = must_mount_bpffs(pin_dir)?;
    if must_mount {
        mount_bpffs()?;
        tracing::info!(
            "mounted a BPF file system at {USUAL_BPFFS}. In a container it ends with the container, \
             so the attached programs keep the maps for the next agent"
        );
    }
    Ok(must_mount)
}

pub fn mount_bpffs() -> Result<()> {
    mount(Some("bpf"), USUAL_BPFFS, Some("bpf"), MsFlags::empty(), Some("mode=700"))
        .with_context(|| format!("there is no BPF file system at {USUAL_BPFFS}; {BPFFS_REMEDY}"))
}

/// The cgroup that the socket programs attach to.
pub fn cgroup_root(chosen: Option<&Path>) -> Result<PathBuf> {
    if let Some(path) = chosen {
        ensure!(
            statfs(path).is_ok_and(|stats| stats.filesystem_type() == CGROUP2_SUPER_MAGIC),
            "--cgroup-root {} is not a cgroup2 directory; name one, or pass --socket-lb=off",
            path.display()
        );
        return Ok(path.to_owned());
    }
    let mounts =
        fs::read_to_string("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
    let Some(root) = cgroup2_mount(&mounts) else {
        bail!(
            "cgroup2 is not mounted; mount it (`mount -t cgroup2 none DIR`) and pass --cgroup-root DIR, \
             or pass --socket-lb=off"
        );
    };
    // Only the true root lacks `cgroup.type`. If another cgroup looks like the root to the agent,
    // it is the container's own.
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    if root.join("cgroup.type").exists() && own.lines().any(|line| line == "0::/") {
        tracing::warn!(
            "{} holds only this container, so the slower packet path serves every other; mount the \
             node's cgroup2 and name it with --cgroup-root",
            root.display()
        );
    }
    Ok(root)
}

/// Skips mounts that a later one hides.
fn cgroup2_mount(mounts: &str) -> Option<PathBuf> {
    mounts.lines().find_map(|line| {
        let [_, path, "cgroup2", ..] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        let path = PathBuf::from(path.replace("\\040", " "));
        (statfs(&path).ok()?.filesystem_type() == CGROUP2_SUPER_MAGIC).then_some(path)
    })
}

/// The warning for a kernel whose structures the socket programs cannot read.
pub fn no_socket_path(cause: &str) -> String {
    format!(
        "no socket is translated, because the programs cannot see a pod's netfilter rules or MPTCP \
         on this kernel ({cause}); --socket-lb=off ends this warning"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_real_time_kernels_with_preemptible_bottom_halves_are_refused() {
        for (release, build, is_accepted) in [
            ("6.18.0-rt", "#1 SMP PREEMPT_RT Debian 6.18.3-1", false),
            ("7.0.1", "#1 SMP PREEMPT_RT", false),
            ("6.12.9-rt-amd64", "#1 SMP PREEMPT_RT Debian 6.12.9-1", true),
            ("6.18.0", "#1 SMP PREEMPT_DYNAMIC", true),
        ] {
            assert_eq!(check_preemption(release, build).is_ok(), is_accepted, "{release} {build}");
        }
    }
}
