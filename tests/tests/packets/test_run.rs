//! `BPF_PROG_TEST_RUN`, with the flags that aya does not offer.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

/// Treats the packet as if a network card had summed it, and fails if that sum ends up wrong.
pub const CHECKSUM_COMPLETE: u32 = 1 << 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Drop,
    Redirect,
}

/// `struct __sk_buff`, as far as `gso_size`.
#[repr(C)]
#[derive(Default)]
pub struct Context {
    pub before: [u32; 9],
    pub ingress_ifindex: u32,
    pub ifindex: u32,
    pub tc_index: u32,
    pub between: [u32; 32],
    pub gso_size: u32,
}

/// The `test` member of `union bpf_attr`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    program: i32,
    verdict: i32,
    size_in: u32,
    size_out: u32,
    data_in: u64,
    data_out: u64,
    repeat_and_duration: [u32; 2],
    context_size_in: u32,
    context_size_out: u32,
    context_in: u64,
    context_out: u64,
    flags: u32,
    cpu: u32,
}

/// Runs a TC program once. Devices are those of the calling thread's network namespace.
pub fn run(
    program: BorrowedFd,
    context: &Context,
    flags: u32,
    frame: &[u8],
) -> io::Result<(Verdict, Vec<u8>)> {
    let (verdict, output) = run_any(program, context, flags, frame)?;
    let verdicts = [(-1, Verdict::Pass), (2, Verdict::Drop), (7, Verdict::Redirect)];
    Ok((named(verdict, verdicts), output))
}

/// Runs an XDP program once. Its redirect is back out of the same device.
pub fn run_xdp(program: BorrowedFd, device: u32, frame: &[u8]) -> io::Result<(Verdict, Vec<u8>)> {
    let (verdict, output) = run_any(program, &[0, frame.len() as u32, 0, device, 0, 0], 0, frame)?;
    let verdicts = [(2, Verdict::Pass), (1, Verdict::Drop), (3, Verdict::Redirect)];
    Ok((named(verdict, verdicts), output))
}

fn named(verdict: i32, names: [(i32, Verdict); 3]) -> Verdict {
    let name = names.into_iter().find(|&(number, _)| number == verdict);
    name.unwrap_or_else(|| panic!("the program returned {verdict}")).1
}

#[expect(unsafe_code)]
fn run_any<C>(
    program: BorrowedFd,
    context: &C,
    flags: u32,
    frame: &[u8],
) -> io::Result<(i32, Vec<u8>)> {
    const BPF_PROG_TEST_RUN: libc::c_long = 10;
    let mut output = vec![0; frame.len() + 256];
    let mut attributes = Attributes {
        program: program.as_raw_fd(),
        size_in: frame.len() as u32,
        size_out: output.len() as u32,
        data_in: frame.as_ptr() as u64,
        data_out: output.as_mut_ptr() as u64,
        context_size_in: size_of::<C>() as u32,
        context_in: std::ptr::from_ref(context) as u64,
        flags,
        ..Attributes::default()
    };
    let size = size_of::<Attributes>();
    // SAFETY: each buffer outlives the call, and is as long as the attributes say.
    if unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_TEST_RUN, &raw mut attributes, size) } < 0 {
        return Err(io::Error::last_os_error());
    }
    output.truncate(attributes.size_out as usize);
    Ok((attributes.verdict, output))
}
