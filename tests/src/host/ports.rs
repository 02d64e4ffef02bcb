//! Gives each UDP socket of a host a source port that no recent one has had.
//!
//! The kernel draws ports at random. A socket that gets an earlier one's continues that flow, with
//! the translation that it had before a rule or a Service changed.

#![allow(unsafe_code)]

use std::{
    ops::Range,
    os::fd::AsRawFd,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use socket2::Socket;

const EPHEMERAL: Range<u32> = 32768..61000;
/// Some may be in use.
const PORTS_FOR_EACH: u32 = 4;
const IP_LOCAL_PORT_RANGE: libc::c_int = 51;

#[derive(Default)]
pub struct FreshPorts(AtomicU32);

impl FreshPorts {
    /// Assigning has no effect before Linux 6.3, or outside the host's `ip_local_port_range`.
    pub fn assign_to(&self, socket: &Socket) {
        let first =
            EPHEMERAL.start + self.0.fetch_add(PORTS_FOR_EACH, Relaxed) % EPHEMERAL.len() as u32;
        let range = (first + PORTS_FOR_EACH - 1) << 16 | first;
        let (value, size) = ((&raw const range).cast(), size_of_val(&range) as libc::socklen_t);
        // SAFETY: the call reads `size` bytes at `value`.
        unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_IP, IP_LOCAL_PORT_RANGE, value, size)
        };
    }
}
