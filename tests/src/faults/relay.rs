//! Stands between the agent and the real API server, and fails on demand.
//!
//! The agent speaks plain HTTP to it, with one request on each connection.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use socket2::SockRef;
use ureq::{Agent, http::Request};

use crate::{ApiServer, Family, Lab};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outage {
    /// Connections end without an answer.
    Down,
    /// Answers come late, and those about EndpointSlices long after those about Services.
    Slow,
    /// Connections stay open and carry nothing.
    Silent,
    /// Every watch ends at once with a 410, so only lists bring news.
    Gone,
    Throttled,
    /// The server does not know the token.
    Unauthorized,
}

#[derive(Default)]
struct State {
    outage: Option<Outage>,
    connections: Vec<Arc<TcpStream>>,
}

pub struct Relay {
    pub address: SocketAddr,
    listener: Arc<TcpListener>,
    upstream: Arc<Upstream>,
}

struct Upstream {
    server: SocketAddr,
    client: Agent,
    state: Mutex<State>,
}

impl Relay {
    pub fn start(lab: &Lab) -> Self {
        let (server, router) = (lab.api_server(), lab.router());
        let address = router.ips().at(Family::V4, 6080);
        let (server, client) = (server.address(), server.client());
        let upstream = Arc::new(Upstream { server, client, state: Mutex::default() });
        // Threads inherit the router's network namespace from the one that starts them.
        router.in_netns(|| {
            let listener = Arc::new(TcpListener::bind(address).expect("binding the relay's port"));
            let relay = Self { address, listener: listener.clone(), upstream: upstream.clone() };
            thread::spawn(move || {
                while let Ok((connection, _)) = listener.accept() {
                    let upstream = upstream.clone();
                    thread::spawn(move || upstream.serve(connection.into()));
                }
            });
            relay
        })
    }

    /// Begins or ends an outage. Open connections end with it, except when it is a silent one.
    pub fn set(&self, outage: Option<Outage>) {
        let mut state = self.upstream.state.lock().unwrap();
        state.outage = outage;
        if outage != Some(Outage::Silent) {
            for connection in state.connections.drain(..) {
                let _ = connection.shutdown(Shutdown::Both);
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
        self.set(Some(Outage::Down));
    }
}

impl Upstream {
    fn serve(&self, connection: Arc<TcpStream>) {
        let outage = {
            let mut state = self.state.lock().unwrap();
            state.connections.push(connection.clone());
            state.outage
        };
        // Whatever fails here, the agent sees a connection that ends.
        let _ = self.answer(&connection, outage);
        let mut state = self.state.lock().unwrap();
        if state.outage != Some(Outage::Silent) {
            state.connections.retain(|other| !Arc::ptr_eq(other, &connection));
        }
    }

    fn answer(&self, mut connection: &TcpStream, outage: Option<Outage>) -> Result<()> {
        let (method, path, body) = read_request(connection)?;
        let mut token = ApiServer::PROXY_TOKEN;
        match outage {
            None => {}
            Some(Outage::Down | Outage::Silent) => return Ok(()),
            Some(Outage::Slow) => {
                let seconds = if path.contains("/endpointslices") { 2.0 } else { 0.2 };
                thread::sleep(Duration::from_secs_f32(seconds));
            }
            Some(Outage::Gone) if path.contains("watch=true") => {
                let status = r#"{"kind":"Status","code":410,"message":"too old resource version"}"#;
                let event = format!(r#"{{"type":"ERROR","object":{status}}}"#);
                return Ok(writeln!(connection, "HTTP/1.0 200 OK\r\n\r\n{event}")?);
            }
            Some(Outage::Gone) => {}
            Some(Outage::Throttled) => {
                let head = b"HTTP/1.0 429 Too Many Requests\r\nRetry-After: 1\r\n\r\n";
                return Ok(connection.write_all(head)?);
            }
            Some(Outage::Unauthorized) => token = "expired",
        }
        let request = Request::builder()
            .method(method.as_str())
            .uri(format!("https://{}{path}", self.server))
            .header("Authorization", format!("Bearer {token}"))
            .header("Content-Type", "application/json")
            .body(body)?;
        let response = self.client.run(request)?;
        connection.write_all(format!("HTTP/1.0 {}\r\n\r\n", response.status()).as_bytes())?;
        for line in BufReader::new(response.into_body().into_reader()).lines() {
            let line = line? + "\n";
            if self.state.lock().unwrap().outage == Some(Outage::Silent) {
                break;
            }
            connection.write_all(line.as_bytes())?;
        }
        Ok(())
    }
}

/// Returns the method, the path and the body.
fn read_request(connection: &TcpStream) -> Result<(String, String, Vec<u8>)> {
    let mut reader = BufReader::new(connection);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let mut words = head.first().context("no request")?.split(' ').map(String::from);
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    Ok((words.next().context("no method")?, words.next().context("no path")?, body))
}
