//! Follows a connection through the maps. The decisions are the programs' own, from `proxy_common`.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use ipnet::IpNet;
use proxy_common::{
    event::{DropReason, Path},
    net::{Addr, Family, IfIndex, Peer, Protocol},
    node::{Device, LOOPBACK, Settings},
    service::{
        Client, EndpointState, Frontend, FrontendKey, FrontendKind, ServiceId, SetId,
        TrafficPolicy, Treatment,
    },
};

use super::answer::{Answer, Candidate, Verdict};
use crate::{
    dataplane::{Reader, kernel_time},
    host::Route,
    inspect::view::{self, Backend, path_name},
};

pub struct Question {
    pub to: SocketAddr,
    pub from: Option<IpAddr>,
    pub protocol: Protocol,
    pub unconnected: bool,
}

/// What several questions share, read once.
pub struct Node {
    reader: Reader,
    settings: Settings,
    devices: BTreeMap<IfIndex, Device>,
    endpoints: HashMap<ServiceId, Vec<(Peer, EndpointState)>>,
    source_ranges: HashMap<SetId, Vec<IpNet>>,
}

/// The client, as the programs see it.
struct Caller {
    kind: Client,
    /// Unspecified for a node that has no route to the frontend.
    ip: IpAddr,
    /// Whether it sits right behind a veth device of the node, as its pods do.
    is_adjacent: bool,
}

/// A connection that has found a frontend.
struct Call<'a> {
    question: &'a Question,
    caller: Caller,
    frontend: Frontend,
    treatment: Treatment,
}

type Lookup = Result<(FrontendKey, Frontend), &'static str>;

impl Node {
    pub fn read(reader: Reader, questions: &[Question]) -> Result<Self> {
        reader.ensure_on_node()?;
        let mut services = HashSet::new();
        for question in questions {
            services.extend(find(&reader, question)?.map(|(_, frontend)| frontend.service));
        }
        Ok(Self {
            settings: reader.settings()?,
            devices: reader.devices()?,
            endpoints: reader.endpoints(|service| services.contains(&service))?,
            source_ranges: reader.source_ranges()?,
            reader,
        })
    }

