//! The TCP connections of the socket path.

use anyhow::Result;
use proxy_common::features::socket::Connected;

use super::Reader;
use crate::bpf::map;

impl Reader {
    pub(crate) fn sockets(&self) -> Result<Vec<Connected>> {
        let mut sockets = Vec::new();
        self.pins.map(&map::CONNECTED)?.scan(|_, socket| sockets.push(socket))?;
        self.pins.map(&map::SOCKETS)?.scan(|_, socket: Connected| {
            sockets.extend(socket.is_live().then_some(socket));
        })?;
        Ok(sockets)
    }
}
