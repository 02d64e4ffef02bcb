//! The backend of every test.
//!
//! The backend starts each connection, and each reply to a datagram, with a line that holds its name
//! and the source it saw. Then it echoes what it was sent.

use std::{
    fmt,
    io::{self, Write},
    net::{Shutdown, SocketAddr, TcpListener, UdpSocket},
    thread::{self, JoinHandle},
    time::Duration,
};

use socket2::Socket;

use crate::{Family, Host, Protocol, tcp_info::TcpInfo};

/// Every node and pod runs an [`Echo`] on this port.
pub const ECHO_PORT: u16 = 8080;

/// On a stream this is not echoed, but answered with how many segments the server has resent.
pub(crate) const RESENT_QUESTION: &[u8] = b"how many segments were resent?";

/// The line with which an [`Echo`] starts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Answer {
    pub backend: String,
    pub source: SocketAddr,
}

impl Answer {
    /// Splits what an [`Echo`] sent into its first line and the echoed bytes.
    pub fn parse(reply: &[u8]) -> io::Result<(Self, &[u8])> {
        let parse = || {
            let end = reply.iter().position(|&byte| byte == b'\n')?;
            let (backend, source) = str::from_utf8(&reply[..end]).ok()?.split_once(' ')?;
            Some((
                Self { backend: backend.into(), source: source.parse().ok()? },
                &reply[end + 1..],
            ))
        };
        parse()
            .ok_or_else(|| io::Error::other(format!("not an answer: \"{}\"", reply.escape_ascii())))
    }

    pub(crate) fn line(&self) -> Vec<u8> {
        format!("{self}\n").into()
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.backend, self.source)
    }
}

/// Dropping it closes the port. Established connections go on.
pub struct Echo {
    socket: Socket,
    thread: Option<JoinHandle<()>>,
}

impl Echo {
    pub fn start(host: &Host, name: &str, protocol: Protocol, address: SocketAddr) -> Self {
        Self::serve(host, name, protocol, address, Duration::ZERO)
    }

    /// A TCP server that waits before its first line, as one on a starved processor does.
    pub fn start_slow(host: &Host, name: &str, address: SocketAddr, delay: Duration) -> Self {
        Self::serve(host, name, Protocol::Tcp, address, delay)
    }

    fn serve(
        host: &Host,
        name: &str,
        protocol: Protocol,
        address: SocketAddr,
        delay: Duration,
    ) -> Self {
        let socket = host.socket(protocol, Family::of(address.ip()));
        let listen = || {
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            if protocol != Protocol::Udp {
                socket.listen(4096)?;
            }
            socket.try_clone()
        };
        let served = listen()
            .unwrap_or_else(|error| panic!("serving {protocol} {address} as {name}: {error}"));
        let name = name.to_owned();
        let thread = thread::spawn(move || match protocol {
            Protocol::Udp => serve_datagrams(&served.into(), &name),
            Protocol::Tcp | Protocol::Sctp => serve_streams(&served.into(), &name, delay),
        });
        // On Linux 6.1 nothing wakes an SCTP listener, so that one ends with the process.
        Self { socket, thread: (protocol != Protocol::Sctp).then_some(thread) }
    }

    /// Serves [`ECHO_PORT`] on the host's addresses, under its name.
    pub(crate) fn start_all(host: &Host, protocols: &[Protocol]) -> Vec<Self> {
        Self::start_on(host, host.name(), protocols, ECHO_PORT)
    }

    /// Serves a port on both of the host's addresses.
    pub fn start_on(host: &Host, name: &str, protocols: &[Protocol], port: u16) -> Vec<Self> {
        let serve =
            |protocol, family| Self::start(host, name, protocol, host.ips().at(family, port));
        protocols.iter().flat_map(|&protocol| Family::BOTH.map(|f| serve(protocol, f))).collect()
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        // This wakes the thread, even where it reports that the socket is not connected.
        let _ = self.socket.shutdown(Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

fn serve_datagrams(socket: &UdpSocket, name: &str) {
    let mut request = vec![0; 1 << 16];
    while let Ok((length, source)) = socket.recv_from(&mut request) {
        let mut reply = Answer { backend: name.into(), source }.line();
        reply.extend(&request[..length]);
        let _ = socket.send_to(&reply, source);
    }
}

fn serve_streams(listener: &TcpListener, name: &str, delay: Duration) {
    loop {
        let (stream, source) = match listener.accept() {
            Ok(accepted) => accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(_) => return,
        };
        let line = Answer { backend: name.into(), source }.line();
        thread::spawn(move || {
            thread::sleep(delay);
            let _ = stream.set_nodelay(true);
            (&stream).write_all(&line)?;
            // Through a buffer, because splicing would bypass the socket's ordinary paths.
            let mut buffer = [0; 1 << 14];
            while let length @ 1.. = io::Read::read(&mut &stream, &mut buffer)? {
                match &buffer[..length] {
                    RESENT_QUESTION => {
                        (&stream).write_all(&TcpInfo::of(&stream)?.resent().to_be_bytes())?
                    }
                    request => (&stream).write_all(request)?,
                }
            }
            io::Result::Ok(())
        });
    }
}
