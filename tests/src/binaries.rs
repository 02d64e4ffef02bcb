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

/// A program from `PATH`, or else from where `cargo xtask setup` puts Kubernetes.
pub fn kubernetes_binary(name: &str) -> PathBuf {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let downloads = ["kubernetes/bin", "debian/usr/bin"]
        .into_iter()
        .filter_map(|folder| Some(cache.as_ref()?.join("kube-ebpf-proxy").join(folder)));
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(downloads)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("{name} is not installed; run `cargo xtask setup`"))
}
