//! A model of EKS's network policy for IPv4 UDP: TC programs on a pod's veth that record what it
//! sends, admit only the mirrored tuple, and end the chain.

use std::os::fd::{AsFd, AsRawFd};

use aya::maps::MapData;
use tests::{
    Node, Pod,
    bpf::{Instruction, Kind, Program, call, exit_with, op, set},
};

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
        Program::load(Kind::Tc, &program(&map, hook == "ingress")).pin(node, &path);
        node.sh(&format!(
            "tc qdisc replace dev {device} clsact
             tc filter add dev {device} {hook} prio 1 handle 1 bpf direct-action object-pinned {path}"
        ));
    }
}
