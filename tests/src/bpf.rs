//! Small BPF programs that stand in for others', written by their instructions.

#![allow(unsafe_code)]

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
};

use crate::Host;

pub type Instruction = [u8; 8];

pub fn op(code: u8, to: u8, from: u8, offset: i16, value: i32) -> Instruction {
    let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), value.to_ne_bytes());
    [code, from << 4 | to, a, b, c, d, e, f]
}

pub fn set(to: u8, value: i32) -> Instruction {
    op(0xb7, to, 0, 0, value)
}

pub fn call(helper: i32) -> Instruction {
    op(0x85, 0, 0, 0, helper)
}

pub fn exit_with(verdict: i32) -> [Instruction; 2] {
    [set(0, verdict), op(0x95, 0, 0, 0, 0)]
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Tc = 3,
    Xdp = 6,
}

pub struct Program(OwnedFd);

/// Takes `union bpf_attr` by words.
///
/// # Safety
/// Each pointer among them must be valid for what the command does with it.
unsafe fn bpf(command: i32, words: &mut [u64]) -> io::Result<i32> {
    // SAFETY: the words are valid for their size, and the caller guarantees the rest.
    match unsafe { libc::syscall(libc::SYS_bpf, command, words.as_mut_ptr(), size_of_val(words)) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

impl Program {
    #[track_caller]
    pub fn load(kind: Kind, code: &[Instruction]) -> Self {
        const LOAD: i32 = 5;
        let kind_and_length = (code.len() as u64) << 32 | kind as u64;
        let mut words = [kind_and_length, code.as_ptr() as u64, c"GPL".as_ptr() as u64];
        // SAFETY: the kernel only reads the code and the licence, and returns a new descriptor.
        Self(unsafe { OwnedFd::from_raw_fd(bpf(LOAD, &mut words).expect("loading a program")) })
    }

    /// At a path of the host's.
    #[track_caller]
    pub fn pin(&self, host: &Host, path: &str) {
        const PIN: i32 = 6;
        let path = CString::new(host.path(path).as_os_str().as_bytes()).unwrap();
        // SAFETY: the path is a C string.
        unsafe { bpf(PIN, &mut [path.as_ptr() as u64, self.0.as_raw_fd() as u64]) }
            .expect("pinning a program");
    }
}
