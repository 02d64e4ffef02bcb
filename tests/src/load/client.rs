//! The sockets of one route.

use std::{io, net::UdpSocket, time::Duration};

use anyhow::{Context, Result, ensure};

use super::{Route, Traffic};
use crate::{Answer, Connection, Family, Protocol, probe::ping_unconnected};

/// An answer that takes longer counts as lost. No datagram is sent twice.
const TIMEOUT: Duration = Duration::from_secs(20);

/// A long-lived socket is made at its first use, and again after a loss.
pub struct Client<'a> {
    route: &'a Route<'a>,
    tcp: Option<Connection>,
    udp: Option<Connection>,
    unconnected: Option<UdpSocket>,
}

impl<'a> Client<'a> {
    pub fn new(route: &'a Route<'a>) -> Self {
        Self { route, tcp: None, udp: None, unconnected: None }
    }

    pub fn exchange(&mut self, traffic: Traffic) -> Result<()> {
        let Route { client, to, backends } = self.route;
        let socket = |protocol| client.socket(protocol, Family::of(to.ip()));
        let ping = |kept: &mut Option<Connection>, protocol| -> Result<Answer> {
            let mut connection = match kept.take() {
                Some(connection) => connection,
                None => Connection::open(socket(protocol), *to, TIMEOUT)
                    .map_err(name_silence)
                    .context("connecting")?,
            };
            let answer = connection.ping().map_err(name_silence).with_context(|| {
                let local = connection.socket().local_addr().ok().and_then(|it| it.as_socket());
                format!("on port {}", local.map_or(0, |local| local.port()))
            })?;
            *kept = Some(connection);
            Ok(answer)
        };
        let answer = match traffic {
            Traffic::NewTcp => ping(&mut None, Protocol::Tcp)?,
            Traffic::NewUdp => ping(&mut None, Protocol::Udp)?,
            Traffic::LongTcp => ping(&mut self.tcp, Protocol::Tcp)?,
            Traffic::LongUdp => ping(&mut self.udp, Protocol::Udp)?,
            Traffic::UnconnectedUdp => {
                let udp = self.unconnected.take().unwrap_or_else(|| socket(Protocol::Udp).into());
                let answer = ping_unconnected(&udp, *to, TIMEOUT).map_err(name_silence)?;
                self.unconnected = Some(udp);
                answer
            }
        };
        ensure!(backends.contains(&answer.backend), "{} answered", answer.backend);
        Ok(())
    }
}

fn name_silence(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::other(format!("no answer in {TIMEOUT:?}")),
        _ => error,
    }
}
