//! The scenario table. Its expected values are kube-proxy's in iptables mode.
//!
//! Every rule holds for each protocol and, unless it says otherwise, for both families.

use ipnet::IpNet;

use super::{
    Cast, Client,
    Client::{Backend, Node, Outside, Pod, RemoteNode, RemotePod},
    Expected,
    Expected::{Closed, Dropped, Refused, Spread, Sticky, Unrouted},
    Frontend,
    Frontend::{
        AddedNodePort, ClusterIp, ExternalIp, LoadBalancer, Localhost, NodePort, WrongPort,
    },
    Setting,
    Source::{self, Masqueraded},
    cast::{LOCAL, LOCAL_2, NODE_A, NODE_B, OTHER_PORT, REMOTE, REMOTE_2},
};
use crate::{
    Endpoint,
    Family::{self, V4, V6},
    Service, ServiceType,
};

const PRESERVED: Source = Source::Client;
const BOTH: &[&str] = &[LOCAL, REMOTE];
const EVERYONE: [Client; 3] = [Pod, Node, Outside];
const EXTERNAL: [Frontend; 3] = [NodePort, ExternalIp, LoadBalancer];

/// A Service, and what its clients see.
pub struct Case {
    pub service: Service,
    pub rules: Vec<(Setting, (Client, Frontend), Family, Expected)>,
    setting: Setting,
    families: Vec<Family>,
}

impl Case {
    /// A Service with every kind of frontend.
    fn new(cast: &Cast, name: &str, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        let service = cast.lab.service(name).exposed().endpoints(endpoints);
        Self { service, rules: Vec::new(), setting: Setting::Default, families: vec![V4, V6] }
    }

    /// A Service with every kind of frontend, and one local and one remote backend.
    fn with_both(cast: &Cast, name: &str) -> Self {
        Self::new(cast, name, [LOCAL, REMOTE].map(|backend| cast.endpoint(backend)))
    }

    fn with(self, change: impl FnOnce(Service) -> Service) -> Self {
        Self { service: change(self.service), ..self }
    }

    /// The rules that follow hold under a setting, for both families.
    fn under(self, setting: Setting) -> Self {
        Self { setting, families: vec![V4, V6], ..self }
    }

    /// The rules that follow hold for one family.
    fn over(self, family: Family) -> Self {
        Self { families: vec![family], ..self }
    }

    fn rule<const C: usize, const F: usize>(
        mut self,
        clients: [Client; C],
        frontends: [Frontend; F],
        expected: Expected,
    ) -> Self {
        for route in clients.into_iter().flat_map(|client| frontends.map(|to| (client, to))) {
            let rule = |&family| (self.setting, route, family, expected);
            self.rules.extend(self.families.iter().map(rule));
        }
        self
    }

    /// For cases about the choice of endpoints: one route inside the cluster and one into it.
    fn reaches(self, backends: &'static [&'static str]) -> Self {
        self.rule([Pod], [ClusterIp], Spread(backends, PRESERVED)) //
            .rule([Outside], [NodePort], Spread(backends, Masqueraded))
    }

    fn refuses_everyone(self, cast: &Cast) -> Self {
        // kube-proxy forgets the node's own connections here, and lets them leave untranslated.
        let is_agent = cast.lab.nodes()[0].proxy().is_some_and(|proxy| proxy.is_agent());
        self.rule(EVERYONE, [ClusterIp, NodePort], Refused)
            .rule([Pod, Outside], [ExternalIp, LoadBalancer], Refused)
            .rule([Node], [ExternalIp, LoadBalancer], if is_agent { Refused } else { Unrouted })
    }

    fn ignored(self) -> Self {
        self.rule([Pod, Node], [ClusterIp], Unrouted)
            .rule([Outside], [LoadBalancer], Unrouted)
            .rule([Outside], [NodePort], Closed)
    }
}

/// The first case is a plain Service.
pub fn all(cast: &Cast) -> Vec<Case> {
    [frontends, traffic_policies, source_ranges, selection, hints, affinity]
        .into_iter()
        .flat_map(|group| group(cast))
        .collect()
}

