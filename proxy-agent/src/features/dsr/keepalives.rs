//! The keepalives by which agents find out which nodes decapsulate packets, and exchange keys.

use std::{
    future, io,
    net::{IpAddr, SocketAddr, UdpSocket},
    task::Poll,
};

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, bytes_of};
use nix::sys::socket::{setsockopt, sockopt};
use proxy_common::features::dsr::{EncapHeader, EncapKey, MessageType, PORT};
use tokio::io::ReadBuf;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Message {
    pub header: EncapHeader,
    /// The key that the keepalive's sender has issued to the receiver. Nobody else knows it, so
    /// nobody else can answer.
    pub nonce: EncapKey,
}

impl Message {
    pub fn new(message_type: MessageType, encap_key: EncapKey, nonce: EncapKey) -> Self {
        Self { header: EncapHeader { encap_key, message_type, port: [0; 2] }, nonce }
    }
}

/// The sockets for keepalives, a pair for each of the node's addresses.
#[derive(Default)]
pub struct Sockets(Vec<Pair>);

struct Pair {
    ip: IpAddr,
    listener: tokio::net::UdpSocket,
    /// Replies come from another port. Otherwise a pod that the CNI masquerades could send a
    /// keepalive, and receive a key.
    replier: UdpSocket,
}

impl Sockets {
    /// Binds the sockets for `ips`, and keeps those that are bound already.
    pub fn bind(&mut self, ips: &[IpAddr]) -> Result<()> {
        self.0.retain(|pair| ips.contains(&pair.ip));
        let missing =
            Vec::from_iter(ips.iter().filter(|&&ip| self.0.iter().all(|pair| pair.ip != ip)));
        // One family's failure must not hold up the other.
        let bind = |&ip| {
            let pair = Pair::bind(ip).with_context(|| {
                format!("cannot listen on UDP {}; free it, and see that the node has its Node's address", SocketAddr::new(ip, PORT.number))
            });
            pair.map(|pair| self.0.push(pair))
        };
        Vec::from_iter(missing.into_iter().map(bind)).into_iter().collect()
    }

    /// Errors are ignored, since the next keepalive makes up for a lost one.
    pub fn send(&self, to: IpAddr, message: &Message) {
        let Some(pair) = self.0.iter().find(|pair| pair.ip.is_ipv4() == to.is_ipv4()) else {
            return;
        };
        let (bytes, to) = (bytes_of(message), SocketAddr::new(to, PORT.number));
        let _ = match message.header.message_type {
            MessageType::KEEPALIVE_REPLY => pair.replier.send_to(bytes, to),
            _ => socket2::SockRef::from(&pair.listener).send_to(bytes, &to.into()),
        };
    }

    /// Returns `None` for a malformed datagram. Nothing is lost if the future is dropped.
    pub async fn receive(&self) -> Option<(IpAddr, Message)> {
        future::poll_fn(|context| {
            let mut bytes = [0; size_of::<Message>() + 1];
            for pair in &self.0 {
                let mut buffer = ReadBuf::new(&mut bytes);
                if let Poll::Ready(from) = pair.listener.poll_recv_from(context, &mut buffer) {
                    let message = bytemuck::try_pod_read_unaligned(buffer.filled()).ok();
                    return Poll::Ready(from.ok().map(|from| from.ip()).zip(message));
                }
            }
            Poll::Pending
        })
        .await
    }
}

impl Pair {
    fn bind(ip: IpAddr) -> io::Result<Self> {
        let bind =
            |port| UdpSocket::bind((ip, port)).and_then(|it| it.set_nonblocking(true).map(|()| it));
        let listener = bind(PORT.number)?;
        // A keepalive from each of 5,000 nodes can then wait for a long sync to end. Without the
        // privilege, the usual size has to do.
        let _ = setsockopt(&listener, sockopt::RcvBufForce, &(4 << 20));
        Ok(Self { ip, listener: listener.try_into()?, replier: bind(0)? })
    }
}
