//! Trying frontends with every kind of socket at once.

use std::{
    io::Read,
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use socket2::Socket;
use tests::{Answer, Connection, Family, Host, Outcome, PATIENCE, Protocol, SILENCE, concurrently};

use crate::neighbours::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Tcp,
    /// With a source address and port before it connects.
    BoundTcp,
    Udp,
    UnconnectedUdp,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Tcp, Self::BoundTcp, Self::Udp, Self::UnconnectedUdp];

    pub fn probe(self, client: &Host, to: SocketAddr, timeout: Duration) -> Outcome {
        match self {
            Self::Tcp => client.probe(Protocol::Tcp, to, timeout),
            Self::Udp => client.probe(Protocol::Udp, to, timeout),
            Self::UnconnectedUdp => client.probe_unconnected(to, timeout),
            Self::BoundTcp => {
                let family = Family::of(to.ip());
                let source = if to.ip().is_loopback() { to.ip() } else { client.ip(family) };
                let socket = client.socket(Protocol::Tcp, family);
                socket.bind(&SocketAddr::new(source, 0).into()).unwrap();
                ping(socket, to, timeout)
            }
        }
    }
}

pub fn ping(socket: Socket, to: SocketAddr, timeout: Duration) -> Outcome {
    Connection::open(socket, to, timeout).and_then(|mut connection| connection.ping()).into()
}

/// One new connection, and what came of it.
pub struct Dial<'a> {
    pub client: &'a Host,
    pub kind: Kind,
    pub to: SocketAddr,
    /// The backend that its [`Target`] names.
    pub backend: &'a str,
    pub outcome: Outcome,
}

impl Dial<'_> {
    pub fn answer(&self) -> Option<&Answer> {
        if let Outcome::Answered(answer) = &self.outcome { Some(answer) } else { None }
    }

    pub fn is_served(&self) -> bool {
        self.answer().is_some_and(|answer| answer.backend == self.backend)
    }

    pub fn family(&self) -> Family {
        Family::of(self.to.ip())
    }
}

/// Dials each target from each client by each kind of socket, and reports all that are not right.
#[track_caller]
pub fn assert_each(
    clients: &[&Host],
    targets: &[Target],
    timeout: Duration,
    wanted: &str,
    is_right: impl Fn(&Dial) -> bool,
) {
    let routes = clients.iter().flat_map(|&client| targets.iter().map(move |it| (client, it)));
    let dials = routes.flat_map(|route| Kind::ALL.map(|kind| (route, kind)));
    let dials = concurrently(usize::MAX, dials, |((client, (to, backend)), kind)| Dial {
        client,
        kind,
        to: *to,
        backend,
        outcome: kind.probe(client, *to, timeout),
    });
    let describe = |Dial { client, kind, to, backend, outcome }: &Dial| {
        format!("{kind:?} from {} to {to} for {backend}: {outcome:?}\n", client.name())
    };
    let wrong: String = dials.iter().filter(|dial| !is_right(dial)).map(describe).collect();
    assert!(wrong.is_empty(), "of {} dials, these were not {wanted}:\n{wrong}", dials.len());
}

#[track_caller]
pub fn assert_served(clients: &[&Host], targets: &[Target]) {
    assert_each(clients, targets, PATIENCE, "served", |dial| dial.is_served());
}

#[track_caller]
pub fn assert_silent(clients: &[&Host], targets: &[Target]) {
    assert_each(clients, targets, SILENCE, "dropped", |dial| dial.outcome == Outcome::Dropped);
}

#[track_caller]
pub fn assert_refused(clients: &[&Host], targets: &[Target]) {
    assert_each(clients, targets, PATIENCE, "refused", |dial| dial.outcome == Outcome::Refused);
}

/// Sends the first packet of a flow, and waits for nothing.
pub fn begin(client: &Host, protocol: Protocol, to: SocketAddr) -> Socket {
    let socket = client.socket(protocol, Family::of(to.ip()));
    socket.set_nonblocking(true).unwrap();
    // TCP reports that it is in progress, and UDP that the host's own firewall dropped it.
    _ = socket.connect(&to.into());
    if protocol == Protocol::Udp {
        _ = socket.send(b"ping");
    }
    socket
}

/// The answer to [`begin`], if it has come.
pub fn take_answer(mut socket: &Socket) -> Option<Answer> {
    let mut reply = [0; 512];
    let length = socket.read(&mut reply).ok()?;
    Some(Answer::parse(&reply[..length]).unwrap().0)
}

/// On the host's address. Port 0 takes any.
pub fn udp_socket(host: &Host, family: Family, port: u16, timeout: Duration) -> UdpSocket {
    let socket = host.bound_socket(Protocol::Udp, family, port);
    socket.set_read_timeout(Some(timeout)).unwrap();
    socket.into()
}

pub fn protocols_and_families() -> impl Iterator<Item = (Protocol, Family)> {
    [Protocol::Tcp, Protocol::Udp].into_iter().flat_map(|it| Family::BOTH.map(|f| (it, f)))
}
