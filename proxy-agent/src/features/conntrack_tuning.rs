//! The conntrack settings that kube-proxy makes. None is needed to serve, so failures only warn.

use std::{fs, io, path::Path};

use nix::unistd::{SysconfVar, sysconf};
use proxy_common::node::nat::Engine;
use tracing::{debug, info, warn};

use super::interface::{Context, Feature, Trigger};
use crate::{config::Conntrack, host::sysctl};

const HASH_SIZE: &str = "/sys/module/nf_conntrack/parameters/hashsize";
/// kube-proxy's bound, for machines with many processors.
const MOST_BY_CORES: u64 = 1 << 20;

/// The one failure that kube-proxy reports in an Event.
#[derive(Debug)]
pub struct ReadOnlySysFs;

#[derive(Default)]
pub struct ConntrackTuning {
    tuned_for: Option<Engine>,
}

impl Feature for ConntrackTuning {
    /// Tunes once for each engine, since a change of engine may have loaded conntrack's module.
    fn update(&mut self, trigger: Trigger, Context { shared, dataplane, .. }: &mut Context) {
        let engine = dataplane.engine();
        if trigger == Trigger::Rules
            && self.tuned_for.replace(engine) != Some(engine)
            && tune_conntrack(&shared.config.conntrack).is_err()
        {
            let note = "/sys is read-only, so the conntrack hash table keeps its size";
            tokio::spawn(shared.events.node_warning("readOnlySysFS", note.into()));
        }
    }
}

/// Whatever the NAT engine, the CNI's masquerade and NetworkPolicy depend on the values that
/// kube-proxy gave conntrack.
pub fn tune_conntrack(conntrack: &Conntrack) -> Result<(), ReadOnlySysFs> {
    // Online CPUs, not those that this container may use: the table serves the whole node.
    let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1);
    tune(conntrack, cpus.unsigned_abs(), &sysctl::path("netfilter"), Path::new(HASH_SIZE))
}

fn tune(
    conntrack: &Conntrack,
    cpus: u64,
    sysctls: &Path,
    hash_size: &Path,
) -> Result<(), ReadOnlySysFs> {
    let max = match u64::from(conntrack.max_per_core) {
        0 => 0,
        per_core => (per_core * cpus).min(MOST_BY_CORES).max(conntrack.min.into()),
    };
    let sysctl =
        |name, value| set(&sysctls.join(format!("nf_conntrack_{name}")), value, |old| old == value);
    for (name, value) in [
        ("tcp_timeout_established", conntrack.tcp_established.as_secs()),
        ("tcp_timeout_close_wait", conntrack.tcp_close_wait.as_secs()),
        ("tcp_be_liberal", conntrack.tcp_be_liberal.into()),
        ("udp_timeout", conntrack.udp.as_secs()),
        ("udp_timeout_stream", conntrack.udp_stream.as_secs()),
    ] {
        sysctl(name, value);
    }
    // A node that is itself a container may not set the limit, and the hash table is not its own.
    if set(&sysctls.join("nf_conntrack_max"), max, |old| old >= max).is_some() {
        return Ok(());
    }
    match set(hash_size, max / 4, |old| old >= max / 4) {
        Some(io::ErrorKind::ReadOnlyFilesystem) => Err(ReadOnlySysFs),
        _ => Ok(()),
    }
}

/// Logs a failure, and returns its kind.
fn set(path: &Path, value: u64, is_fine: impl Fn(u64) -> bool) -> Option<io::ErrorKind> {
    if value == 0 {
        return None;
    }
    let written = fs::read_to_string(path).and_then(|old| {
        if !old.trim().parse().is_ok_and(is_fine) {
            fs::write(path, value.to_string())?;
            info!("set {} to {value}", path.display());
        }
        Ok(())
    });
    let error = written.err()?;
    match error.kind() {
        io::ErrorKind::NotFound => debug!("{} does not exist, and is not set", path.display()),
        _ => warn!("cannot set {} to {value}: {error}", path.display()),
    }
    Some(error.kind())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn conntrack_follows_kube_proxy_and_zero_leaves_it_alone() {
        let names = ["nf_conntrack_max", "hashsize", "nf_conntrack_udp_timeout"];
        for (max_per_core, min, udp, expected) in [
            (2000, 100, 30, ["8000", "2000", "30"]),
            (10, 100, 0, ["1000", "1000", "1000"]),
            (1 << 20, 100, 0, ["1048576", "262144", "1000"]),
            (1 << 20, 1 << 21, 0, ["2097152", "524288", "1000"]),
            (0, 100, 0, ["1000", "1000", "1000"]),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let paths = names.map(|name| folder.path().join(name));
            paths.iter().for_each(|path| fs::write(path, "1000").unwrap());
            let udp = Duration::from_secs(udp);
            let conntrack = Conntrack { max_per_core, min, udp, ..Conntrack::default() };
            tune(&conntrack, 4, folder.path(), &paths[1]).unwrap();
            assert_eq!(paths.map(|path| fs::read_to_string(path).unwrap()), expected);
        }
    }
}