fn frontends(cast: &Cast) -> Vec<Case> {
    let plain = Spread(BOTH, Masqueraded);
    let other_proxy =
        |service: Service| service.label("service.kubernetes.io/service-proxy-name", "x");
    let headless = |service: Service| service.label("service.kubernetes.io/headless", "");
    let on_nodes = Spread(&[NODE_A, NODE_B], Masqueraded);
    vec![
        Case::with_both(cast, "plain")
            .rule([Pod, Backend], [ClusterIp], Spread(BOTH, PRESERVED))
            .rule([Node, Outside], [ClusterIp], plain)
            .rule([Pod, Backend, Node, Outside], EXTERNAL, plain)
            .rule([RemotePod, RemoteNode], [NodePort], plain)
            .rule(EVERYONE, [AddedNodePort], plain)
            .rule([Pod], [Localhost], Closed)
            .over(V4)
            .rule([Node], [Localhost], plain)
            .over(V6)
            .rule([Node], [Localhost], Closed)
            .under(Setting::MasqueradeAll)
            .rule([Pod, Backend, Node, Outside], [ClusterIp, NodePort], plain)
            .under(Setting::NoDetector)
            .rule([Pod, Backend, Node], [ClusterIp], Spread(BOTH, PRESERVED))
            .under(Setting::NodeCidr)
            .rule([Pod], [ClusterIp], Spread(BOTH, PRESERVED))
            .rule([Outside], [ClusterIp], plain)
            .under(Setting::DetectByInterface)
            .rule([Pod], [ClusterIp], Spread(BOTH, PRESERVED))
            .rule([Outside], [ClusterIp], plain)
            .under(Setting::PrimaryNodePorts)
            .rule([Pod, Node, RemoteNode], [NodePort], plain)
            .rule(EVERYONE, [AddedNodePort], Closed)
            .rule([Node], [Localhost], Closed)
            .under(Setting::NodePortRange)
            .rule(EVERYONE, [AddedNodePort], plain)
            .rule([Node], [Localhost], Closed)
            .over(V4)
            .rule(EVERYONE, [NodePort], Closed)
            .over(V6)
            .rule(EVERYONE, [NodePort], plain)
            .under(Setting::NoLocalhostNodePorts)
            .rule([Node], [Localhost], Closed)
            .rule([Node], [NodePort], plain),
        Case::new(cast, "host-network", [NODE_A, NODE_B].map(|node| cast.endpoint(node)))
            .rule([Pod], [ClusterIp], Spread(&[NODE_A, NODE_B], PRESERVED))
            .rule([Node, Outside], [ClusterIp], on_nodes)
            .rule(EVERYONE, EXTERNAL, on_nodes)
            .over(V4)
            .rule([Node], [Localhost], on_nodes),
        Case::new(cast, "no-endpoints", []).refuses_everyone(cast),
        Case::with_both(cast, "wrong-port").rule(EVERYONE, [WrongPort], Unrouted),
        Case::with_both(cast, "cluster-ip-only")
            .with(|service| Service { kind: ServiceType::ClusterIp, ..service })
            .rule(EVERYONE, [ExternalIp], plain)
            .rule(EVERYONE, [NodePort], Closed)
            .rule([Outside], [LoadBalancer], Unrouted),
        Case::with_both(cast, "ip-mode-proxy")
            .with(|service| Service { proxied_ingress: true, ..service })
            .rule(EVERYONE, [LoadBalancer], Unrouted)
            .reaches(BOTH),
        Case::with_both(cast, "ipv4-only")
            .with(|service| service.only(V4))
            .over(V4)
            .reaches(BOTH)
            .over(V6)
            .ignored(),
        Case::with_both(cast, "ipv6-only")
            .with(|service| service.only(V6))
            .over(V6)
            .reaches(BOTH)
            .over(V4)
            .ignored(),
        Case::with_both(cast, "for-another-proxy").with(other_proxy).ignored(),
        Case::with_both(cast, "labelled-headless").with(headless).ignored(),
    ]
}

