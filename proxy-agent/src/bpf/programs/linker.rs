//! From the embedded object to programs in the kernel.
//!
//! aya's loader cannot load a program that calls kernel functions, and takes 15 MiB to parse the
//! kernel's types whether it needs them or not. So only its parser and its relocation are used.

use std::{
    collections::HashMap,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use anyhow::{Context, Result, anyhow, bail};
use aya_obj::{Object, ProgramSection, generated::bpf_prog_type::*};

use super::{OBJECT, Symbols, maps};
use crate::{
    bpf::{
        pins::Pins,
        sys::{self, AttachType, Image, Rejection},
    },
    options::Options,
};

pub struct Linker {
    object: Object,
    btf: OwnedFd,
    /// The maps, by symbol. The relocated instructions hold these descriptors' numbers.
    pub maps: HashMap<String, OwnedFd>,
    pub symbols: Symbols,
}

impl Linker {
    pub fn new(options: &Options, pins: Option<&Pins>, symbols: Symbols) -> Result<Self> {
        let mut object = Object::parse(OBJECT)?;
        let level = [if options.bpf_log { u8::MAX } else { 0 }];
        object.patch_map_data([(aya_log::LEVEL, (&level[..], true))].into())?;
        let features = aya::features().btf().context(
            "the kernel takes no BTF; the agent needs Linux 6.1 or later with CONFIG_BPF_SYSCALL",
        )?;
        let btf = object.fixup_and_sanitize_btf(features)?.context("the programs have no BTF")?;
        let btf = sys::load_btf(&btf.to_bytes()).context("the kernel refused the programs' BTF")?;

        let code = object.functions.keys().map(|&(section, _)| section).collect();
        let mut definitions = std::mem::take(&mut object.maps);
        for (name, definition) in &mut definitions {
            maps::fit(name, definition, options)?;
        }
        let open = |(name, definition): (&String, _)| {
            let map = maps::open(name, definition, btf.as_fd(), pins).with_context(|| {
                format!(
                    "the kernel refused the map {name}; the agent needs Linux 6.1 or later with \
                     CONFIG_BPF_SYSCALL"
                )
            });
            Ok((name.clone(), map?))
        };
        let maps: HashMap<_, _> = definitions.iter().map(open).collect::<Result<_>>()?;
        let bound = definitions
            .iter()
            .filter_map(|(name, map)| Some((name.as_str(), maps.get(name)?.as_raw_fd(), map)));
        object.relocate_maps(bound, &code)?;
        object.relocate_calls(&code)?;
        Ok(Self { object, btf, maps, symbols })
    }

    pub fn load(&self, name: &str) -> Result<OwnedFd> {
        let program = self.object.programs.get(name).context("no such program")?;
        let function =
            self.object.functions.get(&program.function_key()).context("no such code")?;
        let (kind, hook) = match program.section {
            ProgramSection::SchedClassifier => (BPF_PROG_TYPE_SCHED_CLS, None),
            ProgramSection::CgroupSockAddr { attach_type } => {
                (BPF_PROG_TYPE_CGROUP_SOCK_ADDR, Some(attach_type.into()))
            }
            ProgramSection::Xdp { .. } => (BPF_PROG_TYPE_XDP, Some(AttachType::BPF_XDP)),
            ProgramSection::SockOps => (BPF_PROG_TYPE_SOCK_OPS, None),
            _ => bail!("the program {name} is of an unexpected type"),
        };
        let image = Image {
            name,
            license: &program.license,
            kind,
            hook,
            instructions: &self.symbols.link(&function.instructions),
            types: Some((self.btf.as_fd(), function)),
            modules: &self.symbols.modules,
        };
        sys::load_program(&image).map_err(|rejection| refusal(name, rejection))
    }
}

/// Keeps the verifier's reason, and leaves its dump of instructions to the debug log.
fn refusal(name: &str, Rejection { error, log }: Rejection) -> anyhow::Error {
    tracing::debug!("the verifier's log for {name}:\n{log}");
    let is_statistics = |line: &&str| {
        ["processed ", "verification time", "stack depth", "subprog "]
            .iter()
            .any(|start| line.starts_with(start))
    };
    let reason =
        log.lines().rfind(|line| !is_statistics(line)).map_or(error.to_string(), Into::into);
    anyhow!(
        "the kernel refused the program {name} ({reason}); the agent needs Linux 6.1 or later with \
         CONFIG_BPF_JIT, CONFIG_CGROUP_BPF and CONFIG_NET_CLS_BPF. -v=4 shows the verifier's log"
    )
}
