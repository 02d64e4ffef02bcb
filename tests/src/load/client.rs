//! The sockets of one route.

use std::{
    fmt, io,
    net::UdpSocket,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use socket2::Socket;

use super::{Route, Traffic};
use crate::{Answer, Connection, Family, Protocol, probe::ping_unconnected, tcp_info::TcpInfo};

/// An answer that takes longer counts as lost. No datagram is sent twice.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The second after which TCP resends a SYN, less the slack of the kernel's coarse clock.
pub const STALL: Duration = Duration::from_millis(950);

/// What TCP had to send again in one exchange.
#[derive(Clone, Copy, Default)]
pub struct Resent {
    pub syns: u32,
    /// Whether a SYN was resent sooner than any timer would.
    pub after_challenge: bool,
    /// By both ends, if the exchange stalled. A stall without any is that of a slow program.
    pub during_stall: u32,
}

/// A long-lived socket is made at its first use, and again after a loss.
pub struct Client<'a> {
    route: &'a Route<'a>,
    tcp: Option<Stream>,
    udp: Option<Connection>,
    unconnected: Option<UdpSocket>,
}

struct Stream {
    connection: Connection,
    /// Resent segments that can be the cause of no further stall.
    explained: u32,
}

impl<'a> Client<'a> {
    pub fn new(route: &'a Route<'a>) -> Self {
        Self { route, tcp: None, udp: None, unconnected: None }
    }

    pub fn exchange(&mut self, traffic: Traffic) -> Result<Resent> {
        let (route, mut resent) = (self.route, Resent::default());
        let answer = match traffic {
            Traffic::NewTcp => route.ping_tcp(&mut None, &mut resent)?,
            Traffic::LongTcp => route.ping_tcp(&mut self.tcp, &mut resent)?,
            Traffic::NewUdp => route.ping_udp(&mut None)?,
            Traffic::LongUdp => route.ping_udp(&mut self.udp)?,
            Traffic::UnconnectedUdp => route.ping_unconnected(&mut self.unconnected)?,
        };
        ensure!(route.backends.contains(&answer.backend), "{} answered", answer.backend);
        Ok(resent)
    }
}

impl Route<'_> {
    fn ping_tcp(&self, kept: &mut Option<Stream>, resent: &mut Resent) -> Result<Answer> {
        let began = Instant::now();
        let mut stream = match kept.take() {
            Some(stream) => stream,
            None => self.open_stream(resent)?,
        };
        let answer = ping(&mut stream.connection)?;
        if began.elapsed() >= STALL {
            let by_server = stream.connection.resent_by_server().map_err(name_silence)?;
            let total = by_server + TcpInfo::of(stream.connection.socket())?.resent();
            resent.during_stall = total.saturating_sub(stream.explained);
            stream.explained = total;
        }
        *kept = Some(stream);
        Ok(answer)
    }

    fn open_stream(&self, resent: &mut Resent) -> Result<Stream> {
        let socket = self.socket(Protocol::Tcp);
        let began = Instant::now();
        let connection = self.connect(socket)?;
        let (took, info) = (began.elapsed(), TcpInfo::of(connection.socket())?);
        resent.syns = info.resent();
        let was_quick = took.saturating_sub(info.since_last_send()) < STALL / 2;
        resent.after_challenge = was_quick && resent.syns > 0;
        Ok(Stream { connection, explained: if was_quick { resent.syns } else { 0 } })
    }

    fn ping_udp(&self, kept: &mut Option<Connection>) -> Result<Answer> {
        let open = || self.connect(self.socket(Protocol::Udp));
        let mut connection = kept.take().map_or_else(open, Ok)?;
        let answer = ping(&mut connection)?;
        *kept = Some(connection);
        Ok(answer)
    }

    fn ping_unconnected(&self, kept: &mut Option<UdpSocket>) -> Result<Answer> {
        let socket = kept.take().unwrap_or_else(|| self.socket(Protocol::Udp).into());
        let answer = ping_unconnected(&socket, self.to, TIMEOUT).map_err(name_silence)?;
        *kept = Some(socket);
        Ok(answer)
    }

    fn socket(&self, protocol: Protocol) -> Socket {
        self.client.socket(protocol, Family::of(self.to.ip()))
    }

    fn connect(&self, socket: Socket) -> Result<Connection> {
        let same_socket = socket.try_clone()?;
        Connection::open(socket, self.to, TIMEOUT)
            .map_err(name_silence)
            .context("connecting")
            .with_context(|| OnPort::of(&same_socket))
    }
}

fn ping(connection: &mut Connection) -> Result<Answer> {
    connection.ping().map_err(name_silence).with_context(|| OnPort::of(connection.socket()))
}

/// The client's port in a failed exchange, by which its flow can be found.
#[derive(Clone, Copy, Debug)]
pub struct OnPort(pub u16);

impl OnPort {
    fn of(socket: &Socket) -> Self {
        Self(socket.local_addr().ok().and_then(|it| it.as_socket()).map_or(0, |it| it.port()))
    }
}

impl fmt::Display for OnPort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "on port {}", self.0)
    }
}

fn name_silence(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::other(format!("no answer in {TIMEOUT:?}")),
        _ => error,
    }
}
