//! The flow table and the masquerade, when the node or the agent changes under them.

mod expiry;
mod restarts;
mod vm_only;

use std::time::Duration;

use tests::{
    Connection, Family, Lab,
    Protocol::Udp,
    Proxy, Shape,
    addresses::LAN,
    eventually,
    faults::inspect::capacity,
    flows,
    held::Held,
    stress::{Pattern, Stress, flood, sink},
    wait_until,
};

const TUPLES: u64 = 2 * 524_288;

#[test]
fn the_flow_table_has_its_full_size_for_traffic_that_skips_conntrack() {
    let lab = Lab::builder().no_proxy().start();
    let [a, b] = lab.two_nodes();
    a.start(&Proxy::agent().flag("--fast-path"));
    b.start(&Proxy::agent());
    assert_eq!([a, b].map(|node| capacity(node, "flows")), [TUPLES, TUPLES / 8]);

    let direct = lab.service("direct").exposed().direct_return();
    lab.apply(&direct.endpoints([b.pod("server").endpoint()]));
    wait_until("the table to grow", || capacity(b, "flows") == TUPLES);
}

#[test]
fn the_flow_table_starts_small_beside_conntrack_and_grows_before_it_is_full() {
    let proxy = Proxy::agent().flag("--conntrack-udp-timeout=1h");
    let lab = Lab::builder().nodes(1).shape(Shape::Bridge).no_proxy().start();
    let node = &lab.nodes()[0];
    // The agent's table then takes the flows between two pods of the bridge.
    node.sysctls(&[("bridge/bridge-nf-call-iptables", "0")]);
    node.start(&proxy);
    let (client, server) = (node.pod("client"), node.pod("server"));
    let (sink, web) = (sink(&lab), lab.service("web"));
    let [sink, web] = [sink, web].map(|service| service.endpoints([server.endpoint()]));
    lab.apply_all([&sink, &web]);
    lab.settle();
    assert_eq!(capacity(node, "flows"), TUPLES / 8);

    let mut held = Held::connected(&client, Udp, web.cluster_ip(Family::V4));
    flood(&client, &sink, 20_000);
    wait_until("the table to grow", || capacity(node, "flows") == TUPLES);
    node.start(&proxy);
    assert_eq!(capacity(node, "flows"), TUPLES);
    held.check().unwrap();
    assert_eq!(flows::drops(node, "flow_table_full"), 0);
}

#[test]
fn a_busy_udp_flow_follows_the_nodes_address_with_the_agent() {
    for proxy in [Proxy::agent(), Proxy::own_table()] {
        a_busy_udp_flow_follows_the_nodes_address(proxy);
    }
}

#[test]
fn a_busy_udp_flow_follows_the_nodes_address_with_kube_proxy() {
    a_busy_udp_flow_follows_the_nodes_address(Proxy::oracle());
}

fn a_busy_udp_flow_follows_the_nodes_address(proxy: Proxy) {
    /// Far less than a flow takes to expire.
    const RESEND: Duration = Duration::from_millis(200);
    // The clients dial the second uplink, whose address stays.
    let lab = Lab::builder().two_uplinks().proxy(proxy).start();
    let [a, b] = lab.two_nodes();
    let (pod, server) = (a.pod("client"), b.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();
    // Otherwise the new IPv4 address would go with the old one.
    a.sysctls(&[("ipv4/conf/eth0/promote_secondaries", "1")]);

    for family in Family::BOTH {
        let to = web.node_port(a.outer_ips().get(family));
        let mut flows = [lab.outside(), &pod]
            .map(|client| Connection::open(client.socket(Udp, family), to, RESEND).unwrap());
        let mut wait_for_source = |source, meanwhile: &dyn Fn()| {
            eventually(&format!("the flows to be masqueraded as {source}"), || {
                meanwhile();
                for answer in flows.each_mut().map(Connection::ping) {
                    anyhow::ensure!(answer?.source.ip() == source, "the backend sees another");
                }
                Ok(())
            });
        };
        wait_for_source(a.ip(family), &|| ());
        let [old, new] = [11, 21].map(|place| LAN.interface(place).get(family));
        a.configure(&format!("address add {new} dev eth0\naddress delete {old} dev eth0"));
        wait_for_source(new.addr(), &|| {
            // Netfilter's masquerade misses the event while other labs' devices go by the dozen.
            if a.proxy().is_some_and(|proxy| !proxy.is_agent()) {
                a.configure(&format!("address add {old} dev eth0\naddress delete {old} dev eth0"));
            }
        });
    }
}

/// Nothing has passed between the nodes yet, so the datagram must wait for neighbour discovery.
#[test]
fn the_nodes_first_datagram_to_another_node_arrives() {
    let lab = Lab::builder().start();
    let [a, b] = lab.two_nodes();
    let server = b.pod("server");
    let web = lab.service("web").endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();
    for family in Family::BOTH {
        // This panics unless its one datagram is answered.
        Held::connected(a, Udp, web.cluster_ip(family));
    }
}

/// The backend answers the SYN with a challenge ACK, and the client's reset must reach it.
#[test]
fn a_port_in_time_wait_is_reused_when_there_is_no_other() {
    let (pattern, ports) = (Pattern::ShortConnections, Some(250));
    let tally = Stress { pattern, count: 1500, rate: 300, ports }.on_own_table(Shape::Routed);
    assert_eq!(tally.failed(), 0, "{tally:?}");
}
