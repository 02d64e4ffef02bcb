//! Counts stack as Linux 6.1's verifier does. Later kernels count less, and so would hide a chain of
//! calls that has grown too deep.

use std::collections::HashMap;

use aya_obj::generated::bpf_insn;
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionIndex, SymbolKind};

use crate::bpf::programs::{CATALOG, OBJECT};

/// The verifier allows 512 bytes and 8 frames. The rest is for features to come.
const MOST_BYTES: u64 = 416;
const MOST_FRAMES: usize = 7;

const INSTRUCTION: u64 = size_of::<bpf_insn>() as u64;
const FRAME_POINTER: u8 = 10;

/// A function's section, and its offset in that.
type Place = (SectionIndex, u64);

struct Function {
    name: String,
    frame: u64,
    /// Includes the callbacks that the function hands to helpers.
    callees: Vec<Place>,
}

struct Instruction {
    code: u8,
    dst: u8,
    src: u8,
    offset: i64,
    immediate: i64,
}

impl Instruction {
    fn decode(bytes: &[u8]) -> Self {
        Self {
            code: bytes[0],
            dst: bytes[1] & 0xf,
            src: bytes[1] >> 4,
            offset: bytemuck::pod_read_unaligned::<i16>(&bytes[2..4]).into(),
            immediate: bytemuck::pod_read_unaligned::<i32>(&bytes[4..8]).into(),
        }
    }
}

/// The lowest byte that the code addresses, rounded as the verifier does.
fn frame_size(code: &[Instruction]) -> u64 {
    const MOVE: u8 = 0xbf;
    const ADD: u8 = 0x07;
    let offsets = code.iter().enumerate().filter_map(|(at, it)| match it.code & 7 {
        1 if it.src == FRAME_POINTER => Some(it.offset),
        2 | 3 if it.dst == FRAME_POINTER => Some(it.offset),
        _ if it.code == MOVE && it.src == FRAME_POINTER => {
            let add = code[at..].iter().find(|next| next.code == ADD && next.dst == it.dst);
            Some(add?.immediate)
        }
        _ => None,
    });
    offsets.min().unwrap_or(0).unsigned_abs().max(1).next_multiple_of(32)
}

fn functions() -> HashMap<Place, Function> {
    const CALL: u8 = 0x85;
    const LOAD_ADDRESS: u8 = 0x18;
    let object = object::File::parse(OBJECT).unwrap();
    let function = |symbol: object::Symbol| {
        let section = object.section_by_index(symbol.section_index()?).unwrap();
        let bytes = section.data_range(symbol.address(), symbol.size()).unwrap()?;
        let code: Vec<_> = bytes.chunks(INSTRUCTION as usize).map(Instruction::decode).collect();
        let targets: HashMap<_, _> =
            section.relocations().map(|(at, to)| (at, to.target())).collect();
        let addresses = (symbol.address()..).step_by(INSTRUCTION as usize);
        let callees = addresses.zip(&code).filter_map(|(at, it)| {
            let (section, base) = match targets.get(&at) {
                Some(&RelocationTarget::Symbol(index)) => {
                    let target = object.symbol_by_index(index).unwrap();
                    (target.section_index()?, target.address())
                }
                _ => (section.index(), at),
            };
            let is_code = object.section_by_index(section).unwrap().name() == Ok(".text");
            let distance = match it.code {
                CALL if it.src == 1 => (it.immediate + 1) * INSTRUCTION as i64,
                LOAD_ADDRESS if is_code && targets.contains_key(&at) => it.immediate,
                _ => return None,
            };
            Some((section, base.checked_add_signed(distance)?))
        });
        let name = format!("{:#}", rustc_demangle::demangle(symbol.name().unwrap()));
        let function = Function { name, frame: frame_size(&code), callees: callees.collect() };
        Some(((section.index(), symbol.address()), function))
    };
    object.symbols().filter(|it| it.kind() == SymbolKind::Text).filter_map(function).collect()
}

/// Every chain of calls from a function down.
fn chains<'a>(all: &'a HashMap<Place, Function>, top: &'a Function) -> Vec<Vec<&'a Function>> {
    let below = top.callees.iter().flat_map(|callee| chains(all, &all[callee]));
    below.chain([Vec::new()]).map(|chain| [vec![top], chain].concat()).collect()
}

#[test]
fn every_program_leaves_room_on_the_stack_of_linux_6_1() {
    let (all, mut excesses) = (functions(), Vec::new());
    let bytes = |chain: &[&Function]| chain.iter().map(|it| it.frame).sum::<u64>();
    for (_, name) in CATALOG {
        let chains = chains(&all, all.values().find(|it| it.name == *name).expect(name));
        let largest = chains.iter().max_by_key(|chain| bytes(chain)).unwrap();
        let longest = chains.iter().max_by_key(|chain| chain.len()).unwrap();
        println!("{name}: {} bytes, {} frames", bytes(largest), longest.len());
        for chain in [largest, longest] {
            if bytes(chain) > MOST_BYTES || chain.len() > MOST_FRAMES {
                excesses.extend(chain.iter().map(|it| format!("{:4} {}\n", it.frame, it.name)));
                excesses.push("\n".into());
            }
        }
        if *name == "kep_ingress" {
            assert!(longest.len() > 3, "the calls were not found");
        }
    }
    assert!(excesses.is_empty(), "these chains are too deep:\n{}", excesses.concat());
}
