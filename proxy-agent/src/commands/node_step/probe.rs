//! A real connection to a Service.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use socket2::{Domain, SockAddr, Socket, Type};

use super::retry_until;

const HANDSHAKE: Duration = Duration::from_secs(4);

pub fn run(service: SocketAddr, patience: Duration) -> Result<()> {
    retry_until(patience, || {
        let own = connect(service, None).with_context(|| format!("cannot connect to {service}"))?;
        // A bound socket takes the packet path.
        let source = own.as_socket().map(|own| SocketAddr::new(own.ip(), 0));
        connect(service, source)
            .with_context(|| format!("a bound socket cannot connect to {service}"))?;
        Ok(())
    })
}

/// Returns the connection's own address.
fn connect(to: SocketAddr, from: Option<SocketAddr>) -> io::Result<SockAddr> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
    from.map(|from| socket.bind(&from.into())).transpose()?;
    socket.connect_timeout(&to.into(), HANDSHAKE)?;
    socket.local_addr()
}
