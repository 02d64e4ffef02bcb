//! Where the programs under test are.

use std::{
    env,
    path::{Path, PathBuf},
};

/// `$PROXY_AGENT`, or else the workspace's debug build.
pub fn agent_binary() -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let path = env::var_os("PROXY_AGENT").unwrap_or("target/debug/proxy-agent".into());
    let path = workspace.join(path);
    path.canonicalize().unwrap_or_else(|error| {
        panic!("{}: {error}; run `cargo build -p proxy-agent` or set PROXY_AGENT", path.display())
    })
}

/// A program from `PATH`, or else from where `cargo xtask setup` puts Kubernetes.
pub fn kubernetes_binary(name: &str) -> PathBuf {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(cache.map(|cache| cache.join("kube-ebpf-proxy/kubernetes/bin")))
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("{name} is not installed; run `cargo xtask setup`"))
}
