//! Where the programs under test are.

use std::{
    env,
    path::{Path, PathBuf},
};

/// `$PROXY_AGENT`, or else the workspace's debug build.
pub fn agent_binary() -> PathBuf {
    built("proxy-agent", "PROXY_AGENT")
}

/// `$XTASK`, or else the workspace's debug build.
pub fn xtask_binary() -> PathBuf {
    built("xtask", "XTASK")
}

fn built(package: &str, variable: &str) -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let path = env::var_os(variable).unwrap_or(format!("target/debug/{package}").into());
    let path = workspace.join(path);
    path.canonicalize().unwrap_or_else(|error| {
        panic!("{}: {error}; run `cargo build -p {package}` or set {variable}", path.display())
    })
}

/// Where `cargo xtask setup` keeps its downloads.
pub(crate) fn cache() -> PathBuf {
    let home = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    home.or_else(|| Some(env::home_dir()?.join(".cache")))
        .unwrap_or_default()
        .join("kube-ebpf-proxy")
}

/// A program from `PATH`, or else from where `cargo xtask setup` puts Kubernetes.
pub fn kubernetes_binary(name: &str) -> PathBuf {
    let downloads =
        ["kubernetes/bin", "debian/usr/bin", "debian/usr/sbin"].map(|folder| cache().join(folder));
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(downloads)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("{name} is not installed; run `cargo xtask setup`"))
}

/// The `LD_LIBRARY_PATH` of the programs that `cargo xtask setup` unpacks from Debian.
pub fn unpacked_libraries() -> PathBuf {
    cache().join(format!("debian/usr/lib/{}-linux-gnu", env::consts::ARCH))
}
