//! A real connection from this node to a backend.

use std::{io::ErrorKind, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use http::{Request, header, uri::PathAndQuery};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use proxy_common::features::handshake::Outcome;
use tokio::{net::TcpStream, time::timeout};

/// Long enough for the answer to a SYN's first retransmission.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// Fails if the fault is this process's own, as when it has no descriptor left.
pub async fn handshake(backend: SocketAddr) -> std::io::Result<Outcome> {
    use ErrorKind::*;
    match timeout(PATIENCE, TcpStream::connect(backend)).await {
        Ok(Ok(_)) => Ok(Outcome::Answered),
        Ok(Err(error)) => match error.kind() {
            // Only a connection that was accepted can be reset.
            ConnectionReset => Ok(Outcome::Answered),
            ConnectionRefused => Ok(Outcome::Refused),
            // A prohibit route gives `PermissionDenied`, and a blackhole route `InvalidInput`.
            HostUnreachable | NetworkUnreachable | PermissionDenied | InvalidInput => {
                Ok(Outcome::TimedOut)
            }
            _ => Err(error),
        },
        Err(_) => Ok(Outcome::TimedOut),
    }
}

/// Succeeds on a status from 200 to 399, as a kubelet's probe does.
pub async fn get(backend: SocketAddr, path: &PathAndQuery) -> Result<()> {
    let request = Request::get(path.as_str())
        .header(header::HOST, backend.to_string())
        .header(header::USER_AGENT, concat!("kube-ebpf-proxy/", env!("CARGO_PKG_VERSION")))
        .header(header::CONNECTION, "close")
        .body(String::new())?;
    let exchange = async {
        let stream = TokioIo::new(TcpStream::connect(backend).await?);
        let (mut sender, connection) = http1::handshake(stream).await?;
        // Dropping the response ends the connection, however long its body is.
        let status = async move { sender.send_request(request).await.map(|it| it.status()) };
        anyhow::Ok(tokio::join!(status, connection).0?)
    };
    let status = timeout(PATIENCE, exchange).await.ok().context("no answer")??;
    ensure!((200..400).contains(&status.as_u16()), "status {status}");
    Ok(())
}
