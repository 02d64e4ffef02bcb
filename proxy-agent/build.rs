//! Compiles the kernel programs, which the agent embeds.

use std::{
    env, fs,
    ops::Range,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use object::{
    build::elf::{Builder, SectionData},
    elf::SHT_STRTAB,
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
        // Only `#[inline(never)]` makes a call: each takes stack, and hides constants from its callee.
        "-Clink-arg=--llvm-args=--inline-threshold=1000000",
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
    let object = out_dir.join("proxy-ebpf");
    let compiled = fs::read(target_dir.join(TARGET).join("bpf/proxy-ebpf"))?;
    fs::write(&object, strip(&compiled, env::var("PROFILE")? != "release")?)?;
    Ok(object)
}

/// Removes DWARF, which is most of the object, and of which the kernel needs only what BTF has.
///
/// Source lines show in the verifier's log. But aya's parser copies all of them for each function,
/// which takes 12 MiB.
fn strip(object: &[u8], keeps_lines: bool) -> Result<Vec<u8>, Failure> {
    /// `line_info_len` in `struct btf_ext_header`.
    const LENGTH_OF_LINES: Range<usize> = 20..24;
    let mut elf = Builder::read(object)?;
    for section in &mut elf.sections {
        let name = section.name.strip_prefix(b".rel").unwrap_or(&section.name);
        section.delete = name.starts_with(b".debug_");
        if let (b".BTF.ext", SectionData::Data(data)) = (&*section.name, &mut section.data)
            && !keeps_lines
        {
            data.to_mut()[LENGTH_OF_LINES].fill(0);
        }
    }
    // LLVM keeps the sections' names among the symbols', and this writer does not.
    let names = elf.sections.add();
    (names.name, names.data) = (".shstrtab".into(), SectionData::SectionString);
    names.sh_type = SHT_STRTAB;
    let mut stripped = Vec::new();
    elf.write(&mut stripped)?;
    Ok(stripped)
}
