//! A model of EKS's network policy for IPv4 UDP: TC programs on a pod's veth that record what it
//! sends, admit only the mirrored tuple, and end the chain.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
};

use aya::maps::MapData;
use tests::{Node, Pod};

type Instruction = [u8; 8];

fn op(code: u8, to: u8, from: u8, offset: i16, value: i32) -> Instruction {
    let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), value.to_ne_bytes());
    [code, from << 4 | to, a, b, c, d, e, f]
}

fn set(to: u8, value: i32) -> Instruction {
    op(0xb7, to, 0, 0, value)
}

fn call(helper: i32) -> Instruction {
    op(0x85, 0, 0, 0, helper)
}

fn exit_with(verdict: i32) -> [Instruction; 2] {
    [set(0, verdict), op(0x95, 0, 0, 0, 0)]
}

fn point_at_stack(register: u8, offset: i32) -> [Instruction; 2] {
    [op(0xbf, register, 10, 0, 0), op(0x07, register, 0, 0, offset)]
}

/// The pod's address and port come first in the key, whichever way the packet goes.
fn program(map: &MapData, is_from_pod: bool) -> Vec<Instruction> {
    const PASS: i32 = 0;
    const DROP: i32 = 2;
    let mut code = vec![op(0xbf, 6, 1, 0, 0)];
    // The Ethernet type, and then the IP protocol.
    for (load, offset, wanted) in [(0x28, 12, 0x0800), (0x30, 23, 17)] {
        code.extend([op(load, 0, 0, 0, offset), op(0x15, 0, 0, 2, wanted)]);
        code.extend(exit_with(PASS));
    }
    let (source, destination) = ([(0x20, 26), (0x28, 34)], [(0x20, 30), (0x28, 36)]);
    let fields = if is_from_pod { [source, destination] } else { [destination, source] };
    for ((load, offset), place) in fields.concat().into_iter().zip([-16, -12, -8, -4]) {
        code.extend([op(load, 0, 0, 0, offset), op(0x63, 10, 0, place, 0)]);
    }
    code.extend([op(0x18, 1, 1, 0, map.fd().as_fd().as_raw_fd()), op(0, 0, 0, 0, 0)]);
    code.extend(point_at_stack(2, -16));
    if is_from_pod {
        code.extend(point_at_stack(3, -16).into_iter().chain([set(4, 0), call(2)]));
    } else {
        code.extend([call(1), op(0x55, 0, 0, 2, 0)].into_iter().chain(exit_with(DROP)));
    }
    code.extend(exit_with(PASS));
    code
}

pub fn attach(node: &Node, pod: &Pod) {
    node.sh(
        "bpftool map create /sys/fs/bpf/policy type hash key 16 value 4 entries 1024 name policy",
    );
    let map = MapData::from_pin(node.path("/sys/fs/bpf/policy")).unwrap();
    for hook in ["ingress", "egress"] {
        let (path, device) = (format!("/sys/fs/bpf/policy-{hook}"), pod.device());
        let pin = CString::new(node.path(&path).as_os_str().as_bytes()).unwrap();
        load_and_pin(&program(&map, hook == "ingress"), &pin).unwrap();
        node.sh(&format!(
            "tc qdisc replace dev {device} clsact
             tc filter add dev {device} {hook} prio 1 handle 1 bpf direct-action object-pinned {path}"
        ));
    }
}

#[expect(unsafe_code)]
fn load_and_pin(code: &[Instruction], path: &CString) -> io::Result<()> {
    const LOAD: i32 = 5;
    const PIN: i32 = 6;
    const CLASSIFIER: u64 = 3;
    // SAFETY: the callers pass `union bpf_attr` by words, with pointers that outlive the call.
    let bpf = |command: i32, words: &[u64]| match unsafe {
        libc::syscall(libc::SYS_bpf, command, words.as_ptr(), size_of_val(words))
    } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    };
    let kind_and_length = (code.len() as u64) << 32 | CLASSIFIER;
    let program = bpf(LOAD, &[kind_and_length, code.as_ptr() as u64, c"GPL".as_ptr() as u64])?;
    // SAFETY: the command has just returned this descriptor.
    let program = unsafe { OwnedFd::from_raw_fd(program) };
    bpf(PIN, &[path.as_ptr() as u64, program.as_raw_fd() as u64]).map(drop)
}
