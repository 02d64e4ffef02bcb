//! Follows a connection through the maps, with the code that the programs run.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use ipnet::IpNet;
use proxy_common::{
    base::{
        drop::DropReason,
        net::{Addr, Family, IfIndex, Peer, Protocol},
    },
    choose::{
        self, Choice, EngineChoice, NewFlow, NoFrontend, PacketPath, SocketPolicy, Source, Tables,
        Target,
    },
    features::dsr::DsrPath,
    node::{
        Device, LOOPBACK, NodeSettings,
        nat::{Engine, NatSettings, Path},
        shortcuts::Shortcut,
    },
    service::{Client, EndpointKey, EndpointState, FrontendKey, ServiceId, SetId, Treatment},
};

use super::{
    answer::{Answer, Candidate, Offload, Verdict},
    question::Question,
    reasons,
};
use crate::{
    bpf::clock::kernel_time,
    commands::inspect::view::{self, Backend},
    host::Route,
    reader::{BackendHealth, OffloadedFlow, PinnedTables, Reader, Shares},
};

/// What several questions share, read once.
pub struct Node {
    reader: Reader,
    tables: PinnedTables,
    settings: NodeSettings,
    nat: NatSettings,
    offloads: bool,
    socket_policy: SocketPolicy,
    offloaded: Vec<OffloadedFlow>,
    devices: BTreeMap<IfIndex, Device>,
    endpoints: HashMap<ServiceId, Vec<(Peer, EndpointState)>>,
    source_ranges: HashMap<SetId, Vec<IpNet>>,
    backend_health: HashMap<EndpointKey, BackendHealth>,
    shares: Shares,
}

/// The client, as the programs see it.
struct Caller {
    kind: Client,
    /// Unspecified for a node that has no route to the frontend.
    ip: IpAddr,
    /// Whether the client sits right behind a veth device of the node, as the node's pods do.
    is_adjacent: bool,
    /// The device by which the client's packets arrive. For the node itself, the one by which they
    /// would leave untranslated.
    entry: IfIndex,
}

/// A connection that has found a frontend.
struct Call<'a> {
    question: &'a Question,
    caller: Caller,
    target: Target,
    treatment: Treatment,
}

/// `explain` cannot tell whether the socket is bound or its pod has rules. It assumes neither, and
/// the answer says so.
impl choose::Caller for Call<'_> {
    fn protocol(&self) -> Protocol {
        self.question.protocol
    }

    fn connects(&self) -> bool {
        !self.question.unconnected
    }

    fn is_bound(&self) -> bool {
        false
    }

    fn is_on_node(&self) -> bool {
        self.caller.kind == Client::Node
    }

    fn is_multipath(&self) -> bool {
        false
    }

    fn has_own_rules(&self) -> bool {
        false
    }

    fn has_sidecar(&self) -> bool {
        false
    }
}

impl Node {
    pub fn read(reader: Reader, questions: &[Question]) -> Result<Self> {
        reader.ensure_on_node()?;
        let (tables, nat) = (reader.tables()?, reader.nat()?);
        let targets =
            questions.iter().filter_map(|question| find(&tables, question, nat.engine).ok());
        let services: HashSet<_> = targets.map(|target| target.frontend.service).collect();
        Ok(Self {
            settings: reader.settings()?,
            nat,
            offloads: reader.offload()?.is_on,
            socket_policy: reader.socket_policy()?,
            offloaded: reader.offloaded()?.into_values().collect(),
            devices: reader.devices()?,
            endpoints: reader.endpoints(|service| services.contains(&service))?,
            source_ranges: reader.source_ranges()?,
            backend_health: reader.backend_health()?,
            shares: reader.shares(Some(|service| services.contains(&service)))?,
            reader,
            tables,
        })
    }

