//! The socket path: a call's address is translated once, and its packets need no rewriting.
//!
//! A socket is translated only if no rule or proxy would notice the difference. Anything else goes
//! on unchanged, and the packet path serves it. These programs can be preempted, so all of their
//! locals are on the stack.

mod node;
mod slots;
mod tcp;
mod udp;

use proxy_common::{
    base::drop::DropReason,
    base::{
        net::{Addr, Family, Peer, Port, Protocol},
        platform::Platform,
    },
    choose::{
        Caller, Choice, SocketPolicy, Tables, Target, is_frontend, is_translated_without_programs,
        needs_nat, refuses_in_socket, socket_path,
    },
    features::socket::Binding,
    flow::FlowKey,
    node::{
        NodeSettings,
        nat::{Engine, Path},
        shortcuts::{Shortcut, Shortcuts},
    },
    service::{Algorithm, Client},
};
pub use tcp::follow;
pub use udp::{receive, send};

use crate::{
    choose::{is_agent_running, note_chosen},
    features::absence,
    kernel::{Kernel, Netns, Permission, Single, Socket, SocketContext, global},
    maps::{SETTINGS, SHORTCUTS},
    report::{self, Served},
};

pub fn connect(socket: Socket) -> Permission {
    let outcome = match socket.protocol() {
        Some(Protocol::Tcp) => tcp::connect(socket),
        Some(Protocol::Udp) => udp::connect(socket),
        _ => return Permission::Allow,
    };
    match outcome {
        Outcome::Refused => return socket.refuse(),
        Outcome::PacketPath => node::tag_socket(socket),
        Outcome::Chosen | Outcome::NoFrontend => node::untag_socket(socket),
    }
    Permission::Allow
}

pub fn peer_name(socket: Socket) -> Permission {
    match socket.protocol() {
        Some(Protocol::Udp) => udp::receive(socket),
        _ => tcp::peer_name(socket),
    }
}

/// A `connect`, or UDP's `sendto`, which may be for a frontend.
struct Call {
    to: Peer,
    protocol: Protocol,
    target: Target,
    choice: Choice,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Chosen,
    Refused,
    PacketPath,
    NoFrontend,
}

impl Call {
    fn to(socket: Socket, protocol: Protocol) -> Self {
        Self {
            to: socket.address(),
            protocol,
            target: Target::default(),
            choice: Choice::default(),
        }
    }

    /// Whether there is a frontend at the call's address.
    fn find(&mut self) -> bool {
        Kernel.may_have_frontend(self.to.port)
            && find_frontend(&mut self.target, &self.to, self.protocol == Protocol::Tcp)
    }

    /// What kind of client the caller is, if its socket is to be translated, and on what grounds.
    #[inline(never)]
    fn admit(&mut self, socket: Socket, settings: &NodeSettings) -> Option<(Client, SocketPolicy)> {
        let (shortcuts, all) = SHORTCUTS.value().zip(SETTINGS.value())?;
        let (shortcuts, engine) = (shortcuts.view(), all.view().nat.engine);
        let socket_policy =
            SocketPolicy::of(shortcuts.permit(Shortcut::Socket), engine, is_agent_running);
        let (caller, frontend) =
            (Calling { socket, call: self, settings, shortcuts }, &self.target.frontend);
        let path = socket_path(&caller, frontend, (settings, socket_policy));
        if absence::has_successor() || self.target.is_assigned_to_node(Kernel) {
            None
        } else if absence::lacks_packet_programs(socket)
            && is_translated_without_programs(&caller, frontend)
        {
            self.look_into_pod(socket);
            Some((Client::Pod, SocketPolicy::Forced))
        } else {
            let client = path.ok()?;
            let is_trusted = client == Client::Node || socket_policy == SocketPolicy::Forced;
            let needs_address = self.target.frontend.algorithm == Algorithm::SourceHash;
            ((is_trusted && !needs_address) || self.look_into_pod(socket))
                .then_some((client, socket_policy))
        }
    }

    /// Finds the pod's address. Returns whether all of its packets leave by one device without rules.
    #[inline(never)]
    fn look_into_pod(&mut self, socket: Socket) -> bool {
        socket.namespace().and_then(Netns::device).is_some_and(|(device, is_only)| {
            device.read_address(self.to.addr.family(), &mut self.choice.client.addr);
            is_only && !device.has_rules()
        })
    }

