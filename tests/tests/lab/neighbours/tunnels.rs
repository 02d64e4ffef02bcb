//! Tunnels, IPsec and the CNI's masquerade.

use tests::{
    Dual, Endpoint, Family, Host, Lab, Node, Proxy, Service, Shape,
    addresses::{LAN, POD_RANGE},
    wait_until,
};

use super::{Shop, assert_closed, assert_served, cluster_ips};

cases! {
    the_nodes_flows_enter_a_tunnel_with_its_address: kube_proxy, agent, own_table;
    the_cni_masquerades_what_leaves_the_cluster: kube_proxy, agent, fast_path;
    nothing_that_ipsec_must_protect_leaves_without_a_key: kube_proxy, agent, own_table, fast_path;
}

/// Its TCP takes the packet path too.
fn sticky(lab: &Lab, name: &str, endpoint: Endpoint) -> Service {
    let service = lab.service(&format!("sticky-{name}")).affinity(600).endpoints([endpoint]);
    lab.apply(&service);
    lab.settle();
    Service { name: name.into(), ..service }
}

/// The network between the nodes drops what has a pod's address as its source.
fn check_sources(lab: &Lab) {
    let Dual { v4, v6 } = POD_RANGE;
    lab.router().sh(&format!(
        "nft 'table bridge underlay {{ chain sources {{
            type filter hook prerouting priority 0; ip saddr {v4} drop; ip6 saddr {v6} drop
        }}; }}'"
    ));
}

fn the_nodes_flows_enter_a_tunnel_with_its_address(proxy: Proxy) {
    let lab = Lab::builder().shape(Shape::Overlay).proxy(proxy.without("--cluster-cidr")).start();
    let shop = Shop::open(&lab);
    check_sources(&lab);
    assert_served(&lab.nodes()[0], &shop.targets(Service::cluster_ip));
    assert_served(&lab.nodes()[0], &cluster_ips(&sticky(&lab, "remote", shop.remote.endpoint())));
    tests::offload::assert_used(&lab.nodes()[1]);
}

fn the_cni_masquerades_what_leaves_the_cluster(proxy: Proxy) {
    let lab = Lab::builder().shape(Shape::Overlay).proxy(proxy.clone()).start();
    let node = &lab.nodes()[0];
    let client = node.pod("client");
    let service = sticky(&lab, "outside", Endpoint::new(lab.outside().ips()));
    check_sources(&lab);
    assert_served(&client, &cluster_ips(&service));
    node.start(&proxy.without("--cluster-cidr"));
    assert_served(&client, &cluster_ips(&service));
}

/// Has the node send to `to`, and accept from it, only through an ESP tunnel to `peer`.
fn demand_esp(node: &Node, peer: &Node, from: Dual<String>, to: Dual<String>) {
    for family in Family::BOTH {
        let (here, there) = (node.ip(family), peer.ip(family));
        let (from, to) = if family == Family::V4 { (&from.v4, &to.v4) } else { (&from.v6, &to.v6) };
        let inbound =
            format!("src {to} dst {from} tmpl src {there} dst {here} proto esp mode tunnel");
        node.sh(&format!(
            "ip xfrm policy add dir out src {from} dst {to} tmpl src {here} dst {there} proto esp mode tunnel
             ip xfrm policy add dir in {inbound}
             ip xfrm policy add dir fwd {inbound}"
        ));
    }
}

/// All that passes between the first node or its pods and the pods of the second.
fn protect_remote_pods(lab: &Lab) {
    let [a, b] = lab.two_nodes();
    for near in [a.ips().map(|ip| ip.to_string()), a.pod_range().map(|it| it.to_string())] {
        let far = b.pod_range().map(|it| it.to_string());
        demand_esp(a, b, near.clone(), far.clone());
        demand_esp(b, a, far, near);
    }
    if a.proxy().is_some_and(|proxy| proxy.is_agent()) {
        let peers = "bpftool -j map dump pinned /sys/fs/bpf/kube-ebpf-proxy/maps/ipsec_peers";
        wait_until("the agent to know both peers", || {
            a.sh(peers).matches("prefix_len").count() == 2
        });
    }
}

