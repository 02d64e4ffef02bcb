//! The `bpf` calls that aya lacks: batches, maps of our own making, links by index, and
//! programs that call kernel functions.

#![allow(unsafe_code)]

mod hook;
mod link;
mod map;
mod program;

use std::{
    ffi::{CString, c_char},
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    ptr,
};

use aya::maps::{MapData, RingBuf};
use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_cmd::*};
pub use hook::{Program, bind_map};
pub use link::{AttachType, LinkInfo, Target, create_link, detach_link, link_info, update_link};
pub use map::RawMap;
pub use program::{Image, Rejection, load_btf, load_program, module_btf, program_id};
use proxy_common::node::NetnsCookie;
use tokio::io::{Interest, unix::AsyncFd};

/// For the kernel's plain C structures.
fn zeroed<T: Copy>() -> T {
    // SAFETY: only called for unions and structures of integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// Each pointer in `attr` must be valid for all that `command` reads or writes through it.
unsafe fn bpf(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: `attr` is valid for its size, and the caller guarantees its pointers.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command, ptr::from_mut(attr), size_of::<bpf_attr>())
    } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn bpf_fd(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller guarantees the pointers, and that the result is a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attr)?)) }
}

fn raw(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd() as u32
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let (path, mut attr) = (CString::new(path.as_os_str().as_bytes())?, zeroed::<bpf_attr>());
    attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    // SAFETY: the path is a C string.
    unsafe { bpf_fd(BPF_OBJ_GET, &mut attr) }
}

pub fn pin(fd: BorrowedFd, path: &Path) -> io::Result<()> {
    let (path, mut attr) = (CString::new(path.as_os_str().as_bytes())?, zeroed::<bpf_attr>());
    attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    attr.__bindgen_anon_4.bpf_fd = raw(fd);
    // SAFETY: the path is a C string.
    unsafe { bpf(BPF_OBJ_PIN, &mut attr) }.map(drop)
}

fn open_id(command: bpf_cmd, id: u32) -> io::Result<OwnedFd> {
    let mut attr = zeroed::<bpf_attr>();
    attr.__bindgen_anon_6.__bindgen_anon_1.map_id = id;
    // SAFETY: there are no pointers, and each caller's command opens an object by its id.
    unsafe { bpf_fd(command, &mut attr) }
}

fn info<T: Copy>(fd: BorrowedFd) -> io::Result<T> {
    let (mut info, mut attr) = (zeroed::<T>(), zeroed::<bpf_attr>());
    attr.info.bpf_fd = raw(fd);
    attr.info.info_len = size_of::<T>() as u32;
    attr.info.info = ptr::from_mut(&mut info) as u64;
    // SAFETY: the kernel writes at most `info_len` bytes, and follows no pointer that is zero.
    unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut attr) }.map(|_| info)
}

/// The name of a map or a program.
fn text(name: &[c_char]) -> String {
    name.iter().take_while(|&&it| it != 0).map(|it| char::from(it.to_ne_bytes()[0])).collect()
}

/// Runs a TC program once on `data`, and returns its result.
pub fn run(program: BorrowedFd, data: &[u8]) -> io::Result<u32> {
    let mut attr = zeroed::<bpf_attr>();
    attr.test.prog_fd = raw(program);
    (attr.test.data_in, attr.test.data_size_in) = (data.as_ptr() as u64, data.len() as u32);
    // SAFETY: the kernel only reads `data`, and `test` is the member that was written.
    unsafe { bpf(BPF_PROG_TEST_RUN, &mut attr).map(|_| attr.test.retval) }
}

/// Lets a task wait for a ring's records.
pub fn watch(ring: RingBuf<MapData>) -> io::Result<AsyncFd<RingBuf<MapData>>> {
    // SAFETY: a ring owns its descriptor, and never replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }?)
}

/// Linux keeps a scheduling policy for each thread.
pub fn set_thread_realtime(is_realtime: bool) -> io::Result<()> {
    let policy = if is_realtime { libc::SCHED_FIFO } else { libc::SCHED_OTHER };
    let priority = libc::c_int::from(is_realtime);
    // SAFETY: the kernel's `sched_param` is one `int`. musl has no working wrapper for this call.
    let result = unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &priority) };
    Ok(nix::Error::result(result).map(drop)?)
}

/// The cookie of this thread's network namespace.
pub fn netns_cookie() -> io::Result<NetnsCookie> {
    const SO_NETNS_COOKIE: i32 = 71;
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    let (mut cookie, mut len) = (0u64, size_of::<u64>() as libc::socklen_t);
    let value = ptr::from_mut(&mut cookie).cast();
    // SAFETY: `value` has room for `len` bytes.
    match unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut len)
    } {
        0 => Ok(NetnsCookie { cookie }),
        _ => Err(io::Error::last_os_error()),
    }
}
