//! A link without Ethernet headers, as a VPN makes.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::{AsFd, AsRawFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

use nix::poll::{PollFd, PollFlags, poll};

use crate::Host;

/// A tun device on each of two hosts, and a thread that carries packets between them.
/// Dropping it removes both devices.
pub struct TunLink {
    closed: Arc<AtomicBool>,
    carrier: Option<JoinHandle<()>>,
}

impl TunLink {
    pub fn new(hosts: [&Host; 2], device: &str) -> Self {
        let ends = hosts.map(|host| host.in_netns(|| open(device)));
        hosts.iter().for_each(|host| host.configure(&format!("link set {device} up")));
        let closed = Arc::new(AtomicBool::new(false));
        let stop = closed.clone();
        let carrier = thread::spawn(move || {
            while !stop.load(Ordering::Relaxed) {
                carry(&ends);
            }
        });
        Self { closed, carrier: Some(carrier) }
    }
}

impl Drop for TunLink {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::Relaxed);
        self.carrier.take().map(JoinHandle::join);
    }
}

fn open(device: &str) -> File {
    let tun = File::options().read(true).write(true).open("/dev/net/tun").expect("/dev/net/tun");
    // `struct ifreq`: a name, then the flags.
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..device.len()].copy_from_slice(device.as_bytes());
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as u16;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the request has the size that this call reads and writes.
    let result = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(result, 0, "creating {device}: {}", std::io::Error::last_os_error());
    tun
}

fn carry(ends: &[File; 2]) {
    let mut waits = ends.each_ref().map(|end| PollFd::new(end.as_fd(), PollFlags::POLLIN));
    let _ = poll(&mut waits, 50u8);
    let mut packet = [0; 2048];
    for (from, wait) in waits.iter().enumerate() {
        if wait.any() == Some(true)
            && let Ok(length) = (&ends[from]).read(&mut packet)
        {
            // As on any link, a packet that the other end refuses is lost.
            let _ = (&ends[1 - from]).write(&packet[..length]);
        }
    }
}
