//! Just enough netlink: requests, dumps and attributes.
//!
//! Only the attributes that are asked for get parsed. A library that decodes whole messages fails
//! on a device as soon as a kernel changes an attribute that the agent never reads.

use std::{
    io::{self, Read},
    iter,
};

use bytemuck::{Pod, Zeroable};
use socket2::{Domain, Protocol, Socket, Type};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    sender: u32,
}

pub fn socket(protocol: i32) -> io::Result<Socket> {
    Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, Some(Protocol::from(protocol)))
}

/// Returns the body of every object of a kind.
pub fn dump(protocol: i32, kind: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let mut attempts = 1;
    loop {
        match exchange(protocol, kind, libc::NLM_F_DUMP, body) {
            // A dump that a change interrupts may miss something.
            Err(error) if error.kind() == io::ErrorKind::Interrupted && attempts < 20 => {
                attempts += 1
            }
            result => return result,
        }
    }
}

/// Returns the body of one object.
pub fn get(protocol: i32, kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
    exchange(protocol, kind, libc::NLM_F_ACK, body)?.pop().ok_or(io::ErrorKind::InvalidData.into())
}

/// Asks for a change, and waits for the kernel's verdict.
pub fn request(protocol: i32, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
    exchange(protocol, kind, flags | libc::NLM_F_ACK, body).map(drop)
}

fn exchange(protocol: i32, kind: u16, flags: i32, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let mut socket = socket(protocol)?;
    let length = (size_of::<Header>() + body.len()) as u32;
    let flags = (flags | libc::NLM_F_REQUEST) as u16;
    let header = Header { length, kind, flags, sequence: 1, sender: 0 };
    socket.send(&[bytemuck::bytes_of(&header), body].concat())?;

    let (mut bodies, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
    loop {
        let received = socket.read(&mut buffer)?;
        let mut rest = &buffer[..received];
        while let Some((header, _)) = split::<Header>(rest) {
            let length = header.length as usize;
            let body = rest.get(size_of::<Header>()..length).ok_or(io::ErrorKind::InvalidData)?;
            if i32::from(header.flags) & libc::NLM_F_DUMP_INTR != 0 {
                return Err(io::ErrorKind::Interrupted.into());
            }
            if matches!(header.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return match split::<i32>(body) {
                    Some((code @ ..0, _)) => Err(io::Error::from_raw_os_error(-code)),
                    _ => Ok(bodies),
                };
            }
            bodies.push(body.to_vec());
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Reads a fixed header, and returns it with what follows.
pub fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (head, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(head), rest))
}

#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn bytes(self, wanted: u16) -> Option<&'a [u8]> {
        let mut rest = self.0;
        let mut all = iter::from_fn(|| {
            let ([length, kind], _) = split::<[u16; 2]>(rest)?;
            let value = rest.get(4..length.into())?;
            rest = rest.get(usize::from(length).next_multiple_of(4)..).unwrap_or_default();
            Some((kind & libc::NLA_TYPE_MASK as u16, value))
        });
        all.find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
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
