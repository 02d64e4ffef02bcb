//! Many clients outside. One address would reuse its ports, and so its flows, too soon to use up
//! anything of the node's.

use std::{
    io,
    ops::Range,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use socket2::Socket;

use crate::{Family, Host, Protocol, addresses::LAN};

/// Places on the nodes' network that no host has.
const PLACES: Range<u32> = 200..232;
/// Above the backends' ports, and below the ephemeral ones.
const PORTS: Range<u16> = 10000..32768;

pub struct Clients<'a> {
    host: &'a Host,
    sockets: AtomicU32,
}

impl<'a> Clients<'a> {
    pub fn on(host: &'a Host) -> Self {
        let add = |place| format!("address add {} dev eth0\n", LAN.interface(place).v4);
        host.configure(&PLACES.map(add).collect::<String>());
        Self { host, sockets: 0.into() }
    }

    /// With an address and port that no earlier one had.
    pub fn socket(&self, protocol: Protocol) -> io::Result<Socket> {
        let (number, addresses) = (self.sockets.fetch_add(1, Relaxed), PLACES.len() as u32);
        let port = PORTS.clone().nth((number / addresses) as usize).expect("an unused port");
        let socket = self.host.socket(protocol, Family::V4);
        socket.bind(&LAN.nth(PLACES.start + number % addresses).at(Family::V4, port).into())?;
        Ok(socket)
    }
}
