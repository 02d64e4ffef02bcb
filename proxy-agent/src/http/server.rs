//! Listeners that no client can starve.

use std::{
    collections::VecDeque,
    io,
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use proxy_common::features::absence::AGENT_PRIORITY;
use socket2::{Domain, Socket, Type};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::{self, AbortHandle},
    time,
};
use tracing::{debug, info, warn};

/// One more connection ends the oldest, so slow clients never keep a probe out.
const MAX_CONNECTIONS: usize = 128;
const MAX_REQUEST_BYTES: usize = 32 * 1024;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(30);
const BIND_RETRY: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Listens as Go does: either unspecified address stands for both families.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    if !address.ip().is_unspecified() {
        return bind_one_family(address);
    }
    match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(socket) => {
            socket.set_only_v6(false)?;
            listen(socket, (Ipv6Addr::UNSPECIFIED, address.port()).into())
        }
        Err(_) => bind_one_family(address),
    }
}

pub(super) fn bind_one_family(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    listen(socket, address)
}

fn listen(socket: Socket, address: SocketAddr) -> io::Result<TcpListener> {
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.set_priority(AGENT_PRIORITY)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

/// Tries until the address is free: kube-proxy may hold it during a migration. Only the first
/// failure is logged and passed to `failed`.
pub async fn bind_with_retries(
    address: SocketAddr,
    bind: fn(SocketAddr) -> io::Result<TcpListener>,
    failed: impl FnOnce(&io::Error),
) -> TcpListener {
    match bind(address) {
        Ok(listener) => return listener,
        Err(error) => {
            warn!("cannot listen on {address}, and will keep trying: {error}");
            failed(&error);
        }
    }
    loop {
        time::sleep(BIND_RETRY).await;
        if let Ok(listener) = bind(address) {
            info!("now listening on {address}");
            return listener;
        }
    }
}

/// Answers one request on each connection, until the future is dropped.
pub async fn serve(listener: TcpListener, routes: Router) {
    accept(listener, |stream| answer(stream, routes.clone(), CONNECTION_LIFETIME)).await
}

pub async fn accept<F>(listener: TcpListener, serve_one: impl Fn(TcpStream) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut connections = VecDeque::<Task>::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                connections.retain(|connection| !connection.0.is_finished());
                if connections.len() == MAX_CONNECTIONS {
                    connections.pop_front();
                }
                connections.push_back(Task::spawn(serve_one(stream)));
                // A burst must not push a connection out before it has had its turn.
                task::yield_now().await;
            }
            Err(error) => {
                debug!("cannot accept a connection: {error}");
                time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

pub async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
    lifetime: Duration,
) {
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    // A client's mistakes are no reason to fill the log.
    let _ = time::timeout(lifetime, connection).await;
}

/// A task that ends with its owner.
pub(super) struct Task(AbortHandle);

impl Task {
    pub fn spawn(future: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(future).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
