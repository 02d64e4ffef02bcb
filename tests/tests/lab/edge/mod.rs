//! Outside traffic by direct return and by XDP, and the source ranges of NodePorts.

mod direct_return;
mod peers;
mod ranges;
mod sizes;
mod table;
mod xdp;

use std::net::SocketAddr;

use tests::{
    Family, Lab, Node, Protocol::Udp, Proxy, Service, eventually, faults::inspect::metric,
    wait_until,
};

use crate::commands::json;

pub fn with_dsr(proxy: Proxy) -> Proxy {
    proxy.flag("--forwarding=dsr")
}

pub fn with_xdp(proxy: Proxy) -> Proxy {
    proxy.flag("--xdp-devices=eth0")
}

/// One of the node's counters of packets.
#[track_caller]
pub fn packets(node: &Node, kind: &str) -> u64 {
    metric(node, &format!("kube_ebpf_proxy_{kind}_packets_total"))
}

/// Waits until `explain` says this of every backend, for the client outside.
#[track_caller]
fn wait_for_reason(lab: &Lab, node: &Node, service: &Service, part: &str) {
    for family in Family::BOTH {
        let (to, from) = (service.load_balancer(family), lab.outside().ip(family));
        eventually(&format!("{} to say {part:?} of {to}", node.name()), || {
            let mut answer = json(node, &format!("explain {to} --from {from}"));
            let backends = answer["backends"].take();
            let says = |it: &serde_json::Value| it["message"].as_str().unwrap().contains(part);
            backends
                .as_array()
                .is_some_and(|all| !all.is_empty() && all.iter().all(says))
                .then_some(())
                .ok_or(backends)
        });
    }
}

#[track_caller]
pub fn wait_for_direct_return(lab: &Lab, node: &Node, service: &Service) {
    wait_for_reason(lab, node, service, "direct return: it");
}

/// Waits until a flow's datagrams are forwarded in the driver.
#[track_caller]
fn wait_for_xdp(lab: &Lab, node: &Node, to: SocketAddr) {
    let (before, mut flow) = (packets(node, "xdp"), lab.outside().connect(Udp, to).unwrap());
    wait_until("XDP to forward a packet", || flow.ping().is_ok() && packets(node, "xdp") > before);
}
