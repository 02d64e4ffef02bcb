//! Switches whose packets cross several devices on their way through the node.

use tests::{Lab, Proxy, Service, Shape};

use super::{Shop, assert_served};

cases! {
    a_bridge_behind_a_veth_is_served: agent, own_table;
    the_node_is_served_through_a_veth_and_a_bridge: agent;
}

/// kube-proxy cannot serve a pod whose backend is on the same switch, unless netfilter sees it.
fn assert_served_on(lab: &Lab, shop: &Shop) {
    for client in [&*shop.client, &lab.nodes()[0], lab.outside()] {
        assert_served(client, &shop.targets(Service::cluster_ip));
        assert_served(client, &shop.node_ports(lab));
    }
    assert_served(&shop.local, &shop.targets(Service::cluster_ip));
}

fn a_bridge_behind_a_veth_is_served(proxy: Proxy) {
    let lab =
        Lab::builder().shape(Shape::VethGateway).strict_rp_filter().proxy(proxy.clone()).start();
    let shop = Shop::open(&lab);
    assert_served_on(&lab, &shop);
    // Pods then count as clients from outside.
    lab.start_proxies(&proxy.without("--cluster-cidr"));
    assert_served(&shop.client, &shop.targets(Service::cluster_ip));
    assert_served(&shop.client, &shop.node_ports(&lab));
    tests::offload::assert_used(&lab.nodes()[0]);
}

/// The node's own address is behind the veth, and its uplink is a port of the bridge.
fn the_node_is_served_through_a_veth_and_a_bridge(proxy: Proxy) {
    let lab = Lab::builder().no_proxy().start();
    let [a, b] = lab.two_nodes();
    let (ips, router, far) = (a.ips(), lab.router().ips(), b.pod_range());
    a.sysctls(&[("bridge/bridge-nf-call-iptables", "0"), ("bridge/bridge-nf-call-ip6tables", "0")]);
    a.configure(&format!(
        "address flush dev eth0
         link add lan up type bridge mcast_snooping 0
         link add own up type veth peer name own-port
         link set own-port master lan up
         link set eth0 master lan
         address add {}/24 dev own
         address add {}/64 dev own nodad
         route add default via {}
         route replace default via {} dev own
         route add {} via {}
         route replace {} via {} dev own",
        ips.v4,
        ips.v6,
        router.v4,
        router.v6,
        far.v4,
        b.ips().v4,
        far.v6,
        b.ips().v6
    ));
    a.sh("ip -6 route flush dev eth0");
    [lab.router(), lab.outside(), b].iter().for_each(|host| host.configure("neigh flush all"));
    lab.start_proxies(&proxy);
    assert_served_on(&lab, &Shop::open(&lab));
}

mod vm_only {
    use super::*;

    #[test]
    #[ignore = "needs Open vSwitch: run `cargo xtask vm`"]
    fn pods_on_open_vswitch_are_served() {
        let lab = Lab::builder().shape(Shape::OpenVswitch).no_proxy().start();
        let shop = Shop::open(&lab);
        for proxy in [Proxy::agent(), Proxy::own_table()] {
            lab.nodes()[0].start(&proxy);
            assert_served_on(&lab, &shop);
        }
    }
}