/// How many packets for the pods' range have reached a host in the clear, since this was called.
fn count_clear(host: &Host) -> impl Fn() -> String {
    let Dual { v4, v6 } = POD_RANGE;
    host.sh(&format!(
        "nft 'table bridge wire {{ counter clear {{ }}; chain frames {{
            type filter hook prerouting priority 0; ether daddr & 1:0:0:0:0:0 == 1:0:0:0:0:0 accept
            iifname node-a-eth0 ip daddr {v4} counter name clear
            iifname node-a-eth0 ip6 daddr {v6} counter name clear
        }}; }}'"
    ));
    || host.sh("nft list counter bridge wire clear | awk '/packets/ { printf $2 }'")
}

fn nothing_that_ipsec_must_protect_leaves_without_a_key(proxy: Proxy) {
    let lab = Lab::builder().proxy(proxy).start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    let clear = count_clear(lab.router());
    protect_remote_pods(&lab);
    let remote = cluster_ips(&shop.services[1]);
    assert_closed(node, &remote, true);
    assert_closed(&shop.client, &remote, true);
    assert_closed(lab.outside(), &shop.node_ports(&lab)[2..4], true);
    assert_eq!(clear(), "0");
    assert_served(lab.outside(), &shop.node_ports(&lab)[..2]);
    assert_served(&shop.client, &cluster_ips(&shop.services[0]));

    lab.nodes().iter().for_each(|node| drop(node.sh("ip xfrm policy flush")));
    remote.iter().for_each(|(to, _)| drop(node.wait_for_answer(tests::Protocol::Udp, *to)));
    assert_ne!(clear(), "0", "the counter sees nothing");
    // The fast path leaves the offload only a pod's translated socket, which needs a moment more.
    let mut held = tests::held::Held::connected(
        &shop.client,
        tests::Protocol::Tcp,
        cluster_ips(&shop.services[0])[0].0,
    );
    if node.proxy().is_some_and(|proxy| proxy.is_agent()) {
        tests::offload::use_until_offloaded(node, [&mut held]);
    }
}

mod vm_only {
    use super::*;

    fn assert_served_through(lab: &Lab, shop: &Shop) {
        let sticky = sticky(lab, "remote", shop.remote.endpoint());
        for client in [&*shop.client, &lab.nodes()[0]] {
            assert_served(client, &cluster_ips(&shop.services[1]));
            assert_served(client, &cluster_ips(&sticky));
        }
        assert_served(lab.outside(), &shop.node_ports(lab));
        tests::offload::assert_used(&lab.nodes()[0]);
    }

    #[test]
    #[ignore = "needs IPIP: run `cargo xtask vm`"]
    fn calicos_tunnel_carries_every_client() {
        let lab = Lab::builder().shape(Shape::Calico).no_proxy().start();
        let shop = Shop::open(&lab);
        for proxy in [Proxy::agent(), Proxy::own_table().flag("--fast-path")] {
            lab.nodes()[0].start(&proxy);
            assert_served_through(&lab, &shop);
        }
    }

    #[test]
    #[ignore = "needs ESP: run `cargo xtask vm`"]
    fn with_keys_every_client_is_served_and_encrypted() {
        for lab in [Lab::builder(), Lab::builder().bare()] {
            let lab = lab.no_proxy().start();
            lab.nodes()[0].start(&Proxy::agent());
            let (shop, clear) = (Shop::open(&lab), count_clear(lab.router()));
            for (family, [from, to]) in
                Family::BOTH.into_iter().flat_map(|it| [(it, [11, 12]), (it, [12, 11])])
            {
                let [src, dst] = [from, to].map(|place| LAN.nth(place).get(family));
                let state = format!(
                    "src {src} dst {dst} proto esp spi {from}00 mode tunnel enc cipher_null ''"
                );
                lab.nodes()
                    .iter()
                    .for_each(|node| drop(node.sh(&format!("ip xfrm state add {state}"))));
            }
            protect_remote_pods(&lab);
            assert_served_through(&lab, &shop);
            assert_eq!(clear(), "0");
        }
    }
}
