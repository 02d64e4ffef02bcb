//! What `explain` is asked.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use anyhow::{Result, ensure};
use proxy_common::base::net::{Peer, Protocol};

use crate::{commands::inspect::name::Name, reader::Reader};

pub struct Question {
    pub to: SocketAddr,
    pub from: Option<IpAddr>,
    pub protocol: Protocol,
    pub unconnected: bool,
}

#[derive(Debug, clap::Args)]
pub struct Questions {
    /// Where the client connects to, such as default/web:80, 10.96.0.1:443 or [fd00::1]:443
    #[arg(required = true, value_name = "NAMESPACE/NAME[:PORT]|ADDRESS:PORT")]
    to: Vec<Destination>,

    /// The client's address, or one of each family [default: this node]
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    from: Vec<IpAddr>,

    /// The client's protocol [default: that of a named port, or else tcp]
    #[arg(short, long, value_enum, ignore_case = true)]
    protocol: Option<ProtocolName>,

    /// The client sends UDP without connecting its socket
    #[arg(long)]
    unconnected: bool,
}

#[derive(Clone, Debug)]
enum Destination {
    Address(SocketAddr),
    Service(Name),
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = text.parse::<SocketAddr>().ok();
        let address = address.map(|it| Self::Address((it.ip().to_canonical(), it.port()).into()));
        (address.or_else(|| text.parse().ok().map(Self::Service)))
            .ok_or("write it like default/web, default/web:80, 10.96.0.1:443 or [fd00::1]:443")
    }
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum ProtocolName {
    Tcp,
    Udp,
    Sctp,
}

impl Questions {
    /// Makes the checks that need no maps.
    pub fn check(&self) -> Result<()> {
        let is_udp = self.protocol() == Some(Protocol::Udp);
        ensure!(is_udp || !self.unconnected, "--unconnected needs --protocol udp");
        for to in &self.to {
            let Destination::Address(to) = *to else { continue };
            ensure!(!to.ip().is_unspecified(), "for a NodePort, give one of the node's addresses");
            ensure!(
                self.about(to, Protocol::Tcp).is_some(),
                "--from and {to} are of different families; give the client's other address"
            );
        }
        Ok(())
    }

    /// A Service's name stands for the ClusterIP of each port, in each family that the client has.
    pub fn resolve(&self, reader: &Reader) -> Result<Vec<Question>> {
        let mut questions = Vec::new();
        for to in &self.to {
            let name = match to {
                Destination::Service(name) => name,
                Destination::Address(to) => {
                    questions.extend(self.about(*to, self.protocol().unwrap_or(Protocol::Tcp)));
                    continue;
                }
            };
            let (found, before) = (name.find(reader)?, questions.len());
            let keys = found.iter().filter(|it| it.kind == found[0].kind).map(|it| it.key);
            let keys = keys.filter(|key| self.protocol().is_none_or(|it| it == key.protocol));
            questions.extend(
                keys.filter_map(|it| self.about(Peer::new(it.addr, it.port).into(), it.protocol)),
            );
            ensure!(
                questions.len() > before,
                "{name} has no port of this protocol, or no address of the client's family"
            );
        }
        Ok(questions)
    }

    /// Returns `None` if the client has no address in the family of `to`.
    fn about(&self, to: SocketAddr, protocol: Protocol) -> Option<Question> {
        let from =
            self.from.iter().map(IpAddr::to_canonical).find(|it| it.is_ipv4() == to.is_ipv4());
        let question = Question { to, from, protocol, unconnected: self.unconnected };
        (from.is_some() || self.from.is_empty()).then_some(question)
    }

    fn protocol(&self) -> Option<Protocol> {
        self.protocol.map(|name| match name {
            ProtocolName::Tcp => Protocol::Tcp,
            ProtocolName::Udp => Protocol::Udp,
            ProtocolName::Sctp => Protocol::Sctp,
        })
    }
}
