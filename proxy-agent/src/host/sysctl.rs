//! The node's network settings.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// A container that is not privileged has `/proc/sys` read-only, and no runtime mounts anything over
/// that. So a hardened pod has the node's `/proc/sys/net` here.
pub const HOST_MOUNT: &str = "/host/proc/sys/net";

/// The path of a setting or folder below `/proc/sys/net`.
pub fn path(name: &str) -> PathBuf {
    let mounted = Some(Path::new(HOST_MOUNT)).filter(|it| it.exists());
    mounted.unwrap_or("/proc/sys/net".as_ref()).join(name)
}

pub fn read(name: &str) -> Option<u32> {
    fs::read_to_string(path(name)).ok()?.trim().parse().ok()
}
