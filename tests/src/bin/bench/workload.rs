//! The timed loops. One thread plays client and server, so no time goes to waking another.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use serde::Serialize;
use socket2::Socket;
use tests::{Dual, Family, Host, Protocol, eventually};

use crate::stage::{Backend, PORT};

const CONNECTIONS: usize = 200;
const ROUND_TRIPS: usize = 1000;
const STREAM_BYTES: usize = 64 << 20;
const MESSAGE: [u8; 64] = [0; 64];
/// A lost packet ends the run, instead of becoming a slow sample.
const TIMEOUT: Duration = Duration::from_millis(900);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// Connect, one echo, and reset.
    Connection,
    RoundTrip,
    UdpRoundTrip,
    Throughput,
}

/// The sockets behind a backend's Services.
pub struct Server {
    listeners: Dual<Socket>,
    /// One for each address, so that a reply comes from where its request went.
    datagrams: Vec<UdpSocket>,
}

impl Server {
    pub fn new(backend: &Backend) -> io::Result<Self> {
        let bind = |protocol, ip: IpAddr| -> io::Result<Socket> {
            let socket = socket(&backend.pod, protocol, Family::of(ip))?;
            socket.set_reuse_address(true)?;
            if ip.is_ipv6() {
                socket.set_only_v6(true)?;
            }
            socket.bind(&SocketAddr::new(ip, PORT).into())?;
            if protocol == Protocol::Tcp {
                socket.listen(16)?;
            }
            Ok(socket)
        };
        let addresses = backend.addresses.iter().flat_map(|ips| ips.both());
        Ok(Self {
            listeners: Dual {
                v4: bind(Protocol::Tcp, Ipv4Addr::UNSPECIFIED.into())?,
                v6: bind(Protocol::Tcp, Ipv6Addr::UNSPECIFIED.into())?,
            },
            datagrams: addresses
                .map(|ip| bind(Protocol::Udp, ip).map(Into::into))
                .collect::<Result<_, _>>()?,
        })
    }

    /// The socket at which a datagram is waiting.
    fn reached(&self) -> io::Result<&UdpSocket> {
        let has_datagram = |socket: &&UdpSocket| {
            let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT;
            socket2::SockRef::from(*socket).recv_with_flags(&mut [], flags).is_ok()
        };
        let began = Instant::now();
        while began.elapsed() < TIMEOUT {
            if let Some(socket) = self.datagrams.iter().find(has_datagram) {
                return Ok(socket);
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

/// A client, the addresses that it takes in turn, and the server behind them.
pub struct Path<'a> {
    pub client: &'a Host,
    pub destinations: Vec<SocketAddr>,
    pub server: &'a Server,
}

impl Path<'_> {
    /// Fills neighbour tables and caches.
    pub fn warm_up(&self, workload: Workload) {
        eventually(&format!("{} to answer", self.destinations[0]), || self.run(workload, 0));
    }

    /// One sample: microseconds for each operation, or gigabits a second.
    pub fn run(&self, workload: Workload, round: usize) -> io::Result<f64> {
        let to = self.destinations[round % self.destinations.len()];
        match workload {
            Workload::Connection => self.connections(),
            Workload::RoundTrip => {
                let (client, server) = self.open(self.socket(Protocol::Tcp)?, to)?;
                time_each(0..ROUND_TRIPS, |_| echo(&client, &server))
            }
            Workload::UdpRoundTrip => self.datagrams(to),
            Workload::Throughput => self.stream(to),
        }
    }

    fn connections(&self) -> io::Result<f64> {
        // Made beforehand: a socket of another host comes by way of another process.
        let sockets = (0..CONNECTIONS).map(|_| self.socket(Protocol::Tcp));
        let sockets = sockets.collect::<io::Result<Vec<_>>>()?;
        time_each(sockets.into_iter().zip(self.destinations.iter().cycle()), |(socket, &to)| {
            let (client, server) = self.open(socket, to)?;
            echo(&client, &server)?;
            // The client goes first. Its reset leaves the server nothing to send.
            drop(client);
            Ok(())
        })
    }

    fn datagrams(&self, to: SocketAddr) -> io::Result<f64> {
        let client = UdpSocket::from(self.socket(Protocol::Udp)?);
        client.connect(to)?;
        client.send(&MESSAGE)?;
        let server = self.server.reached()?;
        let mut message = MESSAGE;
        server.recv(&mut message)?;
        time_each(0..ROUND_TRIPS, |_| {
            client.send(&message)?;
            let (_, source) = server.recv_from(&mut message)?;
            server.send_to(&message, source)?;
            client.recv(&mut message).map(drop)
        })
    }

    fn stream(&self, to: SocketAddr) -> io::Result<f64> {
        let (mut client, mut server) = self.open(self.socket(Protocol::Tcp)?, to)?;
        let (mut buffer, mut sent) = (vec![0; 1 << 18], 0);
        // A blocking write could wait for this very thread to read.
        client.set_nonblocking(true)?;
        let began = Instant::now();
        while sent < STREAM_BYTES {
            match client.write(&buffer) {
                Ok(length) => sent += server.read_exact(&mut buffer[..length]).map(|()| length)?,
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock && began.elapsed() < 60 * TIMEOUT => {}
                Err(error) => return Err(error),
            }
        }
        Ok(sent as f64 * 8e-9 / began.elapsed().as_secs_f64())
    }

    fn socket(&self, protocol: Protocol) -> io::Result<Socket> {
        socket(self.client, protocol, Family::of(self.destinations[0].ip()))
    }

    fn open(&self, client: Socket, to: SocketAddr) -> io::Result<(Socket, Socket)> {
        client.connect(&to.into())?;
        let listeners = &self.server.listeners;
        let (server, _) = if to.is_ipv4() { &listeners.v4 } else { &listeners.v6 }.accept()?;
        Ok((client, server))
    }
}

/// An accepted socket inherits these options from its listener.
fn socket(host: &Host, protocol: Protocol, family: Family) -> io::Result<Socket> {
    let socket = host.socket(protocol, family);
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    if protocol == Protocol::Tcp {
        socket.set_tcp_nodelay(true)?;
        // Closing resets, so that no port lingers in TIME_WAIT.
        socket.set_linger(Some(Duration::ZERO))?;
    }
    Ok(socket)
}

fn echo(mut client: &Socket, mut server: &Socket) -> io::Result<()> {
    let mut message = MESSAGE;
    client.write_all(&message)?;
    server.read_exact(&mut message)?;
    server.write_all(&message)?;
    client.read_exact(&mut message)
}

/// The mean microseconds that `work` takes on an item.
fn time_each<T>(
    items: impl Iterator<Item = T>,
    mut work: impl FnMut(T) -> io::Result<()>,
) -> io::Result<f64> {
    let (began, mut count) = (Instant::now(), 0.0);
    for item in items {
        work(item)?;
        count += 1.0;
    }
    Ok(began.elapsed().as_secs_f64() * 1e6 / count)
}
