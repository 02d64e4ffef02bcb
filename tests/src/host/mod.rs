//! A machine in the lab: a node, a pod, the client outside or the router.

mod ports;
mod sandbox;
mod sockets;

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Write},
    net::IpAddr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Mutex,
    thread,
};

use nix::{
    sched::{CloneFlags, setns},
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::Pid,
};
use socket2::{Domain, Socket, Type};

use self::{ports::FreshPorts, sandbox::Sandbox, sockets::SocketMaker};
use crate::{Dual, Family, Protocol, wait::join};

/// Dropping a host ends its processes and removes its cgroup.
pub struct Host {
    name: String,
    ips: Dual<IpAddr>,
    sockets: Mutex<SocketMaker>,
    udp_ports: FreshPorts,
    sandbox: Sandbox,
}

impl Host {
    /// A host with no link yet. A pod names its node as `parent`, to live below its cgroup.
    pub(crate) fn new(name: &str, ips: Dual<IpAddr>, parent: Option<&Self>) -> Self {
        // The sockets of all hosts are open in this one process.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("reading the limit of files");
        setrlimit(Resource::RLIMIT_NOFILE, most, most).expect("raising the limit of files");

        let sandbox = Sandbox::new(name, parent.map(|parent| &parent.sandbox));
        let sockets = SocketMaker::start(&sandbox).expect("starting the socket maker").into();
        let host =
            Self { name: name.into(), ips, sockets, udp_ports: FreshPorts::default(), sandbox };
        host.sysctls(&[
            // A new namespace inherits these from the machine.
            ("ipv4/ip_forward", "0"),
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/default/rp_filter", "0"),
            // Addresses work at once, and no refusal is lost to a rate limit.
            ("ipv6/conf/default/accept_dad", "0"),
            ("ipv4/icmp_ratemask", "0"),
            ("ipv6/icmp/ratemask", "0"),
        ]);
        host
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The addresses of `eth0`.
    pub fn ips(&self) -> Dual<IpAddr> {
        self.ips
    }

    pub fn ip(&self, family: Family) -> IpAddr {
        self.ips.get(family)
    }

    /// The host's cgroup, as seen from outside it.
    pub fn cgroup(&self) -> &Path {
        &self.sandbox.cgroup
    }

    /// Names the host's namespaces, as in `ip link set ... netns PID` through [`Self::configure`].
    pub fn pid(&self) -> Pid {
        self.sandbox.init
    }

    /// Where the test finds a file of the host. Only `/run`, `/proc` and `/sys` are its own.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.sandbox.proc("root").join(inside.trim_start_matches('/'))
    }

    /// Creates or replaces a file under the host's `/run`, in one step.
    pub fn write(&self, inside: &str, content: impl AsRef<[u8]>) {
        let (path, run) = (self.path(inside), self.path("/run"));
        let write = || -> io::Result<()> {
            fs::create_dir_all(path.parent().unwrap_or(&run))?;
            let mut file = tempfile::NamedTempFile::new_in(&run)?;
            file.write_all(content.as_ref())?;
            Ok(file.into_temp_path().persist(&path)?)
        };
        write().unwrap_or_else(|error| panic!("writing {inside} on {}: {error}", self.name));
    }

    /// A command that runs on the host, in `/`. Use a [`crate::Daemon`] to send it signals.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.sandbox.command(program.as_ref())
    }

    /// Runs a shell script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self.command("sh").args(["-ec", script]).output().expect("starting sh");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "on {}, this failed:\n{script}\n{errors}", self.name);
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Runs lines of `ip` commands, without the leading `ip`. They may name a host by its `pid`.
    #[track_caller]
    pub fn configure(&self, lines: &str) {
        let mut ip = Command::new("ip");
        ip.args(["-batch", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut ip = self.in_netns(|| ip.spawn()).expect("starting ip, from iproute2");
        ip.stdin.take().unwrap().write_all(lines.as_bytes()).expect("writing to ip");
        let output = ip.wait_with_output().expect("waiting for ip");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "on {}, ip failed:\n{lines}\n{errors}", self.name);
    }

    /// Sets the host's own network settings, named by their path below `/proc/sys/net`.
    pub fn sysctls(&self, settings: &[(&str, &str)]) {
        self.in_netns(|| {
            for (key, value) in settings {
                fs::write(format!("/proc/sys/net/{key}"), value)
                    .unwrap_or_else(|error| panic!("setting net/{key} on {}: {error}", self.name));
            }
        });
    }

    /// Runs `work` on a thread in the host's network namespace. The thread is not in the host's
    /// cgroup, so the sockets that it makes bypass socket programs.
    pub fn in_netns<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let netns = File::open(self.sandbox.proc("ns/net")).expect("opening a network namespace");
        thread::scope(|scope| {
            join(scope.spawn(|| {
                setns(netns, CloneFlags::CLONE_NEWNET).expect("entering a network namespace");
                work()
            }))
        })
    }

    /// A socket like one that a process on the host makes. It converts into the standard types.
    #[track_caller]
    pub fn socket(&self, protocol: Protocol, family: Family) -> Socket {
        let domain = Dual { v4: Domain::IPV4, v6: Domain::IPV6 }.get(family);
        let (kind, number) = match protocol {
            Protocol::Tcp => (Type::STREAM, socket2::Protocol::TCP),
            Protocol::Udp => (Type::DGRAM, socket2::Protocol::UDP),
            Protocol::Sctp => (Type::STREAM, socket2::Protocol::SCTP),
        };
        let socket = (self.raw_socket(domain, kind, number))
            .unwrap_or_else(|error| panic!("making a {protocol} socket on {}: {error}", self.name));
        if protocol == Protocol::Udp {
            self.udp_ports.assign_to(&socket);
        }
        socket
    }

    /// Like [`Self::socket`], for any kind of socket.
    pub fn raw_socket(
        &self,
        domain: Domain,
        kind: Type,
        protocol: socket2::Protocol,
    ) -> io::Result<Socket> {
        self.sockets.lock().unwrap().socket(domain, kind, protocol)
    }
}
