//! Finds the programs' symbols in the running kernel's type information.

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail};
use aya_obj::generated::{BPF_PSEUDO_KFUNC_CALL, bpf_insn, bpf_prog_type};
use btf_rs::{Backend, Btf, Type};
use nix::sys::memfd::{MFdFlags, memfd_create};
use proxy_common::base::symbol::{Definition, Feature, Symbol};

use crate::bpf::sys::{self, Image};

const FOLDER: &str = "/sys/kernel/btf";
/// Each module has its own BTF file once it is loaded, unless it is built in.
const MODULES: [&str; 2] = ["nf_conntrack", "nf_nat"];

const CALL: u8 = 0x85;
const MOVE: u8 = 0xb7;

#[derive(Clone, Copy)]
enum Value {
    Constant(u32),
    Helper(i32),
    /// A kernel function's BTF id. `module` is zero for the kernel's own BTF, and otherwise counts
    /// into [`Symbols::modules`] from one.
    Function {
        id: u32,
        module: i16,
    },
}

#[derive(Default)]
pub struct Symbols {
    /// The value of each symbol, by its placeholder.
    values: HashMap<i32, Value>,
    pub(super) modules: Vec<OwnedFd>,
    /// The features that the kernel lacks, each with the reason.
    lacks: Vec<(Feature, String)>,
}

impl Symbols {
    pub fn resolve() -> Self {
        let mut symbols = Self::default();
        let kernel = symbols.read_types().and_then(Types::index);
        for feature in Feature::ALL {
            let kernel = kernel.as_ref().map_err(|error| anyhow!("{error:#}"));
            match kernel.and_then(|types| resolve(feature, types)) {
                Ok(values) => symbols.values.extend(values),
                Err(error) => symbols.lacks.push((feature, format!("{error:#}"))),
            }
        }
        symbols
    }

    /// Why the programs must do without a feature.
    pub fn lack(&self, feature: Feature) -> Option<&str> {
        self.lacks.iter().find(|(lacking, _)| *lacking == feature).map(|(_, cause)| &**cause)
    }

    /// Returns whether the programs had the feature until now.
    pub(super) fn give_up(&mut self, feature: Feature, cause: &str) -> bool {
        let had_it = self.lack(feature).is_none();
        if had_it {
            for (symbol, ..) in Symbol::ALL.iter().filter(|(_, of, _)| *of == feature) {
                self.values.remove(&symbol.placeholder());
            }
            self.lacks.push((feature, cause.into()));
        }
        had_it
    }

    fn read_types(&mut self) -> Result<Vec<Btf>> {
        let path = Path::new(FOLDER).join("vmlinux");
        let kernel = map_types(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut modules = Vec::new();
        for name in MODULES.into_iter().filter(|name| path.with_file_name(name).exists()) {
            let failure = || format!("cannot read the BTF of the module {name}");
            modules.push(
                Btf::from_split_file(path.with_file_name(name), &kernel).with_context(failure)?,
            );
            self.modules.push(sys::module_btf(name).with_context(failure)?);
        }
        Ok([kernel].into_iter().chain(modules).collect())
    }

    /// Replaces each call to a placeholder.
    pub(super) fn link(&self, instructions: &[bpf_insn]) -> Vec<bpf_insn> {
        let is_placeholder = |call: &bpf_insn| {
            (call.code, call.src_reg()) == (CALL, 0)
                && Symbol::ALL.iter().any(|(symbol, ..)| symbol.placeholder() == call.imm)
        };
        let link = |original: &bpf_insn| match self.values.get(&original.imm) {
            _ if !is_placeholder(original) => *original,
            None => instruction(MOVE, [0, 0], 0, 0),
            Some(&Value::Constant(value)) => instruction(MOVE, [0, 0], 0, value as i32),
            Some(&Value::Helper(number)) => instruction(CALL, [0, 0], 0, number),
            Some(&Value::Function { id, module }) => {
                instruction(CALL, [0, BPF_PSEUDO_KFUNC_CALL as u8], module, id as i32)
            }
        };
        instructions.iter().map(link).collect()
    }
}

/// Memory-maps a copy of the BTF. Parsing every type would take 30 MiB, and kernels before 6.16
/// cannot map the file itself.
fn map_types(path: &Path) -> Result<Btf> {
    let mut copy = File::from(memfd_create("btf", MFdFlags::MFD_CLOEXEC)?);
    io::copy(&mut File::open(path)?, &mut copy)?;
    Ok(Btf::from_file_with_backend(format!("/proc/self/fd/{}", copy.as_raw_fd()), Backend::Mmap)?)
}

fn resolve(feature: Feature, types: &Types) -> Result<Vec<(i32, Value)>> {
    if matches!(feature, Feature::Memory | Feature::Sockets | Feature::Packets) {
        try_reading_memory()?;
    }
    let symbols = Symbol::ALL.iter().filter(|(_, of, _)| *of == feature);
    let define = |&(symbol, _, definition): &(Symbol, _, _)| {
        let value = match definition {
            Definition::Presence => Value::Constant(1),
            Definition::Helper(number) => Value::Helper(number),
            Definition::End(name) => {
                let Type::Struct(it) = &types.find(name)?.2 else {
                    bail!("{name} is no structure")
                };
                Value::Constant(it.size().next_multiple_of(32) as u32)
            }
            Definition::Function(name) => {
                let &(module, id, _) = types.find(name)?;
                Value::Function { id, module: module as i16 }
            }
            Definition::Offset(name, path) => {
                let (module, _, start) = types.find(name)?;
                let offset = offset(&types.all[*module], start.clone(), path);
                Value::Constant(offset.with_context(|| format!("it has no {name}.{path}"))?)
            }
        };
        Ok((symbol.placeholder(), value))
    };
    symbols.map(define).collect()
}

/// The kernel's types, and then each module's.
struct Types {
    all: Vec<Btf>,
    /// For each name that a symbol has: which BTF defines it, and its id and type there.
    named: HashMap<String, (usize, u32, Type)>,
}

impl Types {
    /// Finds all names in one pass. A search for one name reads every type too.
    fn index(all: Vec<Btf>) -> Result<Self> {
        let wanted = Symbol::ALL.iter().filter_map(|&(.., definition)| match definition {
            Definition::Function(name) => Some((true, name)),
            Definition::Offset(name, _) | Definition::End(name) => Some((false, name)),
            Definition::Presence | Definition::Helper(_) => None,
        });
        let (wanted, mut named) = (BTreeSet::from_iter(wanted), HashMap::new());
        for (place, btf) in all.iter().enumerate() {
            let (first, last) = btf.split().unwrap_or(btf.base()).type_id_range();
            for id in first..=last {
                let found = btf.resolve_type_by_id(id)?;
                let (is_function, name) = match &found {
                    Type::Func(it) => (true, btf.resolve_name(it)?),
                    Type::Struct(it) => (false, btf.resolve_name(it).unwrap_or_default()),
                    _ => continue,
                };
                if wanted.contains(&(is_function, &*name)) {
                    named.entry(name).or_insert((place, id, found));
                }
            }
        }
        Ok(Self { all, named })
    }

