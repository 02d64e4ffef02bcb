//! Just enough netlink: requests, dumps and attributes.
//!
//! Only the attributes that are asked for get parsed. A library that decodes whole messages fails
//! on a device as soon as a kernel changes an attribute that the agent never reads.

use std::{
    io::{self, Read},
    iter,
    mem::offset_of,
    net::IpAddr,
    ops::ControlFlow,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
};

use bytemuck::{Pod, Zeroable};
use nix::sys::socket::{NetlinkAddr, bind, getsockname, setsockopt, sockopt};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tokio::net::UdpSocket;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    sender: u32,
}

fn socket(protocol: i32) -> io::Result<Socket> {
    Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, Some(Protocol::from(protocol)))
}

/// The kernel withholds what one socket has caused.
pub struct Ignored {
    /// That socket's port id.
    pub sender: u32,
    /// A type of notification that comes all the same.
    pub except: Option<u16>,
}

/// A socket that receives the notifications of some groups, and never waits.
pub struct Subscription(Socket);

impl Subscription {
    pub fn open(protocol: i32, groups: u32, ignored: Option<Ignored>) -> io::Result<Self> {
        use libc::{BPF_ABS, BPF_H, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
        let socket = socket(protocol)?;
        socket.set_nonblocking(true)?;
        if let Some(Ignored { sender, except }) = ignored {
            let load =
                |size, at| SockFilter::new((BPF_LD | size | BPF_ABS) as u16, 0, 0, at as u32);
            let jump_if = (BPF_JMP | BPF_JEQ | BPF_K) as u16;
            // A socket filter loads words as big-endian.
            socket.attach_filter(&[
                load(BPF_H, offset_of!(Header, kind)),
                SockFilter::new(
                    jump_if,
                    3,
                    0,
                    except.unwrap_or(libc::NLMSG_NOOP as u16).to_be().into(),
                ),
                load(BPF_W, offset_of!(Header, sender)),
                SockFilter::new(jump_if, 0, 1, sender.to_be()),
                SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, 0),
                SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, u32::MAX),
            ])?;
        }
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self(socket))
    }

    /// Tokio has no netlink socket, but its datagram socket waits on any kind.
    pub fn into_async(self) -> io::Result<UdpSocket> {
        UdpSocket::from_std(self.0.into())
    }

    /// Visits the type and the body of each notification that has come. Returns whether any was lost.
    pub fn drain(&mut self, mut visit: impl FnMut(u16, &[u8])) -> bool {
        drain(&mut self.0, |header, body| visit(header.kind, body))
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn drain(socket: &mut Socket, mut visit: impl FnMut(Header, &[u8])) -> bool {
    let (mut buffer, mut has_lost) = ([0; 1 << 14], false);
    loop {
        match socket.read(&mut buffer) {
            Ok(length) => {
                messages(&buffer[..length]).for_each(|(header, body)| visit(header, body))
            }
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => has_lost = true,
            Err(_) => return has_lost,
        }
    }
}

/// Splits a datagram into messages, of which the last may be cut short.
fn messages(mut rest: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    iter::from_fn(move || {
        let (header, _) = split::<Header>(rest)?;
        let length = header.length as usize;
        let body = rest.get(size_of::<Header>()..length.min(rest.len()))?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((header, body))
    })
}

/// Sends batches of [`message`]s. The socket stays open, since closing it waits for the kernel's
/// clean-up.
pub struct Batcher(Socket);

impl Batcher {
    pub fn open(protocol: i32) -> io::Result<Self> {
        let socket = socket(protocol)?;
        socket.set_nonblocking(true)?;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, 0))?;
        // A batch is one datagram, however long. The size is a limit, and reserves nothing.
        setsockopt(&socket, sockopt::SndBufForce, &(i32::MAX as usize / 2))?;
        Ok(Self(socket))
    }

    /// The sender's id in the notifications that this socket's messages cause.
    pub fn port_id(&self) -> io::Result<u32> {
        Ok(getsockname::<NetlinkAddr>(self.0.as_raw_fd())?.pid())
    }

    /// The kernel has handled the messages when the call returns, and answers only those that fail.
    pub fn send(&mut self, messages: &[u8]) -> io::Result<()> {
        self.0.send(messages)?;
        let mut failure = None;
        drain(&mut self.0, |header, body| failure = failure.take().or(error_of(header, body)));
        failure.map_or(Ok(()), Err)
    }
}

fn error_of(header: Header, body: &[u8]) -> Option<io::Error> {
    let is_verdict = matches!(header.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR);
    let (code, _) = split::<i32>(body).filter(|(code, _)| is_verdict && *code < 0)?;
    Some(io::Error::from_raw_os_error(-code))
}

/// Whether the kernel lacks a netlink protocol, or a subsystem of netfilter's.
pub fn is_unsupported(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EOPNOTSUPP | libc::EINVAL))
}

