//! Loads the embedded kernel programs.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    thread,
};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapData},
    programs::{Program, ProgramError},
};

use super::{
    Options, bpf_log, map,
    pins::{Folder, Pins},
    sys::RawMap,
    table::slots_name,
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("PROXY_EBPF_OBJECT"));

pub struct Programs {
    object: Ebpf,
    pins: Option<Pins>,
    loaded: HashMap<&'static str, Loaded>,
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
    pub fn open(options: &Options, pins: &Pins) -> Result<Self> {
        Self::new(options, Some(pins))
    }

    /// Programs and maps that vanish with this value.
    pub fn unpinned(options: &Options) -> Result<Self> {
        Self::new(options, None)
    }

    fn new(options: &Options, pins: Option<&Pins>) -> Result<Self> {
        let slots = map::TABLES.map(slots_name);
        let fast_path = u8::from(options.fast_path);
        let log_level = if options.bpf_log { u8::MAX } else { 0 };
        let mut loader = EbpfLoader::new();
        // The programs use no kernel types, so there is nothing to relocate.
        loader.btf(None);
        loader.override_global("FAST_PATH", &fast_path, true);
        loader.override_global(aya_log::LEVEL, &log_level, true);
        if let Some(pins) = pins {
            for name in map::FIXED {
                loader.map_pin_path(name, pins.path(Folder::Maps, name));
            }
            for name in slots.iter().map(String::as_str).chain(map::INTERNAL) {
                loader.map_pin_path(name, pins.path(Folder::Internal, name));
            }
        }
        let mut object = loader.load(OBJECT).context(
            "the kernel refused the BPF maps; the agent needs Linux 6.1 or later with CONFIG_BPF_SYSCALL",
        )?;
        if options.bpf_log {
            bpf_log::forward(&mut object)?;
        }
        Ok(Self { object, pins: pins.cloned(), loaded: HashMap::new() })
    }

    /// An unused map with the types of a table.
    pub fn shape(&self, table: &str) -> Result<RawMap> {
        let Some(Map::HashMap(data)) = self.object.map(table) else { bail!("no such table") };
        Ok(RawMap::new(MapData::fd(data).as_fd().try_clone_to_owned()?)?)
    }

    /// Loads a program on first use: the verifier takes its time, and some are rarely needed.
    pub fn get(&mut self, name: &'static str) -> Result<&Loaded> {
        if !self.loaded.contains_key(name) {
            self.load(&[name])?;
        }
        self.loaded.get(name).context("no such program")
    }

    /// Loads programs side by side.
    pub fn load(&mut self, names: &[&'static str]) -> Result<()> {
        let Self { object, pins, loaded } = self;
        let wanted = object
            .programs_mut()
            .filter_map(|(name, program)| Some((*names.iter().find(|it| **it == name)?, program)));
        let outcomes = thread::scope(|scope| {
            let start = |(name, program)| {
                thread::Builder::new().spawn_scoped(scope, move || verify(name, program))
            };
            let threads = wanted.map(start).collect::<io::Result<Vec<_>>>()?;
            anyhow::Ok(Vec::from_iter(threads.into_iter().map(|thread| thread.join())))
        })?;
        for outcome in outcomes {
            let program = outcome.ok().context("the loader has crashed")??;
            if let Some(pins) = pins {
                pins.pin(Folder::Programs, program.name, program.fd())?;
            }
            loaded.insert(program.name, program);
        }
        Ok(())
    }
}

fn verify(name: &'static str, program: &mut Program) -> Result<Loaded> {
    let result = match program {
        Program::SchedClassifier(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        _ => bail!("the program {name} is of an unexpected type"),
    };
    match result {
        Ok(()) | Err(ProgramError::AlreadyLoaded) => {}
        Err(error) => return Err(refusal(name, error)),
    }
    Ok(Loaded { name, id: program.info()?.id(), fd: program.fd()?.as_fd().try_clone_to_owned()? })
}

/// Keeps the verifier's reason, and leaves its dump of instructions to the debug log.
fn refusal(name: &str, error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else {
        return anyhow!(error).context(format!("cannot load the program {name}"));
    };
    let log = verifier_log.to_string();
    tracing::debug!("the verifier's log for {name}:\n{log}");
    let is_statistics = |line: &&str| {
        ["processed ", "verification time", "stack depth", "subprog "]
            .iter()
            .any(|start| line.starts_with(start))
    };
    let reason =
        log.lines().rfind(|line| !is_statistics(line)).map_or(io_error.to_string(), str::to_owned);
    anyhow!(
        "the kernel refused the program {name} ({reason}); the agent needs Linux 6.1 or later with \
         CONFIG_BPF_JIT, CONFIG_CGROUP_BPF and CONFIG_NET_CLS_BPF. -v=4 shows the verifier's log"
    )
}
