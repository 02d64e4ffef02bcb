//! The namespaces and the cgroup that make a host.
//!
//! Inside, `/sys/fs/cgroup` is the host's own cgroup and `/sys/fs/bpf` its own file system, so even
//! a program that is left to its defaults cannot attach to the machine.

use std::{
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{self, Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use nix::unistd::{Pid, Uid};

pub struct Sandbox {
    pub cgroup: PathBuf,
    pub init: Pid,
    holder: Child,
}

impl Sandbox {
    /// The cgroup is made below that of `parent`, if there is one.
    pub fn new(name: &str, parent: Option<&Self>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        assert!(Uid::effective().is_root(), "the lab needs root; run `cargo xtask test`");
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let cgroup = parent
            .map_or_else(cgroup2_mount, |parent| parent.cgroup.clone())
            .join(format!("kube-ebpf-proxy-lab-{}-{number}-{name}", process::id()));
        let mut holder = Command::new("sh")
            .args(["-c", include_str!("boot.sh"), "lab-host"])
            .arg(&cgroup)
            .arg(name)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Out of reach of Ctrl-C, so that it lives to clean up.
            .process_group(0)
            .spawn()
            .expect("starting sh");
        let line = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        let Some(init) = line.and_then(|line| line.ok()?.parse().ok()) else {
            panic!("could not make the namespaces of {name}: {:?}", holder.wait());
        };
        Self { cgroup, init: Pid::from_raw(init), holder }
    }

    pub fn command(&self, program: &OsStr) -> Command {
        let enter = r#"echo 0 >"$0/cgroup.procs" && PATH=/run/bin:$PATH exec nsenter "$@""#;
        let mut command = Command::new("sh");
        command.args(["-c", enter]).arg(&self.cgroup).arg(format!("--target={}", self.init));
        command.args(["--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup", "--"]);
        command.arg(program).stdin(Stdio::null());
        command
    }

    pub fn proc(&self, entry: &str) -> PathBuf {
        Path::new("/proc").join(self.init.to_string()).join(entry)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Waiting closes the holder's standard input first.
        let _ = self.holder.wait();
    }
}

fn cgroup2_mount() -> PathBuf {
    let mounts = fs::read_to_string("/proc/self/mounts").expect("reading the mount table");
    let mount =
        mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>().as_slice() {
            [_, path, "cgroup2", ..] => Some(path.into()),
            _ => None,
        });
    mount.expect("the lab needs a cgroup2 mount")
}