    /// Chooses a backend of the frontend that was found.
    fn choose(&mut self, socket: Socket, settings: &NodeSettings) -> Outcome {
        let Some((client, socket_policy)) = self.admit(socket, settings) else {
            return Outcome::PacketPath;
        };
        let must_rule_out_nat = client == Client::Pod && socket_policy != SocketPolicy::Forced;
        match self.choose_for(client) {
            Ok(())
                if is_frontend(Kernel, &self.choice.backend, self.protocol)
                    || (must_rule_out_nat
                        && needs_nat(Kernel, &self.target, &self.choice, settings)) =>
            {
                self.target.unchoose(Kernel);
                Outcome::PacketPath
            }
            Ok(()) => Outcome::Chosen,
            Err(failure) if refuses_in_socket(self.protocol, failure, socket_policy) => {
                self.report(|key| {
                    report::dropped(key, self.target.frontend.service, Path::Socket, failure);
                });
                Outcome::Refused
            }
            Err(_) => Outcome::PacketPath,
        }
    }

    fn choose_for(&mut self, client: Client) -> Result<(), DropReason> {
        choose_for_socket(&mut self.target, &mut self.choice, client == Client::Node)
    }

    fn record(&self, binding: &mut Binding) {
        (binding.frontend, binding.backend) = (self.to, self.choice.backend);
        (binding.service, binding.in_use) = (self.target.frontend.service, true);
    }

    fn report_served(&self, how: Served) {
        let (service, backend) = (self.target.frontend.service, &self.choice.backend);
        note_chosen(backend, self.protocol, service);
        self.report(|key| report::served(key, service, backend, how));
    }

    #[inline(never)]
    fn report(&self, report: impl FnOnce(&FlowKey)) {
        let (src, dst, dst_port) = (self.choice.client.addr, self.to.addr, self.to.port);
        report(&FlowKey { src, dst, dst_port, protocol: self.protocol, ..FlowKey::default() });
    }
}

global! {
    fn find_frontend(target: &mut Target, to: &Peer, is_tcp: bool) -> bool {
        let protocol = if is_tcp { Protocol::Tcp } else { Protocol::Udp };
        target.find(Kernel, &to.addr, to.port, protocol, Engine::Conntrack).is_ok()
    }
}

global! {
    fn choose_for_socket(
        target: &mut Target,
        choice: &mut Choice,
        is_node: bool
    ) -> Result<(), DropReason> {
        let settings = SETTINGS.value().ok_or(DropReason::Changing)?;
        choice.entropy = Kernel.random();
        // The socket has no source port yet for Maglev to hash.
        choice.client.port = Port::new(choice.entropy as u16);
        let client = if core::hint::black_box(is_node) { Client::Node } else { Client::Pod };
        target.choose(Kernel, choice, client, &settings.view().node)
    }
}

struct Calling<'a> {
    socket: Socket,
    call: &'a Call,
    settings: &'a NodeSettings,
    shortcuts: &'a Shortcuts,
}

impl Caller for Calling<'_> {
    fn protocol(&self) -> Protocol {
        self.call.protocol
    }

    fn connects(&self) -> bool {
        self.call.protocol == Protocol::Tcp
    }

    fn is_bound(&self) -> bool {
        self.socket.is_bound()
    }

    fn is_on_node(&self) -> bool {
        self.socket.netns() == self.settings.node_netns
    }

    fn is_multipath(&self) -> bool {
        self.call.protocol == Protocol::Tcp && self.socket.has_upper_layer()
    }

    /// Security modules have hooks in every namespace, which do not look at addresses.
    fn has_own_rules(&self) -> bool {
        let (family, [v4, v6]) = (self.call.to.addr.family(), self.shortcuts.initial_hooks);
        let initial = if family == Family::V4 { v4 } else { v6 };
        self.socket.namespace().is_some_and(|netns| netns.hooks(family) > initial)
    }

    fn has_sidecar(&self) -> bool {
        listens_on_mesh_port(self.socket.context(), self.call.to.addr.family() == Family::V4)
    }
}

global! {
    fn listens_on_mesh_port(call: SocketContext, is_v4: bool) -> bool {
        let Some(settings) = SETTINGS.value() else { return false };
        let loopback = Addr::loopback(if is_v4 { Family::V4 } else { Family::V6 });
        let mut ports = settings.view().node.mesh_ports.iter().take_while(|it| it.number != 0);
        ports.any(|&port| call.can_reach_listener(&Peer::new(loopback, port)))
    }
}
