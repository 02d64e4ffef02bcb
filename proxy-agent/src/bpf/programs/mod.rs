//! Loads the embedded kernel programs.

mod linker;
mod maps;
mod symbols;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    thread,
};

use anyhow::{Context, Result, ensure};
use linker::Linker;
pub use maps::lru_capacity;
use proxy_common::base::symbol::Feature;
use proxy_common::catalog::{
    Call::*,
    Family::*,
    Hook::{self, *},
    Link::{self, *},
    Role,
};

pub use symbols::Symbols;

use super::{
    log,
    map::Folder,
    pins::Pins,
    sys::{self, RawMap},
};
use crate::options::{Options, SocketLb};

macro_rules! catalog {
    ($($name:ident: $role:ident $(($($detail:ident),+))? in $_section:literal;)*) => {
        pub const CATALOG: &[(Role, &str)] =
            &[$((Role::$role $(($($detail),+))?, stringify!($name))),*];
    };
}

proxy_common::for_each_program!(catalog);

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("PROXY_EBPF_OBJECT"));

pub struct Programs {
    linker: Linker,
    loaded: HashMap<Role, Loaded>,
    /// The loaded programs that have yet to be pinned.
    unpublished: Vec<Role>,
    /// Whether devices get the programs that hand over from an earlier release.
    pub is_handing_over: bool,
    /// Whether each program must keep every map alive, for the [`super::anchor`].
    is_anchor: bool,
}

pub struct Loaded {
    pub name: &'static str,
    pub id: u32,
    fd: OwnedFd,
}

impl Loaded {
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Programs {
    /// Creates the maps that are not pinned yet, and adopts the others.
    pub fn open(options: &Options, pins: &Pins, symbols: Symbols) -> Result<Self> {
        Self::new(options, Some(pins), symbols)
    }

    /// Programs and maps that vanish with this value.
    pub fn unpinned(options: &Options, symbols: Symbols) -> Result<Self> {
        Self::new(options, None, symbols)
    }

    fn new(options: &Options, pins: Option<&Pins>, symbols: Symbols) -> Result<Self> {
        let linker = Linker::new(options, pins, symbols)?;
        Ok(Self {
            linker,
            loaded: HashMap::new(),
            unpublished: Vec::new(),
            is_handing_over: false,
            is_anchor: pins.is_some_and(Pins::is_anchored),
        })
    }

    /// An unused map with the types of a table.
    pub fn shape(&self, table: &str) -> Result<RawMap> {
        Ok(RawMap::new(self.linker.maps.get(table).context("no such table")?.try_clone()?)?)
    }

    pub fn symbols(&self) -> &Symbols {
        &self.linker.symbols
    }

    /// Has the packet programs loaded anew, for a kernel that has gained a feature.
    pub fn relink(&mut self, symbols: Symbols) {
        self.linker.symbols = symbols;
        self.loaded.retain(|role, _| !matches!(role, Role::Packet(..) | Role::Xdp));
        self.unpublished.retain(|role| self.loaded.contains_key(role));
    }

    /// Loads a program on first use: the verifier takes its time, and some are rarely needed.
    pub fn get(&mut self, role: Role) -> Result<&Loaded> {
        if !self.loaded.contains_key(&role) {
            self.load(|it| it == role)?;
        }
        self.loaded.get(&role).context("no such program")
    }

    pub fn for_device(&mut self, hook: Hook, link: Link) -> Result<&Loaded> {
        self.get(if self.is_handing_over {
            Role::Handover(hook, link)
        } else {
            Role::Packet(hook, link)
        })
    }

    /// Starts the timers that expire flows and handshakes, or takes them over from an earlier agent.
    pub fn start_collector(&mut self) -> Result<()> {
        let failed = sys::run(self.get(Role::Collector)?.fd(), &[0; 16])?;
        ensure!(failed == 0, "the kernel cannot start the collector's timer; check its memory");
        Ok(())
    }

    /// Loads what every node needs.
    pub fn load_usual(&mut self, options: &Options) -> Result<()> {
        self.load(|role| match role {
            Role::Socket(..) | Role::SocketOps => options.socket_lb != SocketLb::Off,
            Role::Packet(_, link) => link == Ethernet,
            Role::Xdp => options.has_xdp(),
            Role::Collector | Role::HookCounter => true,
            Role::Gateway | Role::Handover(..) | Role::Importer => false,
        })?;
        if options.bpf_log {
            log::forward(self.get(Role::Packet(Ingress, Ethernet))?.id)?;
        }
        Ok(())
    }

    /// Loads programs in parallel. If the verifier refuses one, tries again without the kernel
    /// features that only the shortcuts need.
    pub fn load(&mut self, is_wanted: impl Fn(Role) -> bool) -> Result<()> {
        let mut outcome = self.try_to_load(&is_wanted);
        for (feature, what) in
            [(Feature::Conntrack, "conntrack's kfuncs"), (Feature::Packets, "the offload")]
        {
            if let Err(error) = &outcome
                && self.linker.symbols.give_up(feature, &format!("{error:#}"))
            {
                tracing::warn!("loading the programs again, without {what}: {error:#}");
                outcome = self.try_to_load(&is_wanted);
            }
        }
        outcome
    }

    fn try_to_load(&mut self, is_wanted: impl Fn(Role) -> bool) -> Result<()> {
        let Self { linker, loaded, unpublished, is_anchor, .. } = self;
        let wanted =
            CATALOG.iter().filter(|(role, _)| is_wanted(*role) && !loaded.contains_key(role));
        let verify = |name| {
            let fd = linker.load(name)?;
            if *is_anchor {
                linker.maps.values().try_for_each(|map| sys::bind_map(fd.as_fd(), map.as_fd()))?;
            }
            anyhow::Ok(Loaded { name, id: sys::program_id(fd.as_fd())?, fd })
        };
        let outcomes = thread::scope(|scope| {
            let start = |&(role, name)| {
                thread::Builder::new().spawn_scoped(scope, move || (role, verify(name)))
            };
            let threads = wanted.map(start).collect::<io::Result<Vec<_>>>()?;
            anyhow::Ok(Vec::from_iter(threads.into_iter().map(|thread| thread.join())))
        })?;
        for outcome in outcomes {
            let (role, program) = outcome.ok().context("the loader has crashed")?;
            loaded.insert(role, program?);
            unpublished.extend(Some(role).filter(|it| {
                !matches!(it, Role::Handover(..) | Role::Importer | Role::HookCounter)
            }));
        }
        Ok(())
    }

    /// Pins the loaded programs, in place of an earlier agent's.
    pub fn publish(&mut self, pins: &Pins) -> io::Result<()> {
        for program in self.unpublished.iter().map(|role| &self.loaded[role]) {
            pins.pin(Folder::Programs, program.name, program.fd())?;
        }
        self.unpublished.clear();
        Ok(())
    }
}
