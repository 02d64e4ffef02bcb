//! Fits the flow table to the agent's memory limit.
//!
//! The kernel charges a map's entries to the cgroup that created it. The entries do not show in the
//! agent's RSS and cannot be reclaimed: at the limit the kernel kills the agent, and each restarted
//! one.

use std::{fs, path::Path};

const MIB: u64 = 1 << 20;
/// What an agent takes while it loads its programs on a distribution's kernel, with its fixed maps.
/// A restart needs that beside a full table.
const BASE: u64 = 80 * MIB;
/// A record of 256 bytes and two tuples of 128, with their buckets and the allocator's overhead.
const PER_FLOW: u64 = 640;
const LEAST_FLOWS: u64 = 1024;

/// `asked`, or fewer if a full table would endanger the agent.
pub fn flows_that_fit(asked: u32) -> u32 {
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let Some(limit) = memory_limit(&cgroups, Path::new("/sys/fs/cgroup")) else { return asked };
    let fitting = fit(asked, limit);
    if fitting < asked {
        tracing::warn!(
            "the memory limit of {} MiB leaves room for {fitting} flows; the {asked} of --max-flows need {} MiB",
            limit / MIB,
            (BASE + 2 * PER_FLOW * u64::from(asked)).div_ceil(MIB)
        );
    }
    fitting
}

/// The flows get half of what is left, and the Services the other.
fn fit(asked: u32, limit: u64) -> u32 {
    (limit.saturating_sub(BASE) / 2 / PER_FLOW).max(LEAST_FLOWS).min(asked.into()) as u32
}

/// The lowest limit of the process's cgroup and those above it, in either version of cgroups.
fn memory_limit(cgroups: &str, root: &Path) -> Option<u64> {
    let files =
        cgroups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => Some((root.to_owned(), path, "memory.max")),
            [_, "memory", path] => Some((root.join("memory"), path, "memory.limit_in_bytes")),
            _ => None,
        });
    let limits = files.flat_map(|(mount, path, file)| {
        let cgroups = Path::new(path.trim_start_matches('/')).ancestors();
        cgroups.map(move |cgroup| fs::read_to_string(mount.join(cgroup).join(file)))
    });
    limits.filter_map(|text| text.ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_agent_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pods/memory.max", "300\n"),
            ("pods/agent/memory.max", "max\n"),
            ("pods/other/memory.max", "1\n"),
            ("memory/memory.limit_in_bytes", "200\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        let limit = |cgroups| memory_limit(cgroups, root.path());
        assert_eq!(limit("0::/pods/agent\n"), Some(300));
        // A container sees its own cgroup as the root of version 1's mount.
        assert_eq!(limit("5:cpu:/x\n4:memory:/pods/agent\n0::/\n"), Some(200));
        assert_eq!(limit("0::/\n"), None);
    }

    #[test]
    fn a_limit_only_ever_lowers_the_size() {
        let fitted = [0, 144 * MIB, 720 * MIB, u64::MAX].map(|limit| fit(524_288, limit));
        assert_eq!(fitted, [1024, 52_428, 524_288, 524_288]);
        assert_eq!(fit(10, 0), 10);
    }
}
