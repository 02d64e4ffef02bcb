//! The virtual machine. It has no link out, and can only read the host's files.

use std::{
    fs::{self, File},
    path::Path,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};

use super::Kernel;
use crate::{
    arch::Arch,
    panics::Panics,
    process::{command, lines},
    setup::debian,
};

/// How the guest's last line begins, since QEMU's own status says nothing.
pub const STATUS: &str = "the jobs ended with status ";

const HOST_FILES: &str =
    "local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap";
/// Hardening is dear under emulation. With random addresses, QEMU translates each process anew.
const KERNEL_OPTIONS: &str = "loglevel=3 panic=-1 \
    mitigations=off norandmaps init_on_alloc=0 audit=0 apparmor=0 cryptomgr.notests";

/// Prints the guest's console, each line after `name`.
pub fn boot(
    name: &str,
    (emulator, arch): (&Path, Arch),
    kernel: &Kernel,
    initramfs: &Path,
    limit: Duration,
) -> Result<()> {
    let has_kvm = !arch.is_foreign() && has_kvm();
    // Emulated processors can miss each other's changes to kernel code, which crashes the guest.
    let cores = if has_kvm { thread::available_parallelism()?.get().min(8) } else { 1 };
    let (machine, processor, console) = match arch {
        Arch::Amd64 => ("pc", "max,la57=off", "ttyS0"),
        Arch::Arm64 => ("virt", "neoverse-n1", "ttyAMA0"),
    };
    let mut qemu = command(emulator)
        .env("LD_LIBRARY_PATH", debian::library_path())
        .args(["-nodefaults", "-no-reboot", "-display", "none", "-m", "4G", "-machine", machine])
        .args(["-accel", if has_kvm { "kvm" } else { "tcg" }])
        .args(["-cpu", if has_kvm { "host" } else { processor }, "-smp", &cores.to_string()])
        .args(["-virtfs", HOST_FILES, "-serial", "stdio"])
        .args([1, 2].into_iter().flat_map(card))
        .args(["-append", &format!("console={console} {KERNEL_OPTIONS}")])
        .args(["-kernel".as_ref(), kernel.image.as_path(), "-initrd".as_ref(), initramfs])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run QEMU")?;
    let console = qemu.stdout.take().context("QEMU has no output")?;
    let name = name.to_owned();
    let printer = thread::spawn(move || {
        let (mut status, mut panics) = (String::new(), Panics::default());
        for line in lines(console) {
            panics.note(&line);
            match line.split_once(STATUS) {
                Some((_, number)) => status = number.into(),
                None => println!("[{name}] {line}"),
            }
        }
        (status, panics)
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
    let (status, panics) = printer.join().unwrap_or_default();
    match &*status {
        "0" => Ok(()),
        "" => bail!("the guest ended before its work did; its last words are above"),
        status => bail!("a command in the guest failed (exit status: {status}){panics}"),
    }
}

/// A network card for the tests of XDP. Its hub joins it to the other card alone.
fn card(number: u8) -> [String; 4] {
    let device =
        format!("virtio-net-pci,netdev=port{number},mac=02:6b:65:70:ff:0{number},romfile=");
    ["-netdev".into(), format!("hubport,id=port{number},hubid=0"), "-device".into(), device]
}

/// Without the processor's support, a `/dev/kvm` is a software one, which hangs stock kernels.
fn has_kvm() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processor.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
