//! Where things are on this machine.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

pub fn cache_home() -> PathBuf {
    match env::var_os("XDG_CACHE_HOME") {
        Some(folder) if !folder.is_empty() => folder.into(),
        _ => env::home_dir().unwrap_or_else(|| workspace().join("target")).join(".cache"),
    }
}

/// A place among the downloads, which all checkouts share.
pub fn cache(path: &str) -> PathBuf {
    cache_home().join("kube-ebpf-proxy").join(path)
}

/// A temporary folder from which a finished download can be renamed into the cache.
pub fn staging() -> Result<TempDir> {
    let cache = cache("");
    fs::create_dir_all(&cache)
        .and_then(|()| TempDir::with_prefix_in("partial-", &cache))
        .with_context(|| format!("cannot write to {}; set XDG_CACHE_HOME", cache.display()))
}

/// The caller's `PATH`, then the folders that set-up fills and those that only root has on it.
pub fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let installed = env::var_os("CARGO_HOME").map(|home| Path::new(&home).join("bin"));
    let downloads = ["kubernetes/bin", "debian/usr/bin", "debian/usr/sbin"].map(cache);
    for folder in
        installed.into_iter().chain(downloads).chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
    {
        path.push(":");
        path.push(folder);
    }
    path
}

/// Finds a program by its name or its absolute path.
pub fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|folder| folder.join(program)).find(|file| file.is_file())
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// The loader and the shared libraries that a program needs: none if it is static.
pub fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    let output = Command::new("ldd").arg(program).output().context("cannot run ldd")?;
    let listing = String::from_utf8_lossy(&output.stdout);
    if let Some(line) = listing.lines().find(|line| line.contains("not found")) {
        bail!("{} needs a library that is not installed: {}", program.display(), line.trim());
    }
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect())
}