    pub fn answer(&self, question: &Question) -> Result<Answer> {
        let caller = self.caller(question);
        let detects_pods = self.settings.pod_test(Family::of(caller.ip)).exists();
        let (client_type, client_message) = match caller.kind {
            Client::Node => ("Node", "the client runs in this node's network"),
            Client::Pod => ("Pod", "detectLocalMode takes it for a pod"),
            _ if detects_pods => ("Outside", "neither this node nor a detected pod"),
            _ => ("Outside", "not this node, and no pods are detected (--cluster-cidr)"),
        };
        let mut answer = Answer {
            to: question.to,
            from: Some(caller.ip).filter(|ip| !ip.is_unspecified()),
            protocol: question.protocol.to_string(),
            client_type,
            client_message,
            verdict: Verdict::Untouched,
            verdict_message: "",
            drop_reason: None,
            service: None,
            frontend: None,
            path: None,
            path_message: None,
            offload: None,
            backends: Vec::new(),
            warnings: Vec::new(),
        };
        let found = if question.to.ip().is_loopback() && caller.kind != Client::Node {
            Err("a loopback address never leaves the client")
        } else {
            find(&self.tables, question, self.nat.engine)
        };
        match found {
            Err(reason) => answer.verdict_message = reason,
            Ok(target) => {
                let Target { key, frontend } = &target;
                answer.service = self.reader.label(frontend.service)?.map(Into::into);
                answer.frontend = Some(view::Frontend::new(key, frontend, &self.source_ranges));
                let treatment = target.treatment(caller.kind, &self.settings);
                self.follow(&Call { question, caller, target, treatment }, &mut answer)?;
            }
        }
        self.tables.check()?;
        Ok(answer)
    }

    fn caller(&self, question: &Question) -> Caller {
        let family = Family::of(question.to.ip());
        let to_frontend = Route::to(question.to.ip());
        let entry = to_frontend.map_or(LOOPBACK, |route| route.device);
        let node = |ip| Caller { kind: Client::Node, ip, is_adjacent: false, entry };
        let Some(ip) = question.from else {
            let source = to_frontend.and_then(|route| route.source);
            return node(source.unwrap_or(family.unspecified()));
        };
        if choose::local_address(&self.tables, &ip.into()).is_some() {
            return node(ip);
        }
        // Assume that the client's packets arrive by the device that leads back to it.
        let route = Route::to(ip);
        let device = route.and_then(|route| self.devices.get(&route.device));
        let kind =
            self.settings.pod_test(family).client(ip.into(), device.unwrap_or(&Device::default()));
        let is_adjacent = route.is_some_and(|route| {
            route.gateway.is_none()
                && self.devices.values().any(|it| it.routed == route.device && it.has_peer)
        });
        Caller { kind, ip, is_adjacent, entry: route.map(|it| it.device).unwrap_or_default() }
    }