fn traffic_policies(cast: &Cast) -> Vec<Case> {
    let [local, remote] = [LOCAL, REMOTE].map(|backend| move || cast.endpoint(backend));
    let both_local = |service: Service| service.internal_local().external_local();
    let only_local = Spread(&[LOCAL], PRESERVED);
    vec![
        Case::with_both(cast, "internal-local")
            .with(Service::internal_local)
            .rule([Pod, Backend], [ClusterIp], only_local)
            .rule([Node, Outside], [ClusterIp], Spread(&[LOCAL], Masqueraded))
            .rule(EVERYONE, EXTERNAL, Spread(BOTH, Masqueraded))
            .under(Setting::NoDetector)
            .rule([Outside], [ClusterIp], only_local),
        Case::new(cast, "internal-local-none-here", [remote()])
            .with(Service::internal_local)
            .rule(EVERYONE, [ClusterIp], Dropped)
            .rule(EVERYONE, [NodePort], Spread(&[REMOTE], Masqueraded)),
        Case::with_both(cast, "external-local")
            .with(Service::external_local)
            .rule([Outside], EXTERNAL, only_local)
            .rule([RemoteNode], [NodePort], only_local)
            .rule([Pod, Backend], EXTERNAL, Spread(BOTH, PRESERVED))
            .rule([Node], EXTERNAL, Spread(BOTH, Masqueraded))
            .rule([Pod], [ClusterIp], Spread(BOTH, PRESERVED))
            .rule([Outside], [ClusterIp], Spread(BOTH, Masqueraded))
            .under(Setting::MasqueradeAll)
            .rule([Outside], EXTERNAL, only_local)
            .rule([Pod], EXTERNAL, Spread(BOTH, PRESERVED))
            .under(Setting::NoDetector)
            .rule([Pod, Outside], EXTERNAL, only_local)
            .rule([Node], EXTERNAL, Spread(BOTH, Masqueraded))
            .under(Setting::NodeCidr)
            .rule([Pod], EXTERNAL, Spread(BOTH, PRESERVED))
            .rule([Outside, RemotePod], [NodePort], only_local)
            .under(Setting::DetectByInterface)
            .rule([Pod], EXTERNAL, Spread(BOTH, PRESERVED))
            .rule([Outside, RemotePod], [NodePort], only_local),
        Case::new(cast, "external-local-all-here", [local()]).with(Service::external_local).rule(
            [RemotePod],
            [NodePort],
            only_local,
        ),
        Case::new(cast, "external-local-none-here", [remote()])
            .with(Service::external_local)
            .rule([Outside], EXTERNAL, Dropped)
            .rule([RemoteNode], [NodePort], Dropped)
            .rule([Pod], EXTERNAL, Spread(&[REMOTE], PRESERVED))
            .rule([Node], EXTERNAL, Spread(&[REMOTE], Masqueraded)),
        Case::new(cast, "external-local-host-network", [cast.endpoint(NODE_A), remote()])
            .with(Service::external_local)
            .rule([Outside], EXTERNAL, Spread(&[NODE_A], PRESERVED)),
        Case::with_both(cast, "both-local")
            .with(both_local)
            .rule([Pod], [ClusterIp], only_local)
            .rule([Outside], [NodePort], only_local)
            .rule([Pod], [NodePort], Spread(BOTH, PRESERVED)),
        Case::new(cast, "both-local-no-endpoints", []).with(both_local).refuses_everyone(cast),
        Case::new(cast, "both-local-terminating-here", [local().terminating(), remote()])
            .with(both_local)
            .rule([Pod], [ClusterIp], only_local)
            .rule([Outside], EXTERNAL, only_local)
            .rule([Pod], [NodePort], Spread(&[REMOTE], PRESERVED)),
        Case::new(cast, "both-local-unready-here", [local().unready(), remote()])
            .with(both_local)
            .rule([Pod], [ClusterIp], Dropped)
            .rule([Outside], [NodePort], Dropped),
        Case::new(cast, "both-local-without-node-name", [Endpoint { node: None, ..local() }])
            .with(both_local)
            .rule([Pod], [ClusterIp], Dropped)
            .rule([Pod], [NodePort], only_local),
    ]
}

fn source_ranges(cast: &Cast) -> Vec<Case> {
    let open = Spread(BOTH, Masqueraded);
    let only = |client| cast.host(client).ips().map(IpNet::from);
    let guarded = |name, ranges: &[IpNet]| {
        Case::with_both(cast, name).with(|service| service.source_ranges(ranges.to_vec()))
    };
    vec![
        guarded("ranges-admit-outside", &only(Outside).both())
            .rule([Outside], [LoadBalancer], open)
            .rule([Pod, Node], [LoadBalancer], Dropped)
            .rule([Pod, Node], [NodePort, ExternalIp], open)
            .rule([Pod], [ClusterIp], Spread(BOTH, PRESERVED)),
        guarded("ranges-admit-pod-and-node", [only(Pod).both(), only(Node).both()].as_flattened())
            .rule([Pod, Node], [LoadBalancer], open)
            .rule([Backend, Outside], [LoadBalancer], Dropped),
        guarded("ranges-of-one-family", &[only(Pod).v4])
            .over(V4)
            .rule([Outside], [LoadBalancer], Dropped)
            .over(V6)
            .rule([Outside], [LoadBalancer], open),
        guarded("ranges-and-external-local", &only(Outside).both())
            .with(Service::external_local)
            .rule([Outside], [LoadBalancer], Spread(&[LOCAL], PRESERVED))
            .rule([Pod, Node], [LoadBalancer], Dropped),
    ]
}