/// Returns the body of every object of a kind.
pub fn dump(protocol: i32, kind: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let mut attempts = 1;
    loop {
        match collect(protocol, &message(kind, libc::NLM_F_DUMP, body)) {
            // A dump that a change interrupts may miss something.
            Err(error) if error.kind() == io::ErrorKind::Interrupted && attempts < 20 => {
                attempts += 1
            }
            result => return result,
        }
    }
}

/// As [`dump`], for objects that are too many to hold.
pub fn scan(
    protocol: i32,
    kind: u16,
    body: &[u8],
    visit: impl FnMut(&[u8]) -> ControlFlow<()>,
) -> io::Result<()> {
    exchange(socket(protocol)?, &message(kind, libc::NLM_F_DUMP, body), visit)
}

/// Returns the body of one object.
pub fn get(protocol: i32, kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
    let mut bodies = collect(protocol, &message(kind, libc::NLM_F_ACK, body))?;
    bodies.pop().ok_or(io::ErrorKind::InvalidData.into())
}

/// Asks for a change, and waits for the kernel's verdict.
pub fn request(protocol: i32, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
    collect(protocol, &message(kind, flags | libc::NLM_F_ACK, body)).map(drop)
}

pub fn message(kind: u16, flags: i32, body: &[u8]) -> Vec<u8> {
    let length = (size_of::<Header>() + body.len()) as u32;
    let flags = (flags | libc::NLM_F_REQUEST) as u16;
    [bytemuck::bytes_of(&Header { length, kind, flags, sequence: 1, sender: 0 }), body].concat()
}

fn collect(protocol: i32, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let mut bodies = Vec::new();
    exchange(socket(protocol)?, request, |body| {
        bodies.push(body.to_vec());
        ControlFlow::Continue(())
    })?;
    Ok(bodies)
}

fn exchange(
    mut socket: Socket,
    request: &[u8],
    mut visit: impl FnMut(&[u8]) -> ControlFlow<()>,
) -> io::Result<()> {
    socket.send(request)?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        let received = socket.read(&mut buffer)?;
        for (header, body) in messages(&buffer[..received]) {
            if i32::from(header.flags) & libc::NLM_F_DUMP_INTR != 0 {
                return Err(io::ErrorKind::Interrupted.into());
            }
            if matches!(header.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return error_of(header, body).map_or(Ok(()), Err);
            }
            if visit(body).is_break() {
                return Ok(());
            }
        }
    }
}

/// The type and the body of a notification, which has a datagram to itself.
pub fn notification(datagram: &[u8]) -> Option<(u16, &[u8])> {
    split::<Header>(datagram).map(|(header, body)| (header.kind, body))
}

/// Reads a fixed header, and returns it with what follows.
pub fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (head, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(head), rest))
}

#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn all(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut rest = self.0;
        iter::from_fn(move || {
            let ([length, kind], _) = split::<[u16; 2]>(rest)?;
            let value = rest.get(4..length.into())?;
            rest = rest.get(usize::from(length).next_multiple_of(4)..).unwrap_or_default();
            Some((kind & libc::NLA_TYPE_MASK as u16, value))
        })
    }

    pub fn bytes(self, wanted: u16) -> Option<&'a [u8]> {
        self.all().find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
    }

    /// Netfilter's numbers are big-endian.
    pub fn number(self, kind: u16) -> Option<u32> {
        self.get(kind).map(u32::from_be_bytes)
    }

    pub fn address(self, kind: u16) -> Option<IpAddr> {
        let bytes = self.bytes(kind)?;
        let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
    }

    pub fn get<T: Pod>(self, kind: u16) -> Option<T> {
        Some(split(self.bytes(kind)?)?.0)
    }

    pub fn text(self, kind: u16) -> Option<String> {
        let text = self.bytes(kind)?.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [bytemuck::bytes_of(&[4 + value.len() as u16, kind]), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

pub fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

/// Big-endian, for netfilter.
pub fn number(kind: u16, number: u32) -> Vec<u8> {
    attribute(kind, &number.to_be_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_found_past_padding_and_within_others() {
        let bytes =
            [attribute(1, b"eth\0x"), attribute(2, &attribute(7, &9u32.to_ne_bytes()))].concat();
        let attributes = Attributes(&bytes);
        assert_eq!(attributes.text(1).as_deref(), Some("eth"));
        assert_eq!(attributes.nested(2).get::<u32>(7), Some(9));
        assert_eq!(attributes.bytes(3), None);
    }

    #[test]
    fn a_wrong_length_ends_the_search() {
        for length in [0u16, 3, 200] {
            assert_eq!(Attributes(bytemuck::bytes_of(&[length, 1, 4, 2])).bytes(2), None);
        }
    }
}
