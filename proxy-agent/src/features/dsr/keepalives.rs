//! The keepalives by which agents find out which nodes decapsulate packets, and exchange keys.

use std::{
    future, io,
    net::{IpAddr, SocketAddr, UdpSocket},
    task::Poll,
};

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, checked::try_pod_read_unaligned};
use nix::sys::socket::{setsockopt, sockopt};
use proxy_common::features::dsr::{EncapHeader, EncapKey, MessageType, PORT};
use tokio::io::ReadBuf;

use crate::features::ejection::Report;

/// So many fit the smallest MTU of IPv6.
pub const MAX_REPORTS: usize = 30;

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

pub struct Datagram {
    pub from: IpAddr,
    pub message: Message,
    pub reports: Vec<Report>,
}

impl Datagram {
    fn decode(from: SocketAddr, bytes: &[u8]) -> Option<Self> {
        let (message, rest) = bytes.split_at_checked(size_of::<Message>())?;
        let reports = rest.chunks(size_of::<Report>()).map(|it| try_pod_read_unaligned(it).ok());
        Some(Self {
            from: from.ip(),
            message: bytemuck::pod_read_unaligned(message),
            reports: reports.collect::<Option<_>>()?,
        })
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
        let Some(pair) = self.towards(to) else { return };
        let (bytes, to) = (bytes_of(message), SocketAddr::new(to, PORT.number));
        let _ = match message.header.message_type {
            MessageType::KEEPALIVE_REPLY => pair.replier.send_to(bytes, to),
            _ => socket2::SockRef::from(&pair.listener).send_to(bytes, &to.into()),
        };
    }

    /// Sends nothing if there are no reports.
    pub fn send_reports(&self, to: IpAddr, nonce: EncapKey, reports: &[Report]) {
        if let Some(pair) = self.towards(to).filter(|_| !reports.is_empty()) {
            let message = Message::new(MessageType::EJECTED, EncapKey::default(), nonce);
            let bytes = [bytes_of(&message), cast_slice(reports)].concat();
            let _ = pair.replier.send_to(&bytes, (to, PORT.number));
        }
    }

    fn towards(&self, to: IpAddr) -> Option<&Pair> {
        self.0.iter().find(|pair| pair.ip.is_ipv4() == to.is_ipv4())
    }

    /// Returns `None` for a malformed datagram. Nothing is lost if the future is dropped.
    pub async fn receive(&self) -> Option<Datagram> {
        future::poll_fn(|context| {
            let mut bytes = [0; size_of::<Message>() + MAX_REPORTS * size_of::<Report>() + 1];
            for pair in &self.0 {
                let mut buffer = ReadBuf::new(&mut bytes);
                if let Poll::Ready(from) = pair.listener.poll_recv_from(context, &mut buffer) {
                    let decode = |from| Datagram::decode(from, buffer.filled());
                    return Poll::Ready(from.ok().and_then(decode));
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