    fn follow(&self, call: &Call, answer: &mut Answer) -> Result<()> {
        let (Call { target, treatment, caller, question }, tables) = (call, &self.tables);
        let (frontend, set) = (&target.frontend, target.frontend.backends(treatment.policy));
        let members: HashSet<_> =
            (0..set.count).map_while(|slot| choose::backend_at(tables, set, slot)).collect();
        let mut choice = caller.choice(Peer::default());
        let failure = target.admit(tables, &choice.client.addr, treatment.policy).err();
        let is_held = frontend.has_affinity()
            && target.recall(tables, &mut choice, treatment.policy, kernel_time()?);
        let held = is_held.then_some(choice.backend);

        let (path, path_message) = self.path(call, failure);
        let on_socket_path = path == Some(Path::Socket);
        answer.path = Some(path.map_or("either", Path::name));
        answer.path_message =
            Some(match path_message == reasons::packet_path(PacketPath::Observed) {
                true => self.because_of(path_message, Shortcut::Socket)?,
                false => path_message.into(),
            });
        answer.drop_reason = failure.map(DropReason::name);
        (answer.verdict, answer.verdict_message) = match (failure, held) {
            (Some(reason), _) => reasons::failure(reason),
            (None, Some(_)) => (Verdict::Forwarded, "to the backend that affinity holds"),
            (None, None) => (Verdict::Forwarded, "to one of the eligible backends"),
        };
        answer.offload = failure.is_none().then(|| self.offload(call)).transpose()?;
        if caller.kind == Client::Node && !on_socket_path && Route::to(question.to.ip()).is_none() {
            let warning = "the node has no route to this address, so its packets never reach the \
                           programs; add any route that covers it";
            answer.warnings.push(warning.into());
        }

        for &(address, state) in self.endpoints.get(&frontend.service).into_iter().flatten() {
            let key = EndpointKey { service: frontend.service, backend: address };
            let health @ BackendHealth { tally, is_failing, ejection } =
                self.backend_health.get(&key).copied().unwrap_or_default();
            let excluded = if !members.contains(&address) {
                Some(reasons::not_a_member(
                    (state, self.shares.weight(&key)),
                    treatment.policy,
                    ejection,
                ))
            } else if failure.is_some() {
                Some("the client is not admitted")
            } else {
                held.filter(|&held| held != address).map(|_| "affinity holds another backend")
            };
            if is_failing && excluded.is_none() {
                let (address, streak) = (SocketAddr::from(address), tally.streak);
                let what = if tally.is_udp { "UDP flows" } else { "handshakes" };
                answer.warnings.push(format!("{address} has failed its last {streak} {what}"));
            }
            let (source, message, engine_choice) = match excluded {
                Some(reason) => (None, reason, None),
                None => self.reach(call, on_socket_path, address),
            };
            answer.backends.push(Candidate {
                backend: Backend::new(
                    &key,
                    state,
                    excluded.is_none(),
                    (ejection.as_ref(), &self.shares),
                ),
                probe: None,
                health,
                source,
                message,
                engine: engine_choice.map(|it| it.engine().name()),
                engine_message: engine_choice.map(reasons::engine_choice),
            });
        }
        Ok(())
    }

    fn because_of(&self, message: &str, shortcut: Shortcut) -> Result<String> {
        let observer = self.reader.observer_of(shortcut)?;
        Ok(observer.map_or(message.into(), |it| format!("{message} because of {it}")))
    }

    fn offload(&self, Call { question, caller, target, .. }: &Call) -> Result<Offload> {
        let (possible, message) =
            match reasons::offload(self.offloads, question.protocol, caller.kind) {
                (true, _) if !self.reader.allows(Shortcut::Offload)? => {
                    (false, self.because_of("it is off", Shortcut::Offload)?)
                }
                (possible, message) => (possible, message.into()),
            };
        let is_clients = |flow: &&OffloadedFlow| {
            flow.service == target.frontend.service && flow.client.addr == caller.ip.into()
        };
        Ok(Offload { possible, message, flows: self.offloaded.iter().filter(is_clients).count() })
    }

    /// The path, and why. The path is `None` if it depends on whether the client is a pod, and that
    /// is unknown.
    fn path(&self, call: &Call, failure: Option<DropReason>) -> (Option<Path>, &'static str) {
        let Call { question, caller, target: Target { frontend, .. }, .. } = call;
        let is_node = caller.kind == Client::Node;
        let detects_pods = self.settings.pod_test(Family::of(caller.ip)).exists();
        let endpoints = self.endpoints.get(&frontend.service).into_iter().flatten();
        let mut backends =
            endpoints.clone().filter(|(_, state)| state.is_in(call.treatment.policy));
        let is_pod = caller.kind == Client::Pod
            || endpoints
                .clone()
                .any(|(backend, state)| state.local && backend.addr == caller.ip.into());
        let may_be_pod = caller.is_adjacent && (is_pod || !detects_pods);
        let packet = |reason| (Some(Path::Packet), reason);
        if !is_node && !may_be_pod {
            return packet("the client's socket is not on this node");
        }
        if call.target.is_assigned_to_node(&self.tables) {
            return packet("the node has this address too, so its rules say who answers");
        }
        let needs_nat = |&(backend, _): &(Peer, _)| {
            choose::needs_nat(&self.tables, &call.target, &caller.choice(backend), &self.settings)
        };
        match choose::socket_path(call, frontend, (&self.settings, self.socket_policy)) {
            Err(reason) => packet(reasons::packet_path(reason)),
            Ok(Client::Pod)
                if self.socket_policy != SocketPolicy::Forced
                    && backends.clone().any(needs_nat) =>
            {
                packet(reasons::packet_path(PacketPath::NeedsNat))
            }
            Ok(_)
                if failure.is_some_and(|it| {
                    !choose::refuses_in_socket(question.protocol, it, self.socket_policy)
                }) =>
            {
                packet("the socket path leaves this failure to it")
            }
            Ok(_) if failure.is_none() && backends.all(|(it, _)| self.is_frontend(call, it)) => {
                packet(reasons::packet_path(PacketPath::BackendIsFrontend))
            }
            Ok(Client::Node) => (Some(Path::Socket), "translated once, unless the socket is bound"),
            Ok(_) if is_pod => (
                Some(Path::Socket),
                "translated once, unless the socket is bound or its pod has a mesh sidecar, netfilter rules or a second device",
            ),
            Ok(_) => (None, "socket for a pod of this node, packet for any other client"),
        }
    }

