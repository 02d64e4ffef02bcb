//! `--fast-path`.

use tests::{
    Family, Lab, Protocol, Proxy, Shape,
    scenarios::{Setting, Table},
};

fn fast() -> Proxy {
    Proxy::agent().flag("--fast-path")
}

#[test]
fn the_table_holds_on_routed_pods() {
    let lab = Lab::builder().strict_rp_filter().two_uplinks().offloads_off().proxy(fast());
    Table::new(&lab.start()).check(&[Setting::Default]);
}

#[test]
fn the_table_holds_on_an_overlay() {
    let lab = Lab::builder().shape(Shape::Overlay).proxy(fast().flag("--socket-lb=off"));
    Table::new(&lab.start()).check(&[Setting::Default]);
}

#[test]
fn both_directions_bypass_netfilter() {
    let lab = Lab::builder().proxy(fast()).start();
    let [a, b] = lab.two_nodes();
    let pods = [a.pod("local"), b.pod("remote")];
    let service =
        |pod: &tests::Pod| lab.service(pod.name()).with_node_port().endpoints([pod.endpoint()]);
    let services = [service(&pods[0]).external_local(), service(&pods[1])];
    lab.apply_all(&services);
    lab.settle();
    a.sh("iptables -w -P FORWARD DROP; ip6tables -w -P FORWARD DROP; ip neigh flush all");
    for (service, family) in services.iter().flat_map(|it| Family::BOTH.map(|f| (it, f))) {
        let to = service.node_port(a.ip(family));
        assert_eq!(lab.outside().ask(Protocol::Udp, to).backend, service.name);
        lab.outside().connect(Protocol::Tcp, to).unwrap().exchange(&[7; 30_000]).unwrap();
    }
}
