//! What the clients and the backend of each load do.

use std::{
    fmt,
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use socket2::{SockRef, Socket};

use super::{Stage, Tally, backend::serving, clients::Clients, shelf::Shelf, tally::Wait};
use crate::{Connection, Family, Host, Protocol, concurrently, flows, tcp_info::TcpInfo};

/// An answer that takes longer counts as failed. No datagram is sent twice.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// The backend closes first, so its TIME-WAIT sockets meet any port that is reused.
    ShortConnections,
    /// Each client resets its connection while data is still outstanding.
    AbortedUploads,
    /// A new UDP socket for each, as resolvers do it.
    QueriesFromNode,
    QueriesFromOutside,
    /// All are open at once, and are used again at the end.
    OpenConnections,
    /// Short connections from many clients. Each leaves a closed flow that holds a source port.
    ConnectionsBeyondPorts,
    /// UDP flows of two exchanges from many clients, as glibc's lookups are. If the node took them
    /// for streams, it would keep them and their source ports four times as long.
    LookupsBeyondPorts,
    /// Lookups to a local backend. No masquerade limits their number, so they would fill conntrack.
    LookupsBeyondTable,
}

impl Pattern {
    pub(super) fn run(self, stage: &Stage, count: u32, rate: u32) -> Tally {
        let queries = |client, to| Tally::of(stage.node(), count, rate, || query(client, to));
        match self {
            Self::ShortConnections => {
                short_connections(stage, count, rate, || Ok(tcp_socket(stage)))
            }
            Self::AbortedUploads => aborted_uploads(stage, count, rate),
            Self::QueriesFromNode => queries(stage.node(), stage.service.cluster_ip(Family::V4)),
            Self::QueriesFromOutside => queries(stage.lab.outside(), stage.node_port()),
            Self::OpenConnections => open_connections(stage, count, rate),
            Self::ConnectionsBeyondPorts => {
                let clients = Clients::on(stage.lab.outside());
                short_connections(stage, count, rate, || clients.socket(Protocol::Tcp))
            }
            Self::LookupsBeyondPorts => lookups(stage, stage.node_port(), count, rate),
            Self::LookupsBeyondTable => {
                let pod = stage.node().pod("resolver");
                let local = stage.lab.service("local").with_node_port().external_local();
                let local = local.endpoints([pod.endpoint()]);
                stage.lab.apply(&local);
                lookups(stage, local.node_port(stage.node_port().ip()), count, rate)
            }
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::ShortConnections => "short connections",
            Self::AbortedUploads => "aborted uploads",
            Self::QueriesFromNode => "queries from the node",
            Self::QueriesFromOutside => "queries from outside",
            Self::OpenConnections => "open connections",
            Self::ConnectionsBeyondPorts => "connections beyond the ports",
            Self::LookupsBeyondPorts => "lookups beyond the ports",
            Self::LookupsBeyondTable => "lookups beyond the table",
        })
    }
}

fn short_connections(
    stage: &Stage,
    count: u32,
    rate: u32,
    socket: impl Fn() -> io::Result<Socket> + Sync,
) -> Tally {
    let attempt = || {
        let (stream, wait) = connect(stage, socket()?)?;
        io::read_to_string(stream).map(|_| wait)
    };
    serving(stage, drop, || Tally::of(stage.node(), count, rate, attempt))
}

fn aborted_uploads(stage: &Stage, count: u32, rate: u32) -> Tally {
    let drain = |mut stream: TcpStream| {
        thread::spawn(move || {
            let mut buffer = vec![0; 1 << 20];
            while let Ok(1..) = stream.read(&mut buffer) {}
        });
    };
    let upload = vec![0; 2 << 20];
    let attempt = || {
        let (mut stream, wait) = connect(stage, tcp_socket(stage))?;
        stream.write_all(&upload)?;
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        Ok(wait)
    };
    let mut tally = serving(stage, drain, || Tally::of(stage.node(), count, rate, attempt));
    if stage.node().proxy().is_some_and(|proxy| proxy.is_agent()) {
        (0..unclosed_flows(stage)).for_each(|_| tally.fail("its flow stays open".into()));
    }
    tally
}

