//! What answers behind a backend's Services: sockets of the measuring thread, or a real program.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    time::Instant,
};

use anyhow::{Context, Result};
use nix::unistd::Pid;
use socket2::Socket;
use tests::{Daemon, Dual, Family, Protocol, kubernetes_binary, unpacked_libraries};

use crate::{
    stage::Backend,
    workload::{TIMEOUT, Workload, socket},
};

pub enum Server {
    Sockets(Sockets),
    Program { pid: Pid, _daemon: Daemon },
}

impl Server {
    pub fn start(backend: &Backend, workload: Workload, port: u16) -> Result<Self> {
        let (program, arguments) = match workload {
            Workload::HttpKeepAlive | Workload::HttpClose => {
                backend.pod.write("/run/nginx.conf", nginx_configuration(port));
                ("nginx", "-e stderr -c /run/nginx.conf".into())
            }
            Workload::Redis => {
                ("redis-server", format!("--port {port} --protected-mode no --dir /run"))
            }
            Workload::Dns | Workload::DnsUnconnected | Workload::SlowFlows => (
                "dnsmasq",
                format!(
                    "--no-daemon --conf-file --no-resolv --port={port} --address=/test/192.0.2.1"
                ),
            ),
            _ => return Ok(Self::Sockets(Sockets::bind(backend, port)?)),
        };
        let mut command = backend.pod.command(kubernetes_binary(program));
        command.args(arguments.split(' ')).env("LD_LIBRARY_PATH", unpacked_libraries());
        let mut daemon = Daemon::spawn(program, &mut command);
        let pid = daemon.pid().with_context(|| format!("{program} ended:\n{}", daemon.log()))?;
        Ok(Self::Program { pid, _daemon: daemon })
    }

    pub fn pid(&self) -> Option<Pid> {
        match self {
            Self::Sockets(_) => None,
            Self::Program { pid, .. } => Some(*pid),
        }
    }

    pub fn sockets(&self) -> &Sockets {
        match self {
            Self::Sockets(sockets) => sockets,
            Self::Program { .. } => unreachable!("a program's workload only plays the client"),
        }
    }
}

fn nginx_configuration(port: u16) -> String {
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let folders = folders.map(|name| format!("{name}_temp_path /run;")).concat();
    format!(
        "daemon off; master_process off; pid /run/nginx.pid; events {{}}
         http {{ {folders} access_log off; keepalive_requests 1000000;
             server {{ listen {port}; return 200 hello; }} }}"
    )
}

pub struct Sockets {
    listeners: Dual<Socket>,
    /// One for each address, so that a reply comes from where its request went.
    datagrams: Vec<UdpSocket>,
}

impl Sockets {
    fn bind(backend: &Backend, port: u16) -> io::Result<Self> {
        let bind = |protocol, ip: IpAddr| -> io::Result<Socket> {
            let socket = socket(&backend.pod, protocol, Family::of(ip))?;
            socket.set_reuse_address(true)?;
            if ip.is_ipv6() {
                socket.set_only_v6(true)?;
            }
            socket.bind(&SocketAddr::new(ip, port).into())?;
            if protocol == Protocol::Tcp {
                socket.listen(16)?;
            }
            Ok(socket)
        };
        let addresses = backend.addresses.iter().flat_map(|ips| ips.both());
        Ok(Self {
            listeners: Dual {
                v4: bind(Protocol::Tcp, Ipv4Addr::UNSPECIFIED.into())?,
                v6: bind(Protocol::Tcp, Ipv6Addr::UNSPECIFIED.into())?,
            },
            datagrams: addresses
                .map(|ip| bind(Protocol::Udp, ip).map(Into::into))
                .collect::<Result<_, _>>()?,
        })
    }

    pub fn accept(&self, family: Family) -> io::Result<Socket> {
        let listener = if family == Family::V4 { &self.listeners.v4 } else { &self.listeners.v6 };
        Ok(listener.accept()?.0)
    }

    /// The socket at which a datagram is waiting.
    pub fn reached(&self) -> io::Result<&UdpSocket> {
        let has_datagram = |socket: &&UdpSocket| {
            let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT;
            socket2::SockRef::from(*socket).recv_with_flags(&mut [], flags).is_ok()
        };
        let began = Instant::now();
        while began.elapsed() < TIMEOUT {
            if let Some(socket) = self.datagrams.iter().find(has_datagram) {
                return Ok(socket);
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}
