//! Connections that a test holds open, and that must stay as they began.

use std::{
    fmt,
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::{Answer, Connection, Family, Host, Protocol, eventually, probe::ping_unconnected};

/// An answer that takes longer counts as lost. No datagram is sent twice.
const TIMEOUT: Duration = Duration::from_secs(20);

/// Its backend, the source that this sees, and the peer that its socket names must never change.
pub struct Held<'a> {
    client: &'a Host,
    to: SocketAddr,
    kind: Kind,
}

enum Kind {
    Connected(Protocol, Connection, Answer),
    Unconnected(UdpSocket, Answer),
    HalfClosed { client: TcpStream, backend: TcpStream },
    Affinity(Protocol, Answer),
}

impl<'a> Held<'a> {
    /// TCP, connected UDP and unconnected UDP.
    #[track_caller]
    pub fn each_transport(client: &'a Host, to: SocketAddr) -> [Self; 3] {
        let connected = |protocol| Self::connected(client, protocol, to);
        [connected(Protocol::Tcp), connected(Protocol::Udp), Self::unconnected(client, to)]
    }

    #[track_caller]
    pub fn connected(client: &'a Host, protocol: Protocol, to: SocketAddr) -> Self {
        Self::open(client, to, || {
            let (connection, answer) = dial(client, protocol, to)?;
            Ok(Kind::Connected(protocol, connection, answer))
        })
    }

    #[track_caller]
    pub fn unconnected(client: &'a Host, to: SocketAddr) -> Self {
        Self::open(client, to, || {
            let socket = client.socket(Protocol::Udp, Family::of(to.ip())).into();
            let answer = ping_unconnected(&socket, to, TIMEOUT)?;
            Ok(Kind::Unconnected(socket, answer))
        })
    }

    /// The client has sent its FIN to one of `listeners`, which must not block, and only receives.
    #[track_caller]
    pub fn half_closed(client: &'a Host, to: SocketAddr, listeners: &[TcpListener]) -> Self {
        Self::open(client, to, || {
            let socket = client.socket(Protocol::Tcp, Family::of(to.ip()));
            socket.connect_timeout(&to.into(), TIMEOUT)?;
            socket.shutdown(Shutdown::Write)?;
            let (mut backend, _) = eventually("a backend to accept", || {
                listeners.iter().find_map(|listener| listener.accept().ok()).ok_or("none did")
            });
            socket.set_read_timeout(Some(TIMEOUT))?;
            backend.set_read_timeout(Some(TIMEOUT))?;
            backend.set_nodelay(true)?;
            ensure!(backend.read(&mut [0])? == 0, "the backend got data in place of a FIN");
            Ok(Kind::HalfClosed { client: socket.into(), backend })
        })
    }

    /// No socket, but the client's binding to a backend. Each check makes a new connection.
    #[track_caller]
    pub fn affinity(client: &'a Host, protocol: Protocol, to: SocketAddr) -> Self {
        Self::open(client, to, || Ok(Kind::Affinity(protocol, dial(client, protocol, to)?.1)))
    }

    #[track_caller]
    fn open(client: &'a Host, to: SocketAddr, open: impl FnOnce() -> Result<Kind>) -> Self {
        match open() {
            Ok(kind) => Self { client, to, kind },
            Err(error) => panic!("connecting from {} to {to}: {error:#}", client.name()),
        }
    }

    /// Replaces the connection with one from another port to the same backend.
    #[track_caller]
    pub fn redial(&mut self) {
        let backend = |held: &Self| held.answer().map(|answer| answer.backend.clone());
        *self = eventually(&format!("another {self}"), || {
            let other = match self.kind {
                Kind::Unconnected(..) => Self::unconnected(self.client, self.to),
                _ => Self::connected(self.client, self.protocol(), self.to),
            };
            if backend(&other) == backend(self) { Ok(other) } else { Err("it went elsewhere") }
        });
    }

    /// What the backend said when the connection began.
    pub fn answer(&self) -> Option<&Answer> {
        match &self.kind {
            Kind::Connected(_, _, first)
            | Kind::Unconnected(_, first)
            | Kind::Affinity(_, first) => Some(first),
            Kind::HalfClosed { .. } => None,
        }
    }

    pub fn protocol(&self) -> Protocol {
        match self.kind {
            Kind::Connected(protocol, ..) | Kind::Affinity(protocol, _) => protocol,
            Kind::Unconnected(..) => Protocol::Udp,
            Kind::HalfClosed { .. } => Protocol::Tcp,
        }
    }

    /// Uses the connection once.
    pub fn check(&mut self) -> Result<()> {
        self.exchange().with_context(|| self.to_string())
    }

    fn exchange(&mut self) -> Result<()> {
        match &mut self.kind {
            Kind::Connected(_, connection, first) => {
                same(&connection.ping()?, first)?;
                same(&connection.socket().peer_addr()?.as_socket(), &Some(self.to))
            }
            Kind::Unconnected(socket, first) => {
                same(&ping_unconnected(socket, self.to, TIMEOUT)?, first)
            }
            Kind::HalfClosed { client, backend } => {
                // The second byte cannot come if the ACK of the first has drawn a reset.
                for _ in 0..2 {
                    backend.write_all(b"!")?;
                    client.read_exact(&mut [0])?;
                }
                same(&client.peer_addr()?, &self.to)
            }
            Kind::Affinity(protocol, first) => {
                let (_, now) = dial(self.client, *protocol, self.to)?;
                same(&(&now.backend, now.source.ip()), &(&first.backend, first.source.ip()))
            }
        }
    }
}

impl fmt::Display for Held<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.kind {
            Kind::Connected(protocol, ..) => write!(f, "{protocol}"),
            Kind::Unconnected(..) => write!(f, "unconnected UDP"),
            Kind::HalfClosed { .. } => write!(f, "half-closed TCP"),
            Kind::Affinity(protocol, _) => write!(f, "{protocol} affinity"),
        }?;
        write!(f, " from {} to {}", self.client.name(), self.to)?;
        self.answer().map_or(Ok(()), |answer| write!(f, " ({answer})"))
    }
}

/// Checks every connection, and reports all that have changed.
#[track_caller]
pub fn assert_unchanged(held: &mut [Held], when: &str) {
    /// Many threads let the timeouts of lost connections overlap.
    const THREADS: usize = 64;
    let count = held.len();
    let errors =
        crate::concurrently(THREADS, held, Held::check).into_iter().filter_map(Result::err);
    let errors: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
    assert!(errors.is_empty(), "{when}, {} of {count} broke:\n{}", errors.len(), errors.join("\n"));
}

fn dial(client: &Host, protocol: Protocol, to: SocketAddr) -> Result<(Connection, Answer)> {
    let socket = client.socket(protocol, Family::of(to.ip()));
    let mut connection = Connection::open(socket, to, TIMEOUT).context(protocol)?;
    let answer = connection.ping().context(protocol)?;
    Ok((connection, answer))
}

fn same<T: PartialEq + fmt::Debug>(now: &T, first: &T) -> Result<()> {
    ensure!(now == first, "{first:?} became {now:?}");
    Ok(())
}