/// How many TCP flows the agent's own table still takes for open, after time for the last resets to pass.
fn unclosed_flows(stage: &Stage) -> usize {
    let began = Instant::now();
    loop {
        let flows = flows::of(stage.node(), Protocol::Tcp);
        let open =
            flows.iter().filter(|flow| flow.engine == "bpf" && flow.state != "Closed").count();
        if open == 0 || began.elapsed() > TIMEOUT {
            return open;
        }
        thread::sleep(Duration::from_millis(200));
    }
}

fn open_connections(stage: &Stage, count: u32, rate: u32) -> Tally {
    // The search for an ephemeral port gets slow once half of them are taken.
    stage.lab.outside().sysctls(&[("ipv4/ip_local_port_range", "1024 65535")]);
    let (clients, servers) = (Shelf::default(), Shelf::default());
    let attempt = || {
        let (stream, wait) = connect(stage, tcp_socket(stage))?;
        clients.put(stream);
        Ok(wait)
    };
    let mut tally = serving(
        stage,
        |stream| servers.put(stream),
        || Tally::of(stage.node(), count, rate, attempt),
    );
    for mut server in servers.into_batches().flatten() {
        // If this fails, the client's read does too.
        let _ = server.write_all(b"!");
    }
    let mut clients = clients.into_batches().flatten();
    if let Err(error) = clients.try_for_each(|mut client| client.read_exact(&mut [0])) {
        tally.fail(format!("using it again: {error}"));
    }
    tally
}

/// Afterwards another Service must still be open. It has the remote backend, and so needs the same
/// source ports.
fn lookups(stage: &Stage, to: SocketAddr, count: u32, rate: u32) -> Tally {
    const CONNECTIONS_AFTERWARDS: usize = 40;
    let other = stage.lab.service("other").with_node_port().endpoints([stage.backend.endpoint()]);
    stage.lab.apply(&other);
    stage.lab.settle();
    stage.lab.outside().wait_for_answer(Protocol::Udp, to);

    let clients = Clients::on(stage.lab.outside());
    let open = |protocol, to| Connection::open(clients.socket(protocol)?, to, TIMEOUT);
    let lookup = || {
        let (mut socket, began) = (open(Protocol::Udp, to)?, Instant::now());
        socket.ping()?;
        socket.ping()?;
        Ok(Wait { took: began.elapsed(), resent: false })
    };
    let mut tally = Tally::of(stage.node(), count, rate, lookup);

    let to = other.node_port(to.ip());
    let protocols = [Protocol::Tcp, Protocol::Udp].repeat(CONNECTIONS_AFTERWARDS);
    let ask = |protocol| (protocol, open(protocol, to).and_then(|mut it| it.ping()));
    for (protocol, answer) in concurrently(usize::MAX, protocols, ask) {
        if let Err(error) = answer {
            tally.fail(format!("{protocol} to another Service afterwards: {error}"));
        }
    }
    tally
}

fn tcp_socket(stage: &Stage) -> Socket {
    stage.lab.outside().socket(Protocol::Tcp, Family::V4)
}

/// From outside to the node port, up to the backend's first byte.
fn connect(stage: &Stage, socket: Socket) -> io::Result<(TcpStream, Wait)> {
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    let began = Instant::now();
    socket.connect_timeout(&stage.node_port().into(), TIMEOUT)?;
    (&socket).read_exact(&mut [0])?;
    let wait = Wait { took: began.elapsed(), resent: TcpInfo::of(&socket)?.resent() > 0 };
    Ok((socket.into(), wait))
}

fn query(client: &Host, to: SocketAddr) -> io::Result<Wait> {
    let mut socket = Connection::open(client.socket(Protocol::Udp, Family::V4), to, TIMEOUT)?;
    let began = Instant::now();
    socket.ping()?;
    Ok(Wait { took: began.elapsed(), resent: false })
}
