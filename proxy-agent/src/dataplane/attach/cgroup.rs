//! The socket programs, on a cgroup.

use std::{
    fs::File,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::PathBuf,
};

use anyhow::{Context, Result};

use super::ensure_link;
use crate::dataplane::{
    Options, SocketLb,
    pins::{Folder, Pins},
    preflight,
    programs::Programs,
    sys::{
        self,
        AttachType::{self, *},
        Target,
    },
};

/// Those that hide a translation come before those that make one.
pub(super) const HOOKS: [(&str, AttachType); 8] = [
    ("kep_peername4", BPF_CGROUP_INET4_GETPEERNAME),
    ("kep_peername6", BPF_CGROUP_INET6_GETPEERNAME),
    ("kep_recvmsg4", BPF_CGROUP_UDP4_RECVMSG),
    ("kep_recvmsg6", BPF_CGROUP_UDP6_RECVMSG),
    ("kep_connect4", BPF_CGROUP_INET4_CONNECT),
    ("kep_connect6", BPF_CGROUP_INET6_CONNECT),
    ("kep_sendmsg4", BPF_CGROUP_UDP4_SENDMSG),
    ("kep_sendmsg6", BPF_CGROUP_UDP6_SENDMSG),
];

pub struct Sockets {
    /// `None` with `--socket-lb=off`.
    cgroup: Option<PathBuf>,
}

impl Sockets {
    /// Finds the cgroup and loads the programs, but attaches nothing.
    pub fn prepare(options: &Options, programs: &mut Programs) -> Result<Self> {
        if options.socket_lb == SocketLb::Off {
            return Ok(Self { cgroup: None });
        }
        let cgroup = preflight::cgroup_root(options.cgroup_root.as_deref())?;
        programs.load(&HOOKS.map(|(name, _)| name))?;
        Ok(Self { cgroup: Some(cgroup) })
    }

    pub fn attach(&self, pins: &Pins, programs: &mut Programs) -> Result<()> {
        let Some(path) = &self.cgroup else { return keep_earlier_links(pins, programs) };
        let cgroup = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let target = (Target::Cgroup(cgroup.as_fd()), cgroup.metadata()?.ino());
        for (name, hook) in HOOKS {
            ensure_link(pins, name, programs.get(name)?, target, hook).with_context(|| {
                format!(
                    "cannot attach {name} to the cgroup {}; --socket-lb=off does without it",
                    path.display()
                )
            })?;
        }
        Ok(())
    }
}

/// Sockets that an earlier agent translated must go on seeing their Service's address.
fn keep_earlier_links(pins: &Pins, programs: &mut Programs) -> Result<()> {
    for (name, _) in HOOKS {
        if let Ok(link) = sys::open_pin(&pins.path(Folder::Links, name)) {
            let (info, program) = (sys::link_info(link.as_fd())?, programs.get(name)?);
            if info.target != 0 && info.program_id != program.id {
                sys::update_link(link.as_fd(), program.fd())?;
            }
        }
    }
    Ok(())
}
