//! The guest's first file system: BusyBox, the modules that reach the host's files, and the jobs.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::{Kernel, qemu::STATUS};
use crate::{
    host,
    process::{Run, command},
};

const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];
/// What a lab runs for each of its hosts.
const FREQUENT: [&str; 10] =
    ["chmod", "ethtool", "find", "ip", "mkdir", "mount", "nsenter", "sh", "umount", "unshare"];

/// `userland` takes the place of this machine's programs.
pub fn build(
    kernel: &Kernel,
    userland: Option<&Path>,
    jobs: &[Command],
    scratch: &Path,
) -> Result<PathBuf> {
    let root = scratch.join("root");
    let add = |path: &Path, content: &[u8]| -> Result<()> {
        let file = root.join(path.strip_prefix("/")?);
        fs::create_dir_all(file.parent().unwrap_or(&root))?;
        fs::write(&file, content)?;
        Ok(fs::set_permissions(file, Permissions::from_mode(0o755))?)
    };
    add("/init".as_ref(), include_bytes!("init.sh"))?;
    add("/jobs.sh".as_ref(), script(kernel, userland.is_none(), jobs)?.as_bytes())?;
    add("/layout.sh".as_ref(), layout(userland).as_bytes())?;
    let busybox = userland.map(|root| root.join("bin/busybox")).or_else(|| host::find("busybox"));
    add("/bin/busybox".as_ref(), &fs::read(busybox.context("busybox is missing")?)?)?;
    if let Some(modules) = &kernel.modules {
        for (place, file) in modules.files(&BOOT_MODULES)?.iter().enumerate() {
            let name = file.file_name().unwrap_or_default().display();
            add(format!("/modules/{place:02}-{name}").as_ref(), &fs::read(file)?)?;
        }
    }

    let archive = scratch.join("initramfs");
    command("sh")
        .args(["-c", "busybox find . | busybox cpio -o -H newc 2>/dev/null"])
        .current_dir(&root)
        .stdout(File::create(&archive)?)
        .run()?;
    Ok(archive)
}

/// Names the guest's root, and the machine's folders that it lacks.
fn layout(userland: Option<&Path>) -> String {
    let Some(root) = userland else { return "root=/\nset --\n".into() };
    let shared = [host::workspace(), &host::cache("")].map(|folder| quote(folder.as_os_str()));
    format!("root={}\nset -- {}\n", quote(root.as_os_str()), shared.join(" "))
}

fn script(kernel: &Kernel, is_native: bool, jobs: &[Command]) -> Result<String> {
    let mut script =
        String::from("export HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin\nstatus=0\n");
    if is_native {
        // Touching a file copies it into memory. Otherwise every use of it waits for the host.
        let frequent: Vec<_> =
            frequent_files()?.iter().map(|file| quote(file.as_os_str())).collect();
        script += &format!("touch --no-dereference {}\n", frequent.join(" "));
    }
    if let Some(modules) = &kernel.modules {
        // From here on the kernel loads what it needs through the host's modprobe.
        let folder = quote(modules.folder().as_os_str());
        let place = "/lib/modules/$(uname -r)";
        script += &format!("mkdir -p {place} && mount --bind {folder} {place}\n");
        // Except for these, which nothing asks for by name.
        script += "modprobe --all br_netfilter tun\n";
    }
    for job in jobs {
        let words: Vec<_> = job.words().iter().map(|word| quote(word)).collect();
        script += &format!("{} </dev/null || status=$?\n", words.join(" "));
    }
    // Setting a terminal's mode waits for its output to drain.
    Ok(format!("{script}echo {STATUS}$status\nstty -onlcr\n/run/busybox reboot -f\n"))
}

/// The frequent programs, their libraries, and every symbolic link on the way to them.
fn frequent_files() -> Result<BTreeSet<PathBuf>> {
    let mut pending = vec![PathBuf::from("/etc/ld.so.cache")];
    for program in FREQUENT.into_iter().filter_map(host::find) {
        pending.extend(host::libraries(&program)?);
        pending.push(program);
    }
    let mut files = BTreeSet::new();
    while let Some(file) = pending.pop() {
        if file.exists() && files.insert(file.clone()) {
            for step in file.ancestors() {
                if let (Some(folder), Ok(target)) = (step.parent(), step.read_link()) {
                    pending.extend([step.into(), folder.canonicalize()?.join(target)]);
                }
            }
        }
    }
    Ok(files)
}

fn quote(word: &OsStr) -> String {
    format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_stays_text() {
        let word = "it's $(id) `id` \"a b\"\n\\ *";
        let script = format!("printf %s {}", quote(word.as_ref()));
        assert_eq!(command("sh").args(["-c", &script]).read().unwrap(), word);
    }
}
