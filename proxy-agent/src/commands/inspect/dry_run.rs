//! Tries what an agent does as it starts, without pinning, mounting or attaching anything.

use std::path::PathBuf;

use anyhow::Result;

use proxy_common::{base::symbol::Feature, node::nat::Engine};

use crate::{
    bpf::{pins::Pins, preflight, programs::Programs},
    dataplane::nat::Nat,
    features::{offload, xdp},
    host::Inventory,
    options::{OffloadMode, Options, SocketLb},
};

pub struct DryRun {
    pub privileges: Result<()>,
    /// Whether the agent would have to mount a BPF file system.
    pub must_mount_bpffs: Result<bool>,
    /// Whether there are pins to adopt.
    pub has_pins: Result<bool>,
    /// `None` with `--socket-lb=off`.
    pub cgroup: Result<Option<PathBuf>>,
    /// `None` without the privileges or a NAT engine.
    pub programs: Option<Result<()>>,
    /// The engine of new flows. `None` without the privileges to tell.
    pub engine: Option<Result<Engine>>,
    /// What the socket programs cannot see on this kernel.
    pub no_socket_path: Option<String>,
    /// Why no flow would be offloaded, although the options ask for the offload.
    pub no_offload: Option<String>,
    /// The result for each of `--xdp-devices`.
    pub xdp: Vec<Result<()>>,
}

pub fn dry_run(options: &Options, inventory: &Inventory) -> DryRun {
    let (privileges, pins) = (preflight::privileges(), Pins::at(&options.pins.pin_dir));
    let cgroup = (options.socket_lb != SocketLb::Off)
        .then(|| preflight::cgroup_root(options.cgroup_root.as_deref()))
        .transpose();
    let (mut programs, mut engine, mut no_socket_path, mut no_offload) = (None, None, None, None);
    match privileges.is_ok().then(|| Nat::assess(options.nat)) {
        Some(Ok((nat, symbols))) => {
            engine = Some(nat.verdict().map(|()| nat.engine()));
            let cause =
                symbols.lack(Feature::Sockets).filter(|_| options.socket_lb != SocketLb::Off);
            no_socket_path = cause.map(preflight::no_socket_path);
            no_offload = offload::why_off(&symbols, inventory)
                .filter(|_| options.offload != OffloadMode::Off);
            let load = |()| Programs::unpinned(options, symbols)?.load_usual(options);
            programs = Some(preflight::preemption().and_then(load));
        }
        Some(Err(error)) => engine = Some(Err(error)),
        None => {}
    }
    DryRun {
        programs,
        engine,
        no_socket_path,
        no_offload,
        xdp: options.xdp_devices().map(|name| xdp::check(name, inventory)).collect(),
        must_mount_bpffs: preflight::must_mount_bpffs(&options.pins.pin_dir),
        has_pins: if pins.exist() { pins.check_layout().map(|_| true) } else { Ok(false) },
        privileges,
        cgroup,
    }
}
