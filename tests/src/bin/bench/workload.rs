//! The timed loops. Without a real program, one thread plays client and server.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, UdpSocket},
    ops::Range,
    time::{Duration, Instant},
};

use serde::Serialize;
use socket2::Socket;
use tests::{Family, Host, Protocol, eventually};

use crate::{
    servers::Server,
    stopwatch::{Sample, Stopwatch},
};

const CONNECTIONS: usize = 200;
const ROUND_TRIPS: usize = 1000;
const MEBIBYTE: usize = 1 << 20;
const STREAM_BYTES: usize = 64 * MEBIBYTE;
/// The source ports of the slow flows. Each sample takes the next of them.
const SLOW_FLOWS: Range<u16> = 20_000..60_000;
const SLOW_FLOWS_IN_A_SAMPLE: usize = 2000;
const MESSAGE: [u8; 64] = [0; 64];
/// A lost packet ends the run, instead of becoming a slow sample.
pub const TIMEOUT: Duration = Duration::from_millis(900);

/// A request to a real program, and how its answer must end.
struct Exchange(&'static [u8], &'static [u8]);

const HTTP: Exchange = Exchange(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n", b"\r\n\r\nhello");
const HTTP_CLOSE: Exchange = Exchange(b"GET / HTTP/1.0\r\n\r\n", HTTP.1);
const REDIS: Exchange = Exchange(b"*3\r\n$3\r\nSET\r\n$3\r\nkey\r\n$5\r\nvalue\r\n", b"+OK\r\n");
/// For the address of `web.test`.
const DNS: Exchange =
    Exchange(b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x03web\x04test\0\0\x01\0\x01", &[192, 0, 2, 1]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    // Connect, one echo, and reset.
    Connection,
    // The same, but the server closes first, with a FIN.
    ConnectionFin,
    RoundTrip,
    UdpRoundTrip,
    Stream,
    HttpKeepAlive,
    HttpClose,
    Redis,
    Dns,
    DnsUnconnected,
    SlowFlows,
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Connection => "new connection",
            Self::ConnectionFin => "new connection, ending with FINs",
            Self::RoundTrip => "round trip",
            Self::UdpRoundTrip => "UDP round trip",
            Self::Stream => "a MiB of a stream",
            Self::HttpKeepAlive => "nginx with keep-alive",
            Self::HttpClose => "nginx without keep-alive",
            Self::Redis => "Redis",
            Self::Dns => "DNS query on a new socket",
            Self::DnsUnconnected => "DNS query on a new unconnected socket",
            Self::SlowFlows => "DNS query on one of 40,000 open flows",
        }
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
        let all_flows = SLOW_FLOWS.len() / SLOW_FLOWS_IN_A_SAMPLE;
        for round in 0..if workload == Workload::SlowFlows { all_flows } else { 1 } {
            let what = format!("{} to answer", self.destinations[0]);
            eventually(&what, || self.run(workload, round));
        }
    }

    pub fn run(&self, workload: Workload, round: usize) -> io::Result<Sample> {
        let to = self.destinations[round % self.destinations.len()];
        match workload {
            Workload::Connection => self.on_new_sockets(Protocol::Tcp, |client| {
                let server = self.accept()?;
                echo(&client, &server)?;
                // The client goes first. Its reset leaves the server nothing to send.
                drop(client);
                Ok(())
            }),
            Workload::ConnectionFin => self.on_new_sockets(Protocol::Tcp, |mut client| {
                let server = self.accept()?;
                echo(&client, &server)?;
                server.shutdown(Shutdown::Write)?;
                client.read_to_end(&mut Vec::new())?;
                client.shutdown(Shutdown::Write)
            }),
            Workload::RoundTrip => {
                let (client, server) = (self.connect(Protocol::Tcp, to)?, self.accept()?);
                self.time_each(0..ROUND_TRIPS, |_| echo(&client, &server))
            }
            Workload::UdpRoundTrip => self.datagrams(to),
            Workload::Stream => self.stream(to),
            Workload::HttpKeepAlive => self.on_one_connection(to, &HTTP),
            Workload::HttpClose => self.on_new_sockets(Protocol::Tcp, |mut client| {
                HTTP_CLOSE.perform(&client)?;
                client.read_to_end(&mut Vec::new()).map(drop)
            }),
            Workload::Redis => self.on_one_connection(to, &REDIS),
            Workload::Dns => self.on_new_sockets(Protocol::Udp, |client| DNS.perform(&client)),
            Workload::DnsUnconnected => self.on_each_socket(Protocol::Udp, |client, to| {
                client.send_to(DNS.0, &to.into())?;
                // As a resolver does, it asks who has answered.
                let mut answer = [0; 512];
                let (length, source) = UdpSocket::from(client).recv_from(&mut answer)?;
                DNS.check(if source == to { &answer[..length] } else { b"from another address" })
            }),
            Workload::SlowFlows => self.slow_flows(round),
        }
    }

    /// Times connecting, `work` and closing.
    fn on_new_sockets(
        &self,
        protocol: Protocol,
        work: impl Fn(Socket) -> io::Result<()>,
    ) -> io::Result<Sample> {
        self.on_each_socket(protocol, |socket, to| {
            socket.connect(&to.into())?;
            work(socket)
        })
    }

    fn on_each_socket(
        &self,
        protocol: Protocol,
        work: impl Fn(Socket, SocketAddr) -> io::Result<()>,
    ) -> io::Result<Sample> {
        // Made beforehand: a socket of another host comes by way of another process.
        let sockets = (0..CONNECTIONS).map(|_| socket(self.client, protocol, self.family()));
        let sockets = sockets.collect::<io::Result<Vec<_>>>()?;
        let calls = sockets.into_iter().zip(self.destinations.iter().cycle());
        self.time_each(calls, |(socket, &to)| work(socket, to))
    }

    /// A process may not have a socket for each flow, so a new one takes the flow's port.
    fn slow_flows(&self, round: usize) -> io::Result<Sample> {
        let ports = SLOW_FLOWS.cycle().skip(round * SLOW_FLOWS_IN_A_SAMPLE);
        let resume = |port: u16| {
            let client = socket(self.client, Protocol::Udp, self.family())?;
            client.bind(&self.client.ips().at(self.family(), port).into())?;
            let to = self.destinations[usize::from(port) % self.destinations.len()];
            client.connect(&to.into()).map(|()| client)
        };
        let clients = ports.take(SLOW_FLOWS_IN_A_SAMPLE).map(resume);
        self.time_each(clients.collect::<io::Result<Vec<_>>>()?.iter(), |it| DNS.perform(it))
    }

    fn on_one_connection(&self, to: SocketAddr, exchange: &Exchange) -> io::Result<Sample> {
        let client = self.connect(Protocol::Tcp, to)?;
        self.time_each(0..ROUND_TRIPS, |_| exchange.perform(&client))
    }

    fn datagrams(&self, to: SocketAddr) -> io::Result<Sample> {
        let client = UdpSocket::from(self.connect(Protocol::Udp, to)?);
        client.send(&MESSAGE)?;
        let server = self.server.sockets().reached()?;
        let mut message = MESSAGE;
        server.recv(&mut message)?;
        self.time_each(0..ROUND_TRIPS, |_| {
            client.send(&message)?;
            let (_, source) = server.recv_from(&mut message)?;
            server.send_to(&message, source)?;
            client.recv(&mut message).map(drop)
        })
    }

    fn stream(&self, to: SocketAddr) -> io::Result<Sample> {
        let (mut client, mut server) = (self.connect(Protocol::Tcp, to)?, self.accept()?);
        let (mut buffer, mut sent) = (vec![0; 1 << 18], 0);
        // A blocking write could wait for this very thread to read.
        client.set_nonblocking(true)?;
        let (began, watch) = (Instant::now(), Stopwatch::start(None)?);
        while sent < STREAM_BYTES {
            match client.write(&buffer) {
                Ok(length) => sent += server.read_exact(&mut buffer[..length]).map(|()| length)?,
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock && began.elapsed() < 60 * TIMEOUT => {}
                Err(error) => return Err(error),
            }
        }
        watch.stop(sent as f64 / MEBIBYTE as f64)
    }

    fn family(&self) -> Family {
        Family::of(self.destinations[0].ip())
    }

    fn connect(&self, protocol: Protocol, to: SocketAddr) -> io::Result<Socket> {
        let client = socket(self.client, protocol, self.family())?;
        client.connect(&to.into())?;
        Ok(client)
    }

    fn accept(&self) -> io::Result<Socket> {
        self.server.sockets().accept(self.family())
    }

    fn time_each<T>(
        &self,
        items: impl Iterator<Item = T>,
        mut work: impl FnMut(T) -> io::Result<()>,
    ) -> io::Result<Sample> {
        let (watch, mut count) = (Stopwatch::start(self.server.pid())?, 0.0);
        for item in items {
            work(item)?;
            count += 1.0;
        }
        watch.stop(count)
    }
}

impl Exchange {
    /// Each answer is small, and comes in one piece.
    fn perform(&self, mut client: &Socket) -> io::Result<()> {
        let mut answer = [0; 512];
        client.write_all(self.0)?;
        let length = client.read(&mut answer)?;
        self.check(&answer[..length])
    }

    fn check(&self, answer: &[u8]) -> io::Result<()> {
        if answer.ends_with(self.1) {
            return Ok(());
        }
        Err(io::Error::other(format!("a wrong answer: {}", answer.escape_ascii())))
    }
}

/// An accepted socket inherits these options from its listener.
pub fn socket(host: &Host, protocol: Protocol, family: Family) -> io::Result<Socket> {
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
