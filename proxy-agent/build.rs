//! Compiles the kernel programs, which the agent embeds.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

const TARGET: &str = "bpfel-unknown-none";

fn main() -> ExitCode {
    match build() {
        Ok(object) => println!("cargo::rustc-env=PROXY_EBPF_OBJECT={}", object.display()),
        Err(Failure::MissingTool(tool)) => {
            println!("cargo::error={tool} is missing: run `cargo xtask setup` in a checkout");
        }
        Err(Failure::Other(cause)) => {
            eprintln!("{cause}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

enum Failure {
    MissingTool(&'static str),
    Other(String),
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Other(error.to_string())
    }
}

fn build() -> Result<PathBuf, Failure> {
    for input in ["../proxy-ebpf", "../proxy-common"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let sysroot = Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout;
    if !Path::new(String::from_utf8(sysroot)?.trim()).join("lib/rustlib/src/rust/library").exists()
    {
        return Err(Failure::MissingTool("rust-src"));
    }
    if Command::new("bpf-linker").arg("--version").output().is_err() {
        return Err(Failure::MissingTool("bpf-linker"));
    }

    // Beside the profiles' folders, so that debug, release and clippy builds share one `core`.
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(&out_dir).join("ebpf");
    let arch = format!("--cfg=bpf_target_arch=\"{}\"", env::var("CARGO_CFG_TARGET_ARCH")?);
    let flags = [
        &arch,
        "-Ctarget-cpu=v3",
        // BPF has no vector registers, so vectorised code spills to its 512 bytes of stack.
        "-Cno-vectorize-slp",
        "-Cno-vectorize-loops",
        // Otherwise these become loops over bytes, slow to run and slower to verify.
        "-Clink-arg=--llvm-args=--max-store-memset=32",
        "-Clink-arg=--llvm-args=--max-store-memmove=16",
        "-Clink-arg=--btf",
    ];
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--package=proxy-ebpf", "--features=bpf", "--profile=bpf"])
        .args(["-Zbuild-std=core", "--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        // No toolchain ships `core` for BPF, and building it is an unstable feature.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(Failure::Other("the kernel programs in proxy-ebpf did not compile".into()));
    }
    Ok(target_dir.join(TARGET).join("bpf/proxy-ebpf"))
}
