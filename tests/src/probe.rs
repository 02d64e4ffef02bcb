//! The client side of [`crate::Echo`], and of plain HTTP.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{IpAddr, SocketAddr, UdpSocket},
    time::Duration,
};

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Socket, Type};

use crate::{Answer, Family, Host, PATIENCE, Protocol, echo::RESENT_QUESTION, eventually};

/// What a client sees of a new connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered(Answer),
    /// `ECONNREFUSED`: a reset, or an ICMP port unreachable.
    Refused,
    /// Nothing came back in time.
    Dropped,
    /// Any other error.
    Failed(String),
}

impl From<io::Result<Answer>> for Outcome {
    fn from(result: io::Result<Answer>) -> Self {
        match result.map_err(|error| (error.kind(), error)) {
            Ok(answer) => Self::Answered(answer),
            Err((ErrorKind::ConnectionRefused, _)) => Self::Refused,
            Err((ErrorKind::TimedOut | ErrorKind::WouldBlock, _)) => Self::Dropped,
            Err((_, error)) => Self::Failed(error.to_string()),
        }
    }
}

/// A connected socket that talks to an [`crate::Echo`].
pub struct Connection {
    socket: Socket,
    /// The first line of a stream. Datagrams each bring their own.
    greeting: Option<Answer>,
}

impl Connection {
    /// Connects `socket`. The timeout holds for that and for each later read and write.
    pub fn open(socket: Socket, to: SocketAddr, timeout: Duration) -> io::Result<Self> {
        connect(&socket, to, timeout)?;
        let mut greeting = None;
        if socket.r#type()? == Type::STREAM {
            let mut line = Vec::new();
            BufReader::new(&socket).read_until(b'\n', &mut line)?;
            greeting = Some(Answer::parse(&line)?.0);
        }
        check_peer(socket.peer_addr()?.as_socket(), to)?;
        Ok(Self { socket, greeting })
    }

    /// Sends `payload`, checks that it comes back intact, and tells who echoed it.
    /// On a stream it must fit into the socket buffers.
    pub fn exchange(&mut self, payload: &[u8]) -> io::Result<Answer> {
        despite_discard(self.socket.write_all(payload))?;
        let mut reply = vec![0; payload.len()];
        let (answer, echoed) = match &self.greeting {
            Some(greeting) => {
                self.socket.read_exact(&mut reply)?;
                (greeting.clone(), reply.as_slice())
            }
            None => {
                reply.resize(payload.len() + 512, 0);
                let length = self.socket.read(&mut reply)?;
                Answer::parse(&reply[..length])?
            }
        };
        if echoed != payload {
            return Err(io::Error::other(format!("{} echoed other bytes", answer.backend)));
        }
        Ok(answer)
    }

    pub fn ping(&mut self) -> io::Result<Answer> {
        self.exchange(b"ping")
    }

    /// How many segments the server's end of a TCP connection has had to send again.
    pub(crate) fn resent_by_server(&mut self) -> io::Result<u32> {
        let mut count = [0; 4];
        self.socket.write_all(RESENT_QUESTION)?;
        self.socket.read_exact(&mut count)?;
        Ok(u32::from_be_bytes(count))
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }
}

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    /// The status line and the headers.
    pub head: String,
    pub body: String,
}

impl Host {
    /// SCTP gets the one address that routing chooses. It would otherwise announce all of the
    /// host's, and abort when the backend tries one that no NAT knows.
    fn socket_towards(&self, protocol: Protocol, to: SocketAddr) -> Socket {
        let family = Family::of(to.ip());
        let socket = self.socket(protocol, family);
        if protocol == Protocol::Sctp {
            let scout = UdpSocket::from(self.socket(Protocol::Udp, family));
            let source = scout.connect(to).and_then(|()| scout.local_addr());
            let source = source.unwrap_or_else(|error| panic!("routing to {to}: {error}"));
            socket.bind(&SocketAddr::new(source.ip(), 0).into()).unwrap();
        }
        socket
    }

    /// Opens a connection with [`PATIENCE`] as its timeout.
    pub fn connect(&self, protocol: Protocol, to: SocketAddr) -> io::Result<Connection> {
        Connection::open(self.socket_towards(protocol, to), to, PATIENCE)
    }

    /// A socket on a port of the host's address.
    #[track_caller]
    pub fn bound_socket(&self, protocol: Protocol, family: Family, port: u16) -> Socket {
        let socket = self.socket(protocol, family);
        let bound = socket.bind(&self.ips().at(family, port).into());
        bound.unwrap_or_else(|error| panic!("binding port {port} on {}: {error}", self.name()));
        socket
    }