    fn is_frontend(&self, call: &Call, backend: &Peer) -> bool {
        choose::is_frontend(&self.tables, backend, call.question.protocol)
    }

    /// The source address that a backend sees, the reason, and the engine that would carry the flow.
    fn reach(
        &self,
        call: &Call,
        on_socket_path: bool,
        backend: Peer,
    ) -> (Option<IpAddr>, &'static str, Option<EngineChoice>) {
        let (Call { question, caller, target, .. }, tables) = (call, &self.tables);
        let Some(route) = Route::to(backend.addr.into()) else {
            return (None, "the node has no route to it, so connections to it fail", None);
        };
        if on_socket_path && !self.is_frontend(call, &backend) {
            return match caller.kind {
                Client::Node => (route.source, "the node connects to it directly", None),
                _ => (Some(caller.ip), "the pod connects to it directly", None),
            };
        }
        let route = choose::Route {
            next_hop: route.gateway.map_or(backend.addr, Addr::from),
            entry: caller.entry,
            exit: route.device,
            is_switched: (self.devices.iter())
                .any(|(index, it)| it.routed == caller.entry && *index != it.routed),
            has_xdp: (self.devices.iter())
                .any(|(&index, it)| it.routed == caller.entry && tables.has_xdp(index)),
        };
        let (choice, client) = (caller.choice(backend), caller.kind);
        let flow = (&choice, client, caller.entry);
        let way = DsrPath::of(tables, target, flow, &self.settings, &mut Addr::default());
        if let Some(way @ (DsrPath::Here | DsrPath::Encapsulated)) = way {
            return (
                Some(caller.ip),
                reasons::direct_return(way),
                Some(EngineChoice::DirectReturn),
            );
        }
        let mut new_flow = NewFlow { choice, route, client, source: Source::Kept };
        let engine_choice = new_flow.choose_engine(
            tables,
            target,
            &question.to.ip().into(),
            (&self.settings, &self.nat),
        );
        let source = new_flow.source;
        let seen = match source.is_masqueraded() {
            true => route.masquerade_address(tables, &backend.addr),
            false => Some(choice.client.addr),
        };
        let message = way
            .filter(|_| source.is_masqueraded())
            .map_or(reasons::source(source), reasons::direct_return);
        (seen.map(IpAddr::from), message, Some(engine_choice))
    }
}

impl Caller {
    fn choice(&self, backend: Peer) -> Choice {
        Choice::new(SocketAddr::new(self.ip, 0).into(), backend)
    }
}

/// The frontend at an address, or why there is none.
fn find(
    tables: &PinnedTables,
    question: &Question,
    engine: Engine,
) -> Result<Target, &'static str> {
    let (Peer { addr, port, .. }, mut target) = (question.to.into(), Target::default());
    let found = target.find(tables, &addr, port, question.protocol, engine);
    found.map(|()| target).map_err(|miss: NoFrontend| {
        let node_port = FrontendKey::new(Addr::unspecified(addr.family()), port, question.protocol);
        reasons::no_frontend(miss, tables.frontend(&node_port).is_some())
    })
}
