//! The settings that kube-proxy makes for its own process. None is needed to serve.

use std::fs;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tracing::{debug, warn};

pub fn tune(oom_score_adj: i32) {
    if let Err(error) = fs::write("/proc/self/oom_score_adj", oom_score_adj.to_string()) {
        warn!("cannot set the OOM score adjustment to {oom_score_adj}: {error}");
    }
    // Each health-check port needs descriptors, and the usual soft limit is 1024.
    let files = Resource::RLIMIT_NOFILE;
    if let Err(error) = getrlimit(files).and_then(|(_, hard)| setrlimit(files, hard, hard)) {
        debug!("cannot raise the limit on open files: {error}");
    }
}
