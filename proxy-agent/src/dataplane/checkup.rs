//! Tries what an agent does as it starts, without pinning, mounting or attaching anything.

use std::path::PathBuf;

use anyhow::Result;

use super::{COLLECTOR, Options, SocketLb, attach, pins::Pins, preflight, programs::Programs};

pub struct Checkup {
    pub privileges: Result<()>,
    /// Whether the agent would have to mount a BPF file system.
    pub must_mount_bpffs: Result<bool>,
    /// Whether there are pins to adopt.
    pub has_pins: Result<bool>,
    /// `None` with `--socket-lb=off`.
    pub cgroup: Result<Option<PathBuf>>,
    /// `None` without the privileges to try.
    pub programs: Option<Result<()>>,
}

pub fn checkup(options: &Options) -> Checkup {
    let (privileges, pins) = (preflight::privileges(), Pins::at(&options.pins.pin_dir));
    let cgroup = (options.socket_lb != SocketLb::Off)
        .then(|| preflight::cgroup_root(options.cgroup_root.as_deref()))
        .transpose();
    let load = || {
        let mut programs = Programs::unpinned(options)?;
        programs.get(COLLECTOR)?;
        attach::Devices::prepare(&mut programs)?;
        if let Ok(cgroup_root) = &cgroup {
            let options = Options { cgroup_root: cgroup_root.clone(), ..options.clone() };
            attach::Sockets::prepare(&options, &mut programs)?;
        }
        Ok(())
    };
    Checkup {
        programs: privileges.is_ok().then(load),
        must_mount_bpffs: preflight::must_mount_bpffs(&options.pins.pin_dir),
        has_pins: if pins.exist() { pins.check_layout().map(|()| true) } else { Ok(false) },
        privileges,
        cgroup,
    }
}