    pub fn answer(&self, question: &Question) -> Result<Answer> {
        let caller = self.caller(question)?;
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
            backends: Vec::new(),
            warnings: Vec::new(),
        };
        let found = if question.to.ip().is_loopback() && caller.kind != Client::Node {
            Err("a loopback address never leaves the client")
        } else {
            find(&self.reader, question)?
        };
        match found {
            Err(reason) => answer.verdict_message = reason,
            Ok((key, frontend)) => {
                answer.service = self.reader.label(frontend.service)?.map(Into::into);
                answer.frontend = Some(view::Frontend::new(&key, &frontend, &self.source_ranges));
                let masquerade_all = self.settings.masquerade_all;
                let treatment = frontend.treatment(caller.kind, detects_pods, masquerade_all);
                self.follow(&Call { question, caller, frontend, treatment }, &mut answer)?;
            }
        }
        Ok(answer)
    }

    fn caller(&self, question: &Question) -> Result<Caller> {
        let family = Family::of(question.to.ip());
        let node = |ip| Ok(Caller { kind: Client::Node, ip, is_adjacent: false });
        let Some(ip) = question.from else {
            let source = Route::to(question.to.ip()).and_then(|route| route.source);
            return node(source.unwrap_or(family.unspecified()));
        };
        if self.reader.local_address(ip.into())?.is_some() {
            return node(ip);
        }
        // Its packets are taken to arrive by the device that leads back to it.
        let route = Route::to(ip);
        let device = route.and_then(|route| self.devices.get(&route.device));
        let kind =
            self.settings.pod_test(family).client(ip.into(), device.unwrap_or(&Device::default()));
        let is_adjacent = route.is_some_and(|route| {
            !route.has_gateway
                && self.devices.values().any(|it| it.routed == route.device && it.has_peer)
        });
        Ok(Caller { kind, ip, is_adjacent })
    }

    fn follow(&self, call: &Call, answer: &mut Answer) -> Result<()> {
        let Call { frontend, treatment, caller, question } = call;
        let in_ranges =
            self.reader.is_in_source_ranges(frontend.source_ranges, caller.ip.into())?;
        let members = self.reader.backends(frontend.backends(treatment.policy))?;
        let failure = (frontend.admit(|| in_ranges).err())
            .or(members.is_empty().then_some(DropReason::NoLocalEndpoints));
        let held = self.held_backend(call)?.filter(|backend| members.contains(backend));

        let (path, path_message) = self.path(call, failure);
        let on_socket_path = path == Some(Path::Socket);
        answer.path = Some(path.map_or("either", path_name));
        answer.path_message = Some(path_message);
        answer.drop_reason = failure.map(DropReason::name);
        (answer.verdict, answer.verdict_message) = match (failure, held) {
            (Some(reason), _) => failed(reason),
            (None, Some(_)) => (Verdict::Forwarded, "to the backend that affinity holds"),
            (None, None) => (Verdict::Forwarded, "to one of the eligible backends"),
        };
        if caller.kind == Client::Node && !on_socket_path && Route::to(question.to.ip()).is_none() {
            let warning = "the node has no route to this address, so its packets never reach the \
                           programs; add any route that covers it";
            answer.warnings.push(warning.into());
        }

        for &(address, state) in self.endpoints.get(&frontend.service).into_iter().flatten() {
            let excluded = if !members.contains(&address) {
                Some(why_not_a_member(state, treatment.policy))
            } else if failure.is_some() {
                Some("the client is not admitted")
            } else {
                held.filter(|&held| held != address).map(|_| "affinity holds another backend")
            };
            let (source, message) = match excluded {
                Some(reason) => (None, reason),
                None => self.source(call, on_socket_path, address.addr)?,
            };
            let backend = Backend::new(address, state, excluded.is_none());
            answer.backends.push(Candidate { backend, source, message });
        }
        Ok(())
    }

    fn held_backend(&self, Call { frontend, caller, .. }: &Call) -> Result<Option<Peer>> {
        if frontend.affinity.seconds == 0 {
            return Ok(None);
        }
        let (last, now) =
            (self.reader.affinity(frontend.service, caller.ip.into())?, kernel_time()?);
        Ok(last.filter(|last| frontend.remembers(last, now)).map(|last| last.backend))
    }

    /// The path, and why. It is `None` if it hangs on whether the client is a pod, and nothing tells.
    fn path(&self, call: &Call, failure: Option<DropReason>) -> (Option<Path>, &'static str) {
        let (Call { question, caller, frontend, .. }, settings) = (call, &self.settings);
        let is_node = caller.kind == Client::Node;
        let detects_pods = settings.pod_test(Family::of(caller.ip)).exists();
        let mut endpoints = self.endpoints.get(&frontend.service).into_iter().flatten();
        let is_pod = caller.kind == Client::Pod
            || endpoints.any(|(backend, state)| state.local && backend.addr == caller.ip.into());
        let may_be_pod = caller.is_adjacent && (is_pod || !detects_pods);
        let socket_refuses =
            failure == Some(DropReason::NoEndpoints) && question.protocol == Protocol::Tcp;

        let obstacle = if !is_node && !may_be_pod {
            "the client's socket is not on this node"
        } else if question.protocol != Protocol::Tcp && !question.unconnected {
            "only TCP and unconnected UDP are translated in the socket"
        } else if frontend.packet_path_only {
            "affinity, source ranges and the NFS and SMB ports need it"
        } else if !(if is_node {
            settings.translate_node_sockets
        } else {
            settings.translate_pod_sockets
        }) {
            "--socket-lb leaves this client out"
        } else if !is_node && !settings.translates_pod_socket(frontend) {
            match frontend.kind {
                FrontendKind::ClusterIp => "masqueradeAll is set",
                _ => "a pod's socket is translated only for a ClusterIP",
            }
        } else if failure.is_some() && !socket_refuses {
            "the socket path leaves this failure to it"
        } else if !is_node && !is_pod {
            return (None, "socket for a pod of this node, packet for any other client");
        } else if is_node {
            return (Some(Path::Socket), "translated once, unless the socket is bound");
        } else {
            let reason =
                "translated once, unless the socket is bound or its pod has a mesh sidecar";
            return (Some(Path::Socket), reason);
        };
        (Some(Path::Packet), obstacle)
    }

    /// The address that a backend sees, and why.
    fn source(
        &self,
        Call { question, caller, treatment, .. }: &Call,
        on_socket_path: bool,
        backend: Addr,
    ) -> Result<(Option<IpAddr>, &'static str)> {
        let (is_node, kept) = (caller.kind == Client::Node, Some(caller.ip));
        let backend_is_node = self.reader.local_address(backend)?.is_some();
        let Some(route) = Route::to(backend.into()) else {
            return Ok((None, "the node has no route to it, so connections to it fail"));
        };
        let way_out = self.devices.get(if backend_is_node { &LOOPBACK } else { &route.device });
        let masqueraded = way_out.map(|device| IpAddr::from(*device.source(backend.family())));
        Ok(match on_socket_path {
            true if is_node => (route.source, "the node connects to it directly"),
            true => (kept, "the pod connects to it directly"),
            _ if backend_is_node && !is_node => (kept, "it runs in this node's network"),
            _ if treatment.masquerade => {
                (masqueraded, "masqueraded, so that replies come back here")
            }
            _ if Addr::from(caller.ip) == backend => (masqueraded, "masqueraded: it is the client"),
            _ if is_node && (caller.ip == question.to.ip() || caller.ip.is_loopback()) => {
                (masqueraded, "masqueraded: it could not answer the client's address")
            }
            _ => (kept, "the client's address is kept"),
        })
    }
}

