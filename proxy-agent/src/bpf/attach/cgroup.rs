//! The socket programs, on a cgroup.

use std::{
    fs::File,
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use proxy_common::{
    catalog::{Call, Role},
    node::nat::Engine,
};

use super::method::Method;
use crate::{
    bpf::{
        map::Folder,
        pins::Pins,
        preflight,
        programs::{CATALOG, Programs},
        sys::{
            self,
            AttachType::{self, *},
            Target,
        },
    },
    options::{Options, SocketLb},
};

const NOTE: &str = "cgroup";

/// Each socket program with its name and its hook, in the order in which they are attached.
pub(super) fn hooks() -> impl DoubleEndedIterator<Item = (Role, &'static str, AttachType)> {
    CATALOG.iter().filter_map(|&(role, name)| {
        let (call, family) = match role {
            Role::Socket(call, family) => (call, family),
            Role::SocketOps => return Some((role, name, BPF_CGROUP_SOCK_OPS)),
            _ => return None,
        };
        let by_family = match call {
            Call::PeerName => [BPF_CGROUP_INET4_GETPEERNAME, BPF_CGROUP_INET6_GETPEERNAME],
            Call::Receive => [BPF_CGROUP_UDP4_RECVMSG, BPF_CGROUP_UDP6_RECVMSG],
            Call::Connect => [BPF_CGROUP_INET4_CONNECT, BPF_CGROUP_INET6_CONNECT],
            Call::Send => [BPF_CGROUP_UDP4_SENDMSG, BPF_CGROUP_UDP6_SENDMSG],
        };
        Some((role, name, by_family[family as usize]))
    })
}

/// The cgroup that has the programs without links, if there is one.
pub(super) fn anchored(pins: &Pins) -> io::Result<Option<File>> {
    let open = |path| {
        File::open(&path)
            .map_err(|error| io::Error::other(format!("cannot open the cgroup {path}: {error}")))
    };
    pins.undo_note(NOTE).map(open).transpose()
}

pub struct Sockets {
    /// The agent does without a cgroup only under `--socket-lb=off`.
    cgroup: Option<PathBuf>,
    socket_lb: SocketLb,
}

impl Sockets {
    /// Finds the cgroup, but attaches nothing.
    pub fn prepare(options: &Options) -> Result<Self> {
        let cgroup = match preflight::cgroup_root(options.cgroup_root.as_deref()) {
            found if options.socket_lb == SocketLb::Off => found.ok(),
            found => Some(found?),
        };
        Ok(Self { cgroup, socket_lb: options.socket_lb })
    }

    pub fn has_cgroup(&self) -> bool {
        self.cgroup.is_some()
    }

    pub fn attach(&mut self, pins: &Pins, programs: &mut Programs, engine: Engine) -> Result<()> {
        let is_optional = self.socket_lb == SocketLb::Off;
        // With the conntrack engine the programs tag the node's sockets, even if they translate none.
        let wanted = self.cgroup.as_ref().filter(|_| !is_optional || engine == Engine::Conntrack);
        let Some(path) = wanted else { return keep_earlier_links(pins, programs) };
        match self.attach_to(path, pins, programs) {
            Err(error) if is_optional => {
                tracing::warn!(
                    "the node's own connections get their backends at random: {error:#}"
                );
                self.cgroup = None;
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn attach_to(&self, path: &Path, pins: &Pins, programs: &mut Programs) -> Result<()> {
        let cgroup = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let target = (Target::Cgroup(cgroup.as_fd()), cgroup.metadata()?.ino());
        let method = Method::of(pins);
        if method == Method::Unlinked {
            pins.note_undo(NOTE, &path.to_string_lossy())?;
        }
        for (role, name, hook) in hooks() {
            let attached = method.attach((pins, name), programs.get(role)?, target, hook);
            attached.with_context(|| {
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
    for (role, name, _) in hooks() {
        if let Ok(link) = sys::open_pin(&pins.path(Folder::Links, name)) {
            let (info, program) = (sys::link_info(link.as_fd())?, programs.get(role)?);
            if info.target != 0 && info.program_id != program.id {
                sys::update_link(link.as_fd(), program.fd())?;
            }
        }
    }
    Ok(())
}
