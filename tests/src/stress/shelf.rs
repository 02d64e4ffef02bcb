//! Keeps more connections open than one process may have descriptors.

#![allow(unsafe_code)]

use std::{
    io::{IoSlice, IoSliceMut},
    iter, mem,
    net::TcpStream,
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        unix::net::UnixDatagram,
    },
    sync::Mutex,
};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// A message can carry up to 253 descriptors.
const BATCH: usize = 250;

/// A socket in an unread message stays open, and takes no descriptor.
#[derive(Default)]
pub struct Shelf {
    loose: Mutex<Vec<TcpStream>>,
    /// Each has one message to read.
    batches: Mutex<Vec<UnixDatagram>>,
}

impl Shelf {
    pub fn put(&self, stream: TcpStream) {
        let mut loose = self.loose.lock().unwrap();
        loose.push(stream);
        if loose.len() == BATCH {
            self.batches.lock().unwrap().push(pack(&mem::take(&mut *loose)));
        }
    }

    /// Gives the streams back, a few at a time.
    pub fn into_batches(self) -> impl Iterator<Item = Vec<TcpStream>> {
        let batches = self.batches.into_inner().unwrap().into_iter().map(|batch| unpack(&batch));
        iter::once(self.loose.into_inner().unwrap()).chain(batches)
    }
}

fn pack(streams: &[TcpStream]) -> UnixDatagram {
    let (sender, receiver) = UnixDatagram::pair().expect("making a pair of sockets");
    let fds: Vec<_> = streams.iter().map(AsRawFd::as_raw_fd).collect();
    let (data, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&fds)]);
    sendmsg::<()>(sender.as_raw_fd(), &data, &rights, MsgFlags::empty(), None)
        .expect("shelving sockets");
    receiver
}

fn unpack(batch: &UnixDatagram) -> Vec<TcpStream> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; BATCH]));
    let (mut data, flags) = ([IoSliceMut::new(&mut byte)], MsgFlags::MSG_CMSG_CLOEXEC);
    let message = recvmsg::<()>(batch.as_raw_fd(), &mut data, Some(&mut space), flags);
    let rights = message.and_then(|message| Ok(message.cmsgs()?.next()));
    let Ok(Some(ControlMessageOwned::ScmRights(fds))) = rights else {
        panic!("taking sockets off the shelf: {rights:?}");
    };
    // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
    fds.into_iter().map(|fd| unsafe { TcpStream::from_raw_fd(fd) }).collect()
}
