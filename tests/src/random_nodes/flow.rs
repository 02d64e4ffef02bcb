//! One client's socket, and what it sees.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    thread,
    time::Duration,
};

use super::{
    rule::{BURST, LONG, PAYLOAD},
    stage::{BACKEND_PORT, Backend, Client, Stage},
};
use crate::{Answer, Connection, Family, Outcome, Protocol};

/// TCP is offloaded only once its entry has had time to become liberal.
const PAUSE: Duration = Duration::from_millis(80);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    ClusterIp,
    NodePort,
    /// To the backend's own address.
    Direct,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Tcp,
    Udp,
    UnconnectedUdp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dial {
    pub client: Client,
    pub way: Way,
    pub backend: Backend,
    pub kind: Kind,
    /// A long one begins before the node changes, and a short one after.
    pub is_long: bool,
}

impl Dial {
    pub fn all() -> Vec<Self> {
        let mut dials = Vec::new();
        for (client, backend) in Client::ALL.map(|c| Backend::ALL.map(|b| (c, b))).concat() {
            for way in [Way::ClusterIp, Way::NodePort, Way::Direct] {
                let kinds = [Kind::Tcp, Kind::Udp, Kind::UnconnectedUdp];
                let dial = |kind, is_long| Self { client, way, backend, kind, is_long };
                dials.extend(kinds.map(|kind| [dial(kind, true), dial(kind, false)]).concat());
            }
        }
        // The client outside has no route to the nodes' first network.
        dials.retain(|it| {
            (it.client, it.way, it.backend) != (Client::Outside, Way::Direct, Backend::Host)
        });
        dials
    }

    fn destination(self, stage: &Stage, family: Family) -> SocketAddr {
        let service = stage.service(self.backend);
        match self.way {
            Way::ClusterIp => service.cluster_ip(family),
            Way::NodePort => service.node_port(stage.node().outer_ips().get(family)),
            Way::Direct => stage.backend(self.backend).ips().at(family, BACKEND_PORT),
        }
    }
}

impl fmt::Display for Dial {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { client, way, backend, kind, is_long } = self;
        let length = if *is_long { "long" } else { "short" };
        write!(f, "{length} {kind:?} from {client:?} by {way:?} to {backend:?}")
    }
}

enum End {
    Stream(Connection),
    Datagrams(UdpSocket),
}

pub struct Flow {
    pub dial: Dial,
    pub port: u16,
    pub to: SocketAddr,
    /// `None` once a stream has failed.
    end: Option<End>,
    /// What came of each exchange, with repeats counted.
    events: Vec<(String, u32)>,
}

impl Flow {
    pub fn open(stage: &Stage, dial: Dial, family: Family, port: u16, timeout: Duration) -> Self {
        let to = dial.destination(stage, family);
        let protocol = if dial.kind == Kind::Tcp { Protocol::Tcp } else { Protocol::Udp };
        let socket = stage.client(dial.client).socket(protocol, family);
        let any: IpAddr = match family {
            Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
        };
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::new(any, port).into()).unwrap();
        socket.set_read_timeout(Some(timeout)).unwrap();
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        let end = match dial.kind {
            Kind::Tcp => Connection::open(socket, to, timeout).map(End::Stream),
            Kind::Udp => socket.connect(&to.into()).map(|()| End::Datagrams(socket.into())),
            Kind::UnconnectedUdp => Ok(End::Datagrams(socket.into())),
        };
        let mut flow = Self { dial, port, to, end: None, events: Vec::new() };
        match end {
            Ok(end) => flow.end = Some(end),
            Err(error) => _ = flow.note(Err(error)),
        }
        flow
    }

    /// Enough exchanges for the offload, and then the packets that rules look for.
    pub fn warm_up(&mut self) {
        if (0..BURST / 2).all(|_| self.exchange("ping")) {
            thread::sleep(PAUSE);
            _ = (0..BURST).all(|_| self.exchange("ping"));
        }
        self.provoke();
    }

    pub fn provoke(&mut self) {
        _ = self.exchange("ping") && self.exchange(PAYLOAD) | self.exchange(&"x".repeat(LONG));
    }

    /// Returns the events since the last call.
    pub fn take_events(&mut self) -> String {
        let events = self.events.drain(..).map(|(event, count)| format!("{count} × {event}"));
        Vec::from_iter(events).join(", ")
    }

    fn exchange(&mut self, text: &str) -> bool {
        let payload = [text.as_bytes(), &self.port.to_be_bytes()].concat();
        let answer = match &mut self.end {
            None => return false,
            Some(End::Stream(connection)) => connection.exchange(&payload),
            Some(End::Datagrams(socket)) => {
                // The host's own firewall shows in the answer, or in the lack of one.
                _ = match self.dial.kind {
                    Kind::Udp => socket.send(&payload),
                    _ => socket.send_to(&payload, self.to),
                };
                let mut reply = [0; 2048];
                socket.recv_from(&mut reply).and_then(|(length, peer)| match peer == self.to {
                    true => Ok(Answer::parse(&reply[..length])?.0),
                    false => Err(io::Error::other(format!("an answer from {peer}"))),
                })
            }
        };
        self.note(answer)
    }

    fn note(&mut self, answer: io::Result<Answer>) -> bool {
        let (is_answered, event) = match Outcome::from(answer) {
            Outcome::Answered(it) => (true, format!("{} sees {}", it.backend, it.source.ip())),
            other => (false, format!("{other:?}")),
        };
        match self.events.last_mut() {
            Some((last, count)) if *last == event => *count += 1,
            _ => self.events.push((event, 1)),
        }
        if !is_answered && self.dial.kind == Kind::Tcp {
            self.end = None;
        }
        is_answered
    }
}
