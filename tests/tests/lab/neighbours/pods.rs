//! Pods that can tell a Service's address from a backend's.

use socket2::{Domain, Type};
use tests::{Connection, Family, Lab, PATIENCE, Pod, Proxy, Service, addresses::SERVICE_RANGE};

use super::{assert_served, cluster_ips};

cases! {
    a_pods_own_rules_see_the_services_address: kube_proxy, agent;
    a_pod_that_routes_only_services_is_served_if_they_opt_out: kube_proxy, agent;
    an_mptcp_socket_names_the_service_as_its_peer: kube_proxy, agent;
}

fn start(proxy: Proxy, describe: impl Fn(Service) -> Service) -> (Service, Pod, Lab) {
    let lab = Lab::builder().nodes(1).proxy(proxy).start();
    let server = lab.nodes()[0].pod("server");
    let service = describe(lab.service("server").endpoints([server.endpoint()]));
    lab.apply(&service);
    (service, server, lab)
}

fn a_pods_own_rules_see_the_services_address(proxy: Proxy) {
    let (service, _server, lab) = start(proxy, |service| service);
    let for_both = |rules: &dyn Fn(Family) -> String| {
        format!(
            "{}\n{}",
            rules(Family::V4).replace("TOOL", "iptables"),
            rules(Family::V6).replace("TOOL", "ip6tables")
        )
    };
    // Istio's init container: all TCP goes to a sidecar that has yet to listen, but for one Service.
    let redirect = |tool, exempt: &str| {
        format!(
            "{tool} -t nat -A OUTPUT -p tcp {exempt} -j RETURN
                 {tool} -t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 15001"
        )
    };
    let by_address =
        |family| redirect("TOOL-legacy", &format!("-d {}", service.cluster_ip(family).ip()));
    let by_port = |_| redirect("TOOL-nft", "--dport 80");
    let only_services = format!(
        "nft 'table inet egress {{ chain out {{
            type filter hook output priority 0; policy drop
            ip daddr {} accept; ip6 daddr {} accept; meta l4proto ipv6-icmp accept
        }}; }}'",
        SERVICE_RANGE.v4, SERVICE_RANGE.v6
    );
    let scripts = [for_both(&by_address), for_both(&by_port), only_services];
    let clients = ["by-address", "by-port", "firewalled"].map(|name| lab.nodes()[0].pod(name));
    lab.settle();
    for (client, script) in clients.iter().zip(scripts) {
        client.sh(&script);
        assert_served(client, &cluster_ips(&service));
    }
    tests::offload::assert_used(&lab.nodes()[0]);
}

fn a_pod_that_routes_only_services_is_served_if_they_opt_out(proxy: Proxy) {
    let (service, _server, lab) =
        start(proxy, |it| it.annotation("kube-ebpf-proxy.io/socket-lb", "off"));
    let node = &lab.nodes()[0];
    let client = node.pod("client");
    lab.settle();
    for family in Family::BOTH {
        let (services, gateway) = (SERVICE_RANGE.get(family), node.pod_range().nth(1).get(family));
        client.configure(&format!(
            "route add {services} via {gateway} dev eth0 onlink\nroute del default via {gateway}"
        ));
    }
    assert_served(&client, &cluster_ips(&service));
}

fn an_mptcp_socket_names_the_service_as_its_peer(proxy: Proxy) {
    let (service, _server, lab) = start(proxy, |service| service);
    let node = &lab.nodes()[0];
    let client = node.pod("client");
    lab.settle();
    for (host, (to, _)) in
        [&*client, node].into_iter().flat_map(|it| cluster_ips(&service).map(|to| (it, to)))
    {
        let socket =
            host.raw_socket(Domain::for_address(to), Type::STREAM, socket2::Protocol::MPTCP);
        let mut connection =
            Connection::open(socket.expect("the kernel needs MPTCP"), to, PATIENCE).unwrap();
        assert_eq!(connection.ping().unwrap().backend, "server");
        assert_eq!(connection.socket().peer_addr().unwrap().as_socket(), Some(to));
    }
}
