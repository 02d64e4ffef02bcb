//! Scripts that join a node to the pods of its peers through tunnels.

use super::{Shape, place_on_lan};
use crate::{
    Family,
    addresses::{LAN, node_pod_range},
};

/// As Flannel does: one VXLAN device for each family, with static entries for every peer.
pub fn vxlan(node: u8, peers: &[u8]) -> String {
    let mut script = String::new();
    for (family, device) in [(Family::V4, "flannel.1"), (Family::V6, "flannel-v6.1")] {
        let mac = |node: u8| format!("02:00:00:00:02:{node:02x}");
        let underlay = |node| LAN.nth(place_on_lan(node)).get(family);
        let pods = |node| node_pod_range(node).get(family);
        let (local, mtu) = (underlay(node), Shape::Overlay.pod_mtu());
        script += &format!(
            "ip link add {device} address {} mtu {mtu} up \
               type vxlan id 1 local {local} dev eth0 dstport 8472 nolearning
             ip address add {} dev {device}\n",
            mac(node),
            pods(node).network(),
        );
        for &peer in peers {
            let (mac, remote, pods) = (mac(peer), underlay(peer), pods(peer));
            let gateway = pods.network();
            script += &format!(
                "bridge fdb add {mac} dev {device} dst {remote}
                 ip neigh add {gateway} lladdr {mac} dev {device}
                 ip route add {pods} via {gateway} dev {device} onlink\n"
            );
        }
    }
    script
}

/// As Calico does: IPv4 through `tunl0`, which takes its far end from each route. IPv6 is routed.
pub fn ipip(node: u8, peers: &[u8]) -> String {
    let (own, mtu) = (node_pod_range(node).v4.network(), Shape::Calico.pod_mtu());
    let mut script = format!(
        "modprobe ipip
         ip link set tunl0 mtu {mtu} up
         ip address add {own}/32 dev tunl0\n"
    );
    for &peer in peers {
        let (pods, via) = (node_pod_range(peer), LAN.nth(place_on_lan(peer)));
        script += &format!(
            "ip route add {} via {} dev tunl0 onlink
             ip route add {} via {}\n",
            pods.v4, via.v4, pods.v6, via.v6
        );
    }
    script
}
