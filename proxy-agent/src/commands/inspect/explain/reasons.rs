//! The programs' typed reasons, in words.

use proxy_common::{
    base::{drop::DropReason, net::Protocol},
    choose::{EngineChoice, NoFrontend, PacketPath, Source},
    features::{
        dsr::DsrPath,
        handshake::{Cause, Ejection},
    },
    service::{Client, EndpointState, TrafficPolicy, Weight},
};

use super::answer::Verdict;

pub fn no_frontend(miss: NoFrontend, is_node_port: bool) -> &'static str {
    match miss {
        NoFrontend::AssignedToNode => {
            "this ClusterIP is assigned to the node, which serves it itself"
        }
        NoFrontend::ExcludedAddress if is_node_port => {
            "NodePorts are not served on this address; see nodePortAddresses and localhostNodePorts"
        }
        NoFrontend::ForeignAddress if is_node_port => {
            "this is a NodePort, but not an address of this node"
        }
        _ => "no Service has this address, port and protocol; see `proxy-agent services`",
    }
}

/// Whether a connection can be offloaded, and why.
pub fn offload(is_on: bool, protocol: Protocol, client: Client) -> (bool, &'static str) {
    match (protocol, client) {
        _ if !is_on => (false, "it is off on this node; see --offload and `proxy-agent check`"),
        (Protocol::Sctp, _) => (false, "only TCP and UDP are offloaded"),
        (_, Client::Node) => (false, "the node's own packets are not forwarded"),
        _ => (true, "after its first packets, if the node forwards it and nothing needs each one"),
    }
}

pub fn packet_path(reason: PacketPath) -> &'static str {
    match reason {
        PacketPath::Protocol => "only TCP and unconnected UDP are translated in the socket",
        PacketPath::Frontend => {
            "affinity, source ranges, the NFS and SMB ports or the Service's annotations ask for it"
        }
        PacketPath::Bound => "the socket is bound",
        PacketPath::Disabled => "--socket-lb leaves this client out",
        PacketPath::ExternalFrontend => "a pod's socket is translated only for a ClusterIP",
        PacketPath::MasqueradeAll => "masqueradeAll is set",
        PacketPath::Multipath => "the socket uses MPTCP",
        PacketPath::Datagram => "an error would name the backend, and not the Service",
        PacketPath::NodeSocket => {
            "the node's own packets meet its rules before they are translated"
        }
        PacketPath::Observed => "the socket path is off",
        PacketPath::NeedsNat => "the pod or its node is a backend, so that it may be masqueraded",
        PacketPath::OwnRules => "the pod has netfilter rules of its own",
        PacketPath::Sidecar => "the pod has a mesh sidecar",
        PacketPath::BackendIsFrontend => "its backends are frontends too",
    }
}

pub fn engine_choice(engine_choice: EngineChoice) -> &'static str {
    match engine_choice {
        EngineChoice::Conntrack => {
            "netfilter translates the packets, and its rules apply as with kube-proxy"
        }
        EngineChoice::Configured => "the programs translate the packets before netfilter sees them",
        EngineChoice::Localhost => "netfilter could route a loopback source to no backend",
        EngineChoice::FastPath => "--fast-path takes the packets past netfilter",
        EngineChoice::Xdp => {
            "XDP forwards the packets after the first, and all of them bypass netfilter"
        }
        EngineChoice::DirectReturn => {
            "direct return: this node's netfilter sees no packet that it encapsulates"
        }
        EngineChoice::Switched => {
            "the flow leaves by the switch that it came by, and netfilter would not carry it both ways"
        }
    }
}

pub fn direct_return(path: DsrPath) -> &'static str {
    match path {
        DsrPath::Here => "direct return: it is on this node",
        DsrPath::Encapsulated => "direct return: its node answers the client",
        DsrPath::NoAgent => "masqueraded: direct return waits for an agent on its node",
        DsrPath::NoPodTest => {
            "masqueraded: direct return needs a way to detect pods (--cluster-cidr)"
        }
        DsrPath::Sctp => "masqueraded: direct return is for TCP and UDP",
        DsrPath::FromNode => "masqueraded: direct return is not for the cluster's nodes",
        DsrPath::UnknownNode => {
            "masqueraded: direct return knows no Node for it with an address of this family"
        }
        DsrPath::NodeDown => {
            "masqueraded: its node takes no encapsulated packets; it needs this release, direct return turned on, and UDP port 10267 open"
        }
        DsrPath::Ipsec => "masqueraded: direct return would bypass an IPsec policy",
    }
}

pub fn source(source: Source) -> &'static str {
    match source {
        Source::Kept => "the client's address is kept",
        Source::BackendOnNode => "it runs in this node's network",
        Source::Policy => "masqueraded, so that replies come back here",
        Source::Hairpin => "masqueraded: it is the client",
        Source::Switched => "masqueraded, or the switch would take its answers past netfilter",
        Source::Unreachable => "masqueraded: it could not answer the client's address",
    }
}

pub fn failure(reason: DropReason) -> (Verdict, &'static str) {
    match reason {
        DropReason::NoEndpoints => (Verdict::Refused, "no node has a usable endpoint"),
        DropReason::SourceNotAllowed => (
            Verdict::Dropped,
            "the client is outside loadBalancerSourceRanges, or a NodePort's source ranges",
        ),
        _ => (Verdict::Dropped, "the policy is Local, and no usable endpoint is here"),
    }
}

pub fn not_a_member(
    (state, weight): (EndpointState, Weight),
    policy: TrafficPolicy,
    ejection: Option<Ejection>,
) -> &'static str {
    if policy == TrafficPolicy::Local && !state.local {
        "the policy is Local, and it is not on this node"
    } else if let Some(Ejection { cause, .. }) = ejection {
        match cause {
            Cause::Unanswered => "it is ejected: it does not answer",
            Cause::Refused => "it is ejected: it refuses connections",
            Cause::Check => "it fails the Service's health check",
        }
    } else if state.ready && weight.drains() {
        "its weight is 0, and others take its share"
    } else if state.ready {
        "topology hints prefer other endpoints"
    } else if state.terminating && state.serving {
        "it is terminating, and others are ready"
    } else {
        "it is not ready"
    }
}
