//! `cargo xtask lint`.

use std::env::consts::ARCH;

use anyhow::Result;

use crate::{
    cargo::{cargo, target_dir},
    process::{Run, step},
    setup::{self, Need},
};

pub fn run() -> Result<()> {
    const DENY: [&str; 2] = ["--", "--deny=warnings"];
    step("Checking the formatting", || cargo().args(["fmt", "--all", "--check"]).run())?;
    setup::ensure(&[Need::Build])?;
    step("Linting the host's code", || {
        cargo().args(["clippy", "--workspace", "--all-targets"]).args(DENY).run()
    })?;
    step("Linting the kernel programs", || {
        cargo()
            .args(["clippy", "--package=proxy-ebpf", "--all-features", "--profile=bpf"])
            .args(["-Zbuild-std=core", "--target=bpfel-unknown-none", "--target-dir"])
            .arg(target_dir()?.join("ebpf"))
            .args(DENY)
            .env("RUSTC_BOOTSTRAP", "1")
            .env("RUSTFLAGS", format!("-Ctarget-cpu=v3 --cfg=bpf_target_arch=\"{ARCH}\""))
            .run()
    })
}