fn selection(cast: &Cast) -> Vec<Case> {
    const FOUR: [&str; 4] = [LOCAL, LOCAL_2, REMOTE, REMOTE_2];
    const TWO_PORTS: [&str; 3] = [LOCAL, "local:8081", "remote:8081"];
    let [local, local_2, remote, _] = FOUR.map(|backend| move || cast.endpoint(backend));
    let draining =
        [local().terminating(), local_2().terminating().unready(), remote().terminating()];
    let second_ports = |mut service: Service| {
        // The Service's first ports, which the rules dial, now lead to the other target port.
        let mut second = service.ports.clone();
        for (first, second) in service.ports.iter_mut().zip(&mut second) {
            first.target_port = OTHER_PORT;
            second.name += "-2";
            (second.port, second.node_port) = (81, second.node_port + 1000);
        }
        service.ports.extend(second);
        service
    };
    vec![
        Case::new(cast, "one-unready", [local().unready(), remote()]).reaches(&[REMOTE]),
        Case::new(cast, "all-unready", [local().unready(), remote().unready()]).rule(
            [Pod, Outside],
            [ClusterIp, NodePort],
            Refused,
        ),
        Case::new(cast, "one-terminating", [local().terminating(), remote()]).reaches(&[REMOTE]),
        Case::new(cast, "all-terminating", draining).reaches(BOTH),
        Case::new(cast, "several-slices", FOUR.map(|backend| cast.endpoint(backend)))
            .with(|service| Service { slices: 3, ..service })
            .reaches(&FOUR),
        Case::new(cast, "ports-differ-by-slice", TWO_PORTS.map(|backend| cast.endpoint(backend)))
            .reaches(&TWO_PORTS),
        Case::new(cast, "named-ports", [remote()]).with(second_ports).reaches(&["remote:8081"]),
        Case::new(cast, "local-duplicate-wins", [local().on(NODE_B), local(), local().on(NODE_B)])
            .with(|service| Service { slices: 3, ..service.internal_local() })
            .rule([Pod], [ClusterIp], Spread(&[LOCAL], PRESERVED)),
    ]
}

fn hints(cast: &Cast) -> Vec<Case> {
    let [local, local_2, remote] = [LOCAL, LOCAL_2, REMOTE].map(|name| move || cast.endpoint(name));
    let [here, there] = cast.lab.two_nodes().map(|node| node.zone());
    let crossed = || [local().for_zone(&there), remote().for_zone(&here)];
    let by_node =
        [local().for_zone(&here).for_node(NODE_B), remote().for_zone(&there).for_node(NODE_A)];
    let by_other_node = crossed().map(|endpoint| endpoint.for_node(NODE_B));
    vec![
        Case::new(cast, "zone-hints", crossed()).reaches(&[REMOTE]),
        Case::new(cast, "zone-hints-incomplete", [local(), remote().for_zone(&here)]).reaches(BOTH),
        Case::new(
            cast,
            "zone-hints-elsewhere",
            [local(), remote()].map(|one| one.for_zone(&there)),
        )
        .reaches(BOTH),
        Case::new(cast, "zone-hints-unready", crossed().into_iter().chain([local_2().unready()]))
            .reaches(&[REMOTE]),
        Case::new(cast, "zone-hints-terminating", crossed().map(Endpoint::terminating))
            .reaches(BOTH),
        Case::new(cast, "zone-hints-internal-local", crossed()).with(Service::internal_local).rule(
            [Pod],
            [ClusterIp],
            Spread(&[LOCAL], PRESERVED),
        ),
        Case::new(cast, "node-hints", by_node).reaches(&[REMOTE]),
        Case::new(cast, "node-hints-elsewhere", by_other_node).reaches(&[REMOTE]),
    ]
}

fn affinity(cast: &Cast) -> Vec<Case> {
    let three = [LOCAL, LOCAL_2, REMOTE].map(|backend| cast.endpoint(backend));
    vec![
        Case::with_both(cast, "affinity")
            .with(|service| service.affinity(3600))
            .rule([Pod], [ClusterIp], Sticky(BOTH, PRESERVED))
            .rule([Node, Outside], [ClusterIp], Sticky(BOTH, Masqueraded))
            .rule(EVERYONE, EXTERNAL, Sticky(BOTH, Masqueraded)),
        Case::new(cast, "affinity-external-local", three)
            .with(|service| service.affinity(3600).external_local())
            .rule([Outside], EXTERNAL, Sticky(&[LOCAL, LOCAL_2], PRESERVED)),
    ]
}
