//! What compiling Rust for BPF, and for another processor, takes.

use std::{env, path::Path};

use anyhow::Result;

use super::{conda, debian};
use crate::{
    arch::Arch,
    cargo::cargo,
    host,
    process::{Run, command, step},
};

const LINKER_VERSION: &str = "0.13.0";
/// The linker reads rustc's bitcode, so its LLVM must be at least as new as rustc's.
const LLVM: &str = "22";

pub fn ensure() -> Result<()> {
    let rustlib = Path::new(rustc("--print=sysroot")?.trim()).join("lib/rustlib");
    if !rustlib.join("src/rust/library").exists() {
        install_rust_src(&rustlib)?;
    }
    if host::find("bpf-linker").is_none() {
        install_linker()?;
    }
    Ok(())
}

pub fn ensure_cross(arch: Arch) -> Result<()> {
    let target = arch.target();
    if !Path::new(rustc("--print=sysroot")?.trim()).join("lib/rustlib").join(&target).exists() {
        step(format!("Installing Rust's library for {arch} with rustup"), || {
            command("rustup").args(["target", "add", &target]).run()
        })?;
    }
    if host::find(&arch.compiler()).is_none() {
        let compiler = format!("gcc-{}-linux-gnu", arch.machine().replace('_', "-"));
        debian::get(&[&compiler, &format!("libc6-dev-{arch}-cross")], debian::Method::Install)?;
    }
    Ok(())
}

fn rustc(question: &str) -> Result<String> {
    command(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into())).arg(question).read()
}

fn install_rust_src(rustlib: &Path) -> Result<()> {
    let with_rustup = step("Installing rust-src with rustup", || {
        command("rustup").args(["component", "add", "rust-src"]).run()
    });
    let Err(error) = with_rustup else { return Ok(()) };
    eprintln!("{error:#}; conda-forge has the same files");

    let version = rustc("--version")?;
    let version = version.split(' ').nth(1).unwrap_or_default();
    let staging = host::staging()?;
    let prefix = staging.path().join("rust-src");
    conda::install_alone(&prefix, &format!("rust-src={version}"))?;
    step(format!("Copying rust-src into {}", rustlib.display()), || {
        let mut copy = command("cp");
        copy.arg("-R").arg(prefix.join("lib/rustlib/src")).arg(rustlib);
        if tempfile::tempfile_in(rustlib).is_ok() { copy.run() } else { copy.run_as_root() }
    })
}

fn install_linker() -> Result<()> {
    let llvm = format!("/usr/lib/llvm-{LLVM}");
    let in_debians_place = Path::new(&format!("{llvm}/lib/libLLVM.so")).exists();
    let on_path = host::find("llvm-config").is_some_and(|config| {
        command(config).arg("--version").read().is_ok_and(|version| version.starts_with(LLVM))
    });
    if !in_debians_place && !on_path {
        debian::get(&[&format!("llvm-{LLVM}-dev")], debian::Method::Install)?;
    }
    let mut path = std::ffi::OsString::from(format!("{llvm}/bin:"));
    path.push(host::search_path());
    step(format!("Compiling bpf-linker {LINKER_VERSION}"), || {
        cargo()
            .args(["install", "bpf-linker", "--locked", "--version", LINKER_VERSION])
            .args(["--no-default-features", &format!("--features=llvm-{LLVM}")])
            // LLVM does all of its work, so optimizing it would only triple the wait.
            .args(["--debug", "--config=profile.dev.debug=false"])
            .env("PATH", path)
            .run()
    })
}
