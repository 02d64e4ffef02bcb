//! Source ranges for NodePorts.

use ipnet::IpNet;
use tests::{
    Cables, Family, Host, Lab, Outcome, PATIENCE,
    Protocol::{Tcp, Udp},
    Proxy, SILENCE,
    addresses::LAN,
    concurrently,
};

use super::{wait_for_direct_return, with_xdp};
use crate::commands::assert_row;

#[test]
fn the_flag_and_the_annotation_both_guard_a_node_port_on_every_path() {
    let proxy = with_xdp(Proxy::agent()).flag(format!("--nodeport-source-ranges={LAN}"));
    let lab = Lab::builder().cables(Cables::VethForXdp).proxy(proxy).start();
    let ([a, b], outside) = (lab.two_nodes(), lab.outside());
    let (pod, near, far) = (a.pod("client"), a.pod("near"), b.pod("far"));
    let service = |name, backend: &tests::Pod, ranges: &str| {
        let service = lab.service(name).exposed().endpoints([backend.endpoint()]);
        service.annotation("kube-ebpf-proxy.io/nodeport-source-ranges", ranges)
    };
    let only_outside = outside.ips().map(IpNet::from).to_string();
    let by_flag = service("by-flag", &far, "");
    let too_wide = service("too-wide", &far, "0.0.0.0/0, ::/0");
    let by_conntrack = service("by-conntrack", &near, &only_outside);
    let by_xdp = service("by-xdp", &far, &only_outside);
    let by_dsr = service("by-dsr", &far, &only_outside).direct_return();
    let misspelt = service("misspelt", &far, &format!("{}, fd00:18::/6o", LAN.v4));
    lab.apply_all([&by_flag, &too_wide, &by_conntrack, &by_xdp, &by_dsr, &misspelt]);
    lab.settle();
    wait_for_direct_return(&lab, a, &by_dsr);

    let (clients, mut cases): ([&Host; 4], _) = ([outside, lab.router(), a, &pod], Vec::new());
    for family in Family::BOTH {
        for (service, admitted) in [
            (&by_flag, 3),
            (&too_wide, 3),
            (&by_conntrack, 1),
            (&by_xdp, 1),
            (&by_dsr, 1),
            (&misspelt, if family == Family::V4 { 3 } else { 0 }),
        ] {
            for (place, client) in clients.into_iter().enumerate() {
                let to = service.node_port(a.ip(family));
                cases.extend([Tcp, Udp].map(|protocol| (client, protocol, to, place < admitted)));
            }
            cases.push((&pod, Tcp, service.cluster_ip(family), true));
        }
    }
    concurrently(usize::MAX, cases, |(client, protocol, to, is_admitted)| {
        let outcome = client.probe(protocol, to, if is_admitted { PATIENCE } else { SILENCE });
        let is_right = if is_admitted {
            matches!(outcome, Outcome::Answered(_))
        } else {
            outcome == Outcome::Dropped
        };
        assert!(is_right, "{protocol} from {} to {to}: {outcome:?}", client.name());
    });
    assert_row(&a.log(), "nodeport-source-ranges: \"fd00:18::/6o\" is not a range");
}
