//! `explain`: what this node does with a new connection, and why.

mod answer;
mod reasons;
mod simulate;

use std::{
    io::Write,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Result, ensure};
use proxy_common::net::Protocol;

use self::simulate::{Node, Question};
use super::Common;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Where the client connects to, such as 10.96.0.1:443 or [fd00::1]:443
    #[arg(required = true, value_name = "ADDRESS:PORT")]
    to: Vec<SocketAddr>,

    /// The client's address [default: this node]
    #[arg(long, value_name = "IP")]
    from: Option<IpAddr>,

    /// The client's protocol
    #[arg(short, long, value_enum, ignore_case = true, default_value = "tcp")]
    protocol: ProtocolName,

    /// The client sends UDP without connecting its socket
    #[arg(long)]
    unconnected: bool,

    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum ProtocolName {
    Tcp,
    Udp,
    Sctp,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let questions = arguments.questions()?;
    let node = Node::read(arguments.common.reader()?, &questions)?;
    for (place, question) in questions.iter().enumerate() {
        let answer = node.answer(question)?;
        arguments.common.output.print(out, &answer, |out| {
            if place > 0 {
                writeln!(out)?;
            }
            answer.print(out)
        })?;
    }
    Ok(())
}

impl Arguments {
    fn questions(&self) -> Result<Vec<Question>> {
        let protocol = match self.protocol {
            ProtocolName::Tcp => Protocol::Tcp,
            ProtocolName::Udp => Protocol::Udp,
            ProtocolName::Sctp => Protocol::Sctp,
        };
        let (from, unconnected) = (self.from.map(|ip| ip.to_canonical()), self.unconnected);
        ensure!(protocol == Protocol::Udp || !unconnected, "--unconnected needs --protocol udp");
        let question = |to: &SocketAddr| {
            let to = SocketAddr::new(to.ip().to_canonical(), to.port());
            ensure!(!to.ip().is_unspecified(), "for a NodePort, give one of the node's addresses");
            ensure!(
                from.is_none_or(|from| from.is_ipv4() == to.is_ipv4()),
                "--from and {to} are of different families; give the client's other address"
            );
            Ok(Question { to, from, protocol, unconnected })
        };
        self.to.iter().map(question).collect()
    }
}
