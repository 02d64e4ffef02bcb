//! Real requests from this node to a backend.

pub mod dns;
pub mod http;

use std::{io, net::SocketAddr, time::Duration};

use proxy_common::{base::net::Protocol, features::handshake::Outcome};
use tokio::{net::TcpStream, time::timeout};

/// Long enough for the answer to a SYN's first retransmission.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// How to ask a backend whether it is alive, without knowing its Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Handshake,
    DnsQuery,
}

impl Method {
    /// The method for a frontend. Other UDP has none, since a server may ignore what it cannot read.
    pub fn of(protocol: Protocol, port: u16) -> Option<Self> {
        match (protocol, port) {
            (Protocol::Tcp, _) => Some(Self::Handshake),
            (Protocol::Udp, dns::PORT) => Some(Self::DnsQuery),
            _ => None,
        }
    }

    /// Fails if the fault is this process's own, as when it has no descriptor left.
    pub async fn probe(self, backend: SocketAddr) -> io::Result<Outcome> {
        use io::ErrorKind::*;
        let attempt = async {
            match self {
                Self::Handshake => timeout(PATIENCE, TcpStream::connect(backend)).await?.map(drop),
                Self::DnsQuery => dns::ask(backend, None).await.map(drop),
            }
        };
        let Err(error) = attempt.await else { return Ok(Outcome::Answered) };
        match error.kind() {
            // Only a connection that was accepted can be reset.
            ConnectionReset => Ok(Outcome::Answered),
            ConnectionRefused => Ok(Outcome::Refused),
            // A prohibit route gives `PermissionDenied`, and a blackhole route `InvalidInput`.
            TimedOut | HostUnreachable | NetworkUnreachable | PermissionDenied | InvalidInput => {
                Ok(Outcome::TimedOut)
            }
            _ => Err(error),
        }
    }
}