    /// Opens a connection from a chosen port, which must succeed.
    #[track_caller]
    pub fn connect_from(&self, port: u16, protocol: Protocol, to: SocketAddr) -> Connection {
        let socket = self.bound_socket(protocol, Family::of(to.ip()), port);
        Connection::open(socket, to, PATIENCE)
            .unwrap_or_else(|error| panic!("{protocol} from {} to {to}: {error}", self.name()))
    }

    /// Tries one new connection. Pass [`crate::SILENCE`] where a drop is expected.
    pub fn probe(&self, protocol: Protocol, to: SocketAddr, timeout: Duration) -> Outcome {
        let socket = self.socket_towards(protocol, to);
        Connection::open(socket, to, timeout).and_then(|mut connection| connection.ping()).into()
    }

    /// Like [`Self::probe`], with `sendto` and `recvfrom` on a UDP socket, as resolvers do it.
    pub fn probe_unconnected(&self, to: SocketAddr, timeout: Duration) -> Outcome {
        let socket = UdpSocket::from(self.socket(Protocol::Udp, Family::of(to.ip())));
        ping_unconnected(&socket, to, timeout).into()
    }

    /// Makes one new connection, which must be answered.
    #[track_caller]
    pub fn ask(&self, protocol: Protocol, to: SocketAddr) -> Answer {
        match self.probe(protocol, to, PATIENCE) {
            Outcome::Answered(answer) => answer,
            other => panic!("{protocol} from {} to {to}: {other:?}", self.name()),
        }
    }

    /// Makes new connections until one is answered.
    #[track_caller]
    pub fn wait_for_answer(&self, protocol: Protocol, to: SocketAddr) -> Answer {
        let mut timeout = Duration::from_millis(10);
        eventually(&format!("{to} to answer {protocol} from {}", self.name()), || {
            timeout = (timeout * 5 / 4).min(Duration::from_secs(2));
            match self.probe(protocol, to, timeout) {
                Outcome::Answered(answer) => Ok(answer),
                other => Err(format!("{other:?}")),
            }
        })
    }

    pub fn http_get(&self, server: SocketAddr, path: &str) -> io::Result<Response> {
        let mut socket = self.socket(Protocol::Tcp, Family::of(server.ip()));
        connect(&socket, server, PATIENCE)?;
        // Version 1.0, so that the body is not chunked and ends with the connection.
        socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: {server}\r\n\r\n").as_bytes())?;
        let text = io::read_to_string(socket)?;
        let parse = || {
            let (head, body) = text.split_once("\r\n\r\n")?;
            let status = head.split(' ').nth(1)?.parse().ok()?;
            Some(Response { status, head: head.into(), body: body.into() })
        };
        parse().ok_or_else(|| io::Error::other(format!("not an HTTP response: {text:?}")))
    }
}

pub(crate) fn ping_unconnected(
    socket: &UdpSocket,
    to: SocketAddr,
    timeout: Duration,
) -> io::Result<Answer> {
    // Otherwise only a connected socket hears of a refusal.
    match to.ip().to_canonical() {
        IpAddr::V4(_) => setsockopt(socket, sockopt::Ipv4RecvErr, &true)?,
        IpAddr::V6(_) => setsockopt(socket, sockopt::Ipv6RecvErr, &true)?,
    }
    socket.set_read_timeout(Some(timeout))?;
    despite_discard(socket.send_to(b"ping", to).map(drop))?;
    let mut reply = [0; 512];
    let (length, peer) = socket.recv_from(&mut reply)?;
    check_peer(Some(peer), to)?;
    Ok(Answer::parse(&reply[..length])?.0)
}

fn connect(socket: &Socket, to: SocketAddr, timeout: Duration) -> io::Result<()> {
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    socket.connect_timeout(&to.into(), timeout)
}

/// A client must never learn that its peer is not the address it dialled.
fn check_peer(peer: Option<SocketAddr>, dialled: SocketAddr) -> io::Result<()> {
    if peer == Some(dialled) {
        return Ok(());
    }
    Err(io::Error::other(format!("the socket names {peer:?} as its peer")))
}

/// The sender is told at once of a datagram that its own host discards, by netfilter with `EPERM`
/// and by TC with `ENOBUFS`. Whether it was refused or dropped shows in the read that follows.
fn despite_discard(sent: io::Result<()>) -> io::Result<()> {
    match sent {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOBUFS)) => Ok(()),
        other => other,
    }
}