/// The frontend at an address, or why there is none.
fn find(reader: &Reader, question: &Question) -> Result<Lookup> {
    let Peer { addr, port, .. } = question.to.into();
    let at = |addr| {
        let key = FrontendKey::new(addr, port, question.protocol);
        anyhow::Ok(reader.frontend(&key)?.map(|frontend| (key, frontend)))
    };
    let (local, exact) = (reader.local_address(addr)?, at(addr)?);
    let node_port = at(Addr::unspecified(addr.family()))?;
    Ok(match (exact, node_port, local) {
        (Some(found), _, local) if !local.is_some_and(|local| local.hides(&found.1)) => Ok(found),
        (_, Some(found), Some(local)) if local.serves_node_ports => Ok(found),
        (Some(_), ..) => Err("this ClusterIP is assigned to the node, which serves it itself"),
        (_, Some(_), Some(_)) => Err(
            "NodePorts are not served on this address; see nodePortAddresses and localhostNodePorts",
        ),
        (_, Some(_), None) => Err("this is a NodePort, but not an address of this node"),
        _ => Err("no Service has this address, port and protocol; see `proxy-agent services`"),
    })
}

fn failed(reason: DropReason) -> (Verdict, &'static str) {
    match reason {
        DropReason::NoEndpoints => (Verdict::Refused, "no node has a usable endpoint"),
        DropReason::SourceNotAllowed => {
            (Verdict::Dropped, "the client is outside loadBalancerSourceRanges")
        }
        _ => (Verdict::Dropped, "the policy is Local, and no usable endpoint is here"),
    }
}

fn why_not_a_member(state: EndpointState, policy: TrafficPolicy) -> &'static str {
    if policy == TrafficPolicy::Local && !state.local {
        "the policy is Local, and it is not on this node"
    } else if state.ready {
        "topology hints prefer other endpoints"
    } else if state.terminating && state.serving {
        "it is terminating, and others are ready"
    } else {
        "it is not ready"
    }
}
