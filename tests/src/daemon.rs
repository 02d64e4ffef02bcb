//! A long-running program on a host.

use std::{
    fs::{self, File},
    os::unix::{fs::FileExt, process::ExitStatusExt},
    process::{Child, Command, ExitStatus},
    thread,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::eventually;

/// Dropping a daemon kills it, and during a panic prints the end of its log.
pub struct Daemon {
    name: String,
    /// The parent of the program, which stays outside the host and ends as the program does.
    nsenter: Child,
    log: File,
    lines_shown: usize,
}

impl Daemon {
    /// Starts a command that came from [`crate::Host::command`].
    pub fn spawn(name: &str, command: &mut Command) -> Self {
        let log = tempfile::tempfile().expect("making a log file");
        let output = || log.try_clone().expect("sharing the log file");
        let nsenter = command.stdout(output()).stderr(output()).spawn().expect("starting sh");
        Self { name: name.into(), nsenter, log, lines_shown: 60 }
    }

    /// For a program that is seldom the cause of a failure.
    pub(crate) fn terse(mut self) -> Self {
        self.lines_shown = 5;
        self
    }

    /// The program's process id, as the test sees it. `None` once it has ended.
    pub fn pid(&mut self) -> Option<Pid> {
        let children = format!("/proc/{0}/task/{0}/children", self.nsenter.id());
        eventually("a process to start", || match self.status() {
            Some(_) => Ok(None),
            None => {
                let child = fs::read_to_string(&children)?.trim().parse()?;
                anyhow::Ok(Some(Pid::from_raw(child)))
            }
        })
    }

    /// How the program ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.nsenter.try_wait().expect("checking on a process")
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        if let Some(status) = self.status() {
            panic!("{} ended with {status}", self.name);
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        if let Some(pid) = self.pid() {
            let _ = kill(pid, signal);
            // nsenter stops when its child does, and must be woken as well.
            if signal != Signal::SIGSTOP {
                let _ = kill(Pid::from_raw(self.nsenter.id().cast_signed()), Signal::SIGCONT);
            }
        }
    }

    /// Waits for the program to end by itself.
    pub fn wait(&mut self) -> ExitStatus {
        eventually(&format!("{} to end", self.name), || self.status().ok_or("it still runs"))
    }

    /// Sends a signal and waits for the program to end.
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }

    /// All that the program has printed.
    pub fn log(&self) -> String {
        let mut bytes = vec![0; self.log.metadata().map_or(0, |file| file.len() as usize)];
        self.log.read_exact_at(&mut bytes, 0).expect("reading a log");
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let status = self.end(Signal::SIGKILL);
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(self.lines_shown)..].join("\n");
            let killed = status.signal() == Some(Signal::SIGKILL as i32);
            let ending = if killed { String::new() } else { format!(" ({status})") };
            eprintln!("---- log of {}{ending} ----\n{end}", self.name);
        }
    }
}
