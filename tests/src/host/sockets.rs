//! Makes sockets that belong to a host.
//!
//! A socket keeps the network namespace and the cgroup of its creator. A thread can change only the
//! first, so a forked child joins both and passes sockets back.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut, Read, Write},
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        unix::net::UnixStream,
    },
};

use nix::{
    sched::{CloneFlags, setns},
    sys::{
        signal::{Signal, kill},
        socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
        wait::waitpid,
    },
    unistd::{ForkResult, Pid, fork},
};
use socket2::{Domain, Protocol, Socket, Type};

use super::sandbox::Sandbox;

pub struct SocketMaker {
    channel: UnixStream,
    child: Pid,
}

impl SocketMaker {
    pub fn start(sandbox: &Sandbox) -> io::Result<Self> {
        let netns = File::open(sandbox.proc("ns/net"))?;
        let mut members = File::options().write(true).open(sandbox.cgroup.join("cgroup.procs"))?;
        let (channel, childs_end) = UnixStream::pair()?;
        // SAFETY: the child makes system calls and allocates, which the C library keeps safe across
        // a fork. It takes no other lock and never returns.
        match unsafe { fork() }? {
            ForkResult::Parent { child } => Ok(Self { channel, child }),
            ForkResult::Child => {
                let kept = [netns.as_raw_fd(), members.as_raw_fd(), childs_end.as_raw_fd()];
                close_all_but(kept);
                if setns(netns, CloneFlags::CLONE_NEWNET).is_ok() && members.write(b"0").is_ok() {
                    while serve(&childs_end).is_ok() {}
                }
                // SAFETY: ends the child without running the parent's destructors.
                unsafe { libc::_exit(0) }
            }
        }
    }

    pub fn socket(&mut self, domain: Domain, kind: Type, protocol: Protocol) -> io::Result<Socket> {
        let request = [domain.into(), kind.into(), protocol.into()].map(i32::to_ne_bytes);
        self.channel.write_all(request.as_flattened())?;
        let (mut errno, mut space) = ([0; 4], nix::cmsg_space!(RawFd));
        let mut data = [IoSliceMut::new(&mut errno)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let reply = recvmsg::<()>(self.channel.as_raw_fd(), &mut data, Some(&mut space), flags)?;
        match reply.cmsgs()?.next() {
            // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
            Some(ControlMessageOwned::ScmRights(fds)) => Ok(unsafe { Socket::from_raw_fd(fds[0]) }),
            _ if reply.bytes == 0 => Err(io::Error::other("the host's socket maker is gone")),
            _ => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
        }
    }
}

impl Drop for SocketMaker {
    fn drop(&mut self) {
        let _ = kill(self.child, Signal::SIGKILL);
        let _ = waitpid(self.child, None);
    }
}

fn serve(mut channel: &UnixStream) -> io::Result<()> {
    let mut request = [[0; 4]; 3];
    channel.read_exact(request.as_flattened_mut())?;
    let [domain, kind, protocol] = request.map(i32::from_ne_bytes);
    match Socket::new(domain.into(), kind.into(), Some(protocol.into())) {
        Ok(socket) => {
            let rights = [ControlMessage::ScmRights(&[socket.as_raw_fd()])];
            let data = [IoSlice::new(&[0; 4])];
            sendmsg::<()>(channel.as_raw_fd(), &data, &rights, MsgFlags::empty(), None)?;
            Ok(())
        }
        Err(error) => channel.write_all(&error.raw_os_error().unwrap_or(libc::EIO).to_ne_bytes()),
    }
}

/// An inherited descriptor would keep some other test's socket or host alive.
fn close_all_but(mut kept: [RawFd; 3]) {
    kept.sort_unstable();
    let mut first = 0;
    for fd in kept.into_iter().chain([RawFd::MAX]) {
        if first < fd {
            // SAFETY: only the forked child calls this, and it uses no other descriptor again.
            unsafe { libc::syscall(libc::SYS_close_range, first, fd - 1, 0) };
        }
        first = fd.saturating_add(1);
    }
}
