//! The virtual machine. It has no network, and can only read the host's files.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::Path,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};

use super::Kernel;
use crate::{
    host,
    process::command,
    setup::{QEMU, debian},
};

const HOST_FILES: &str =
    "local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap";
/// Hardening is dear under emulation. With random addresses, QEMU translates each process anew.
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=3 panic=-1 \
    mitigations=off norandmaps init_on_alloc=0 audit=0 apparmor=0 cryptomgr.notests";

/// Prints the guest's console, each line after `name`.
pub fn boot(
    name: &str,
    kernel: &Kernel,
    initramfs: &Path,
    scratch: &Path,
    limit: Duration,
) -> Result<()> {
    let has_kvm = has_kvm();
    // Emulated processors can miss each other's changes to kernel code, which crashes the guest.
    let cores = if has_kvm { thread::available_parallelism()?.get().min(8) } else { 1 };
    let mut qemu = command(host::find(QEMU).context("QEMU is missing")?)
        .env("LD_LIBRARY_PATH", debian::library_path())
        .args(["-nodefaults", "-no-reboot", "-display", "none", "-m", "4G"])
        .args(["-accel", if has_kvm { "kvm" } else { "tcg" }])
        .args(["-cpu", if has_kvm { "host" } else { "max,la57=off" }, "-smp", &cores.to_string()])
        .args(["-virtfs", HOST_FILES, "-serial", "stdio", "-serial", "file:status"])
        .args(["-append", KERNEL_OPTIONS])
        .args(["-kernel".as_ref(), kernel.image.as_path(), "-initrd".as_ref(), initramfs])
        .current_dir(scratch)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run QEMU")?;
    let console = BufReader::new(qemu.stdout.take().context("QEMU has no output")?);
    let name = name.to_owned();
    let printer = thread::spawn(move || {
        for line in console.split(b'\n').map_while(Result::ok) {
            println!("[{name}] {}", String::from_utf8_lossy(&line).trim_end());
        }
    });

    let deadline = Instant::now() + limit;
    while qemu.try_wait()?.is_none() {
        if Instant::now() > deadline {
            qemu.kill()?;
            qemu.wait()?;
            bail!("the guest was stopped after {} minutes", limit.as_secs() / 60);
        }
        thread::sleep(Duration::from_millis(100));
    }
    let _ = printer.join();
    match fs::read_to_string(scratch.join("status")).unwrap_or_default().trim() {
        "0" => Ok(()),
        "" => bail!("the guest ended before its work did; its last words are above"),
        status => bail!("a command in the guest failed (exit status: {status})"),
    }
}

/// Without the processor's support, a `/dev/kvm` is a software one, which hangs stock kernels.
fn has_kvm() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processor.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