    fn find(&self, name: &str) -> Result<&(usize, u32, Type)> {
        self.named.get(name).with_context(|| format!("its BTF has no {name}"))
    }
}

/// Follows a path such as `tuplehash[1].tuple` from a structure.
fn offset(btf: &Btf, mut current: Type, path: &str) -> Option<u32> {
    let mut offset = 0;
    for step in path.split(['.', '[']) {
        let distance;
        (distance, current) = match (step.strip_suffix(']'), &current) {
            (Some(index), Type::Array(array)) => {
                let element = underlying(btf, btf.resolve_chained_type(array).ok()?)?;
                let size = match &element {
                    Type::Struct(it) => it.size(),
                    Type::Ptr(_) => size_of::<usize>(),
                    _ => return None,
                };
                (index.parse::<u32>().ok()? * size as u32, element)
            }
            _ => member(btf, &current, step)?,
        };
        offset += distance;
    }
    Some(offset)
}

/// A member's offset and type. The member may be within an anonymous structure or union.
fn member(btf: &Btf, of: &Type, name: &str) -> Option<(u32, Type)> {
    let (Type::Struct(of) | Type::Union(of)) = of else { return None };
    of.members.iter().find_map(|it| {
        let (offset, kind) =
            (it.bit_offset() / 8, underlying(btf, btf.resolve_chained_type(it).ok()?)?);
        match &*btf.resolve_name(it).unwrap_or_default() {
            "" => member(btf, &kind, name).map(|(within, kind)| (offset + within, kind)),
            own => (own == name).then_some((offset, kind)),
        }
    })
}

fn underlying(btf: &Btf, of: Type) -> Option<Type> {
    match &of {
        Type::Typedef(_) | Type::Const(_) | Type::Volatile(_) | Type::TypeTag(_) => {
            underlying(btf, btf.resolve_chained_type(of.as_btf_type()?).ok()?)
        }
        _ => Some(of),
    }
}

/// Lockdown's confidentiality mode withholds `bpf_probe_read_kernel`. From a pod, only loading a
/// program shows that.
fn try_reading_memory() -> Result<()> {
    const COPY: u8 = 0xbf;
    const ADD: u8 = 0x07;
    const EXIT: u8 = 0x95;
    const PROBE_READ_KERNEL: i32 = 113;
    let instructions = [
        instruction(COPY, [1, 10], 0, 0),
        instruction(ADD, [1, 0], 0, -8),
        instruction(MOVE, [2, 0], 0, 8),
        instruction(MOVE, [3, 0], 0, 0),
        instruction(CALL, [0, 0], 0, PROBE_READ_KERNEL),
        instruction(EXIT, [0, 0], 0, 0),
    ];
    let image = Image {
        name: "kep_probe",
        license: c"GPL",
        kind: bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS,
        hook: None,
        instructions: &instructions,
        types: None,
        modules: &[],
    };
    let loaded = sys::load_program(&image);
    loaded.map(drop).map_err(|_| anyhow!("it lets no program read its memory, as under lockdown"))
}

fn instruction(code: u8, [to, from]: [u8; 2], off: i16, imm: i32) -> bpf_insn {
    bpf_insn {
        code,
        _bitfield_align_1: [],
        _bitfield_1: bpf_insn::new_bitfield_1(to, from),
        off,
        imm,
    }
}
