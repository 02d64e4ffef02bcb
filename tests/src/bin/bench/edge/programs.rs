//! The generator, and the bare forwarders.

use std::{
    os::fd::{AsFd, AsRawFd},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use aya::maps::{Array, IterableMap, MapData};
use nix::time::ClockId;
use tests::bpf::{Instruction, Kind, Program, call, exit_with, op, set};

pub const FRAME: usize = 64;
pub type Frame = [u8; FRAME];

const LONGEST: Duration = Duration::from_secs(20);

const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;
const XDP_TX: i32 = 3;
const TC_PASS: i32 = 0;

const LOAD_32: u8 = 0x61;
const LOAD_64: u8 = 0x79;
const STORE_32: u8 = 0x63;
const STORE_64: u8 = 0x7b;
const COPY: u8 = 0xbf;
const ADD: u8 = 0x07;
const IF_EQUAL: u8 = 0x15;
const IF_NOT_EQUAL: u8 = 0x55;

/// Makes each frame that comes back the next of a list, and sends it again. So a few frames go
/// round, and no memory is allocated for them.
pub struct Generator {
    pub program: Program,
    /// How many it has sent; what each adds to that; and when it sent the last.
    state: Array<MapData, [u64; 3]>,
}

impl Generator {
    /// Frames come back with `wrapping` more bytes, those of direct return's outer header.
    pub fn new(
        frames: &Array<MapData, Frame>,
        packets: u32,
        wrapping: i32,
        to: [u8; 6],
    ) -> Result<Self> {
        const MAP: u8 = 1;
        const VALUE: u8 = 2;
        const LOOK_UP: i32 = 1;
        const TIME: i32 = 5;
        const ADJUST_HEAD: i32 = 44;
        let state = Array::create(1, 0)?;
        let mut code = vec![
            op(COPY, 9, 1, 0, 0),
            op(LOAD_32, 2, 1, 4, 0),
            op(LOAD_32, 3, 1, 0, 0),
            op(0x1f, 2, 3, 0, 0),
        ];
        code.extend(unless(op(IF_EQUAL, 2, 0, 0, FRAME as i32 + wrapping), &exit_with(XDP_PASS)));
        if wrapping != 0 {
            code.extend([set(2, wrapping), call(ADJUST_HEAD), op(COPY, 1, 9, 0, 0)]);
        }
        code.extend(find_frame(Kind::Xdp));
        code.extend(point(8, state.map(), VALUE));
        code.extend([
            op(LOAD_64, 2, 8, 0, 0),
            op(LOAD_64, 3, 8, 8, 0),
            op(0x0f, 2, 3, 0, 0),
            op(STORE_64, 8, 2, 0, 0),
        ]);
        let finish = [&[call(TIME), op(STORE_64, 8, 0, 16, 0)][..], &exit_with(XDP_DROP)].concat();
        code.extend(unless(op(0xa5, 2, 0, 0, packets as i32), &finish));
        code.extend([op(0x97, 2, 0, 0, frames.len() as i32), op(STORE_32, 10, 2, -4, 0)]);
        code.extend(point(1, frames.map(), MAP));
        code.extend([op(COPY, 2, 10, 0, 0), op(ADD, 2, 0, 0, -4), call(LOOK_UP)]);
        code.extend(unless(op(IF_NOT_EQUAL, 0, 0, 0, 0), &exit_with(XDP_DROP)));
        code.extend(
            (0..FRAME as i16)
                .step_by(8)
                .flat_map(|at| [op(LOAD_64, 1, 0, at, 0), op(STORE_64, 6, 1, at, 0)]),
        );
        code.extend(address_to(to).into_iter().chain(exit_with(XDP_TX)));
        Ok(Self { program: Program::load(Kind::Xdp, &code), state })
    }

    /// Until now it has repeated the first frame. Returns how many came back, and in what time.
    pub fn run(&mut self) -> Result<(u64, Duration)> {
        let now = || ClockId::CLOCK_MONOTONIC.now().map(Duration::from);
        let began = now()?;
        self.state.set(0, [0, 1, 0], 0)?;
        loop {
            thread::sleep(Duration::from_millis(20));
            let [count, _, ended] = self.state.get(&0, 0)?;
            if ended != 0 {
                return Ok((count, Duration::from_nanos(ended) - began));
            }
            ensure!(now()? - began < LONGEST, "all frames were lost, after {count}");
        }
    }
}

/// The least that any forwarder does.
pub fn forwarder(kind: Kind, to: [u8; 6]) -> Program {
    const INDEX: i16 = 40;
    const REDIRECT: i32 = 23;
    let send = match kind {
        Kind::Xdp => exit_with(XDP_TX).into(),
        Kind::Tc => vec![op(LOAD_32, 1, 1, INDEX, 0), set(2, 0), call(REDIRECT), exit_with(0)[1]],
    };
    Program::load(kind, &[find_frame(kind), address_to(to).into(), send].concat())
}

/// A jump over `code`, and then that.
fn unless(mut jump: Instruction, code: &[Instruction]) -> Vec<Instruction> {
    jump[2..4].copy_from_slice(&(code.len() as i16).to_ne_bytes());
    [&[jump], code].concat()
}

fn point(register: u8, map: &MapData, part: u8) -> [Instruction; 2] {
    [op(0x18, register, part, 0, map.fd().as_fd().as_raw_fd()), op(0, 0, 0, 0, 0)]
}

/// Leaves the start of the frame in register 6, or passes one of another length.
fn find_frame(kind: Kind) -> Vec<Instruction> {
    let (data, pass) = if kind == Kind::Xdp { (0, XDP_PASS) } else { (76, TC_PASS) };
    let end = [
        op(LOAD_32, 6, 1, data, 0),
        op(LOAD_32, 7, 1, data + 4, 0),
        op(COPY, 2, 6, 0, 0),
        op(ADD, 2, 0, 0, FRAME as i32),
    ];
    let [at_most, at_least] =
        [0xbd, 0x3d].map(|test| unless(op(test, 2, 7, 0, 0), &exit_with(pass)));
    [end.into(), at_most, at_least].concat()
}

fn address_to([a, b, c, d, e, f]: [u8; 6]) -> [Instruction; 2] {
    [
        op(0x62, 6, 0, 0, i32::from_ne_bytes([a, b, c, d])),
        op(0x6a, 6, 0, 4, u16::from_ne_bytes([e, f]).into()),
    ]
}
