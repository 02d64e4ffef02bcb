//! Weights under each algorithm, draining, and slow start.

use tests::{
    Family, Host, Lab, Pod,
    Protocol::{Tcp, Udp},
    Service,
    held::{Held, assert_unchanged},
    wait_until,
};

use super::{column, each_path};
use crate::commands::assert_row;

const FLOWS: usize = 400;

/// The backend called `heavy` must get three quarters, to within six standard deviations.
#[track_caller]
fn assert_weighted(client: &Host, service: &Service, family: Family) {
    let answers = (0..FLOWS).map(|_| client.ask(Tcp, service.cluster_ip(family)));
    let heavy = answers.filter(|it| it.backend == "heavy").count();
    let margin = if service.name == "round-robin" { 0 } else { 52 };
    assert!(heavy.abs_diff(FLOWS * 3 / 4) <= margin, "{}: {heavy} of {FLOWS}", service.name);
}

#[test]
fn each_algorithm_honours_a_services_weights_and_a_slices() {
    let lab = Lab::builder().nodes(1).api_server().start();
    let node = &lab.nodes()[0];
    let (client, pods) = (node.pod("client"), ["heavy", "light"].map(|name| node.pod(name)));
    let service = |name| lab.service(name).endpoints(pods.each_ref().map(Pod::endpoint));
    let weights = pods[0].ips().both().map(|ip| format!("{ip}=3")).join(", ");
    let by_service = ["random", "round-robin", "maglev"].map(|name| {
        service(name).algorithm(name).annotation("kube-ebpf-proxy.io/weights", &weights)
    });
    let misspelt = service("misspelt").annotation("kube-ebpf-proxy.io/weights", "heavy=3");
    lab.apply_all(by_service.iter().chain([&misspelt]));
    let by_slice = Service { slices: 2, ..service("by-slice") };
    for mut object in by_slice.objects() {
        if object["metadata"]["name"].as_str().unwrap().ends_with("-0") {
            object["metadata"]["annotations"]["kube-ebpf-proxy.io/weight"] = "3".into();
        }
        lab.apply_object(&object);
    }
    lab.settle();

    for service in by_service.iter().chain([&by_slice]) {
        assert_weighted(&client, service, Family::V4);
        assert_weighted(lab.outside(), service, Family::V6);
    }
    assert_row(&node.log(), "metadata.annotations.kube-ebpf-proxy.io/weights");
    client.ask(Tcp, misspelt.cluster_ip(Family::V4));
}

#[test]
fn weight_zero_drains_and_a_new_backend_starts_slowly() {
    each_path(|lab, proxy| {
        let [a, b] = lab.two_nodes();
        let (client, [old, new]) = (a.pod("client"), ["old", "new"].map(|name| b.pod(name)));
        let service = |name, key: &str, value: &str| {
            let service = lab.service(name).only(Family::V4).algorithm("round-robin");
            service
                .annotation(&format!("kube-ebpf-proxy.io/{key}"), value)
                .endpoints([old.endpoint()])
        };
        let mut services = [
            service("drained", "weights", &format!("{}=0", old.ip(Family::V4))),
            service("slow", "slow-start", "1h"),
            service("quick", "slow-start", "9s"),
        ];
        lab.apply_all(&services);
        lab.settle();
        let to = services[0].cluster_ip(Family::V4);
        let clients: [&Host; 3] = [&client, lab.outside(), a];
        // Alone, a backend of weight 0 still serves.
        let mut held = Vec::from_iter(clients.iter().flat_map(|it| Held::each_transport(it, to)));

        services.iter_mut().for_each(|service| service.endpoints.push(new.endpoint()));
        lab.apply_all(&services);
        lab.settle();
        let [drained, slow, quick] = &services;
        let weights = |service| column(a, service, Family::V4, "weight");
        for (host, protocol) in clients.iter().flat_map(|host| [(host, Tcp), (host, Udp)]) {
            assert!((0..4).all(|_| host.ask(protocol, to).backend == "new"));
        }
        assert_unchanged(&mut held, "while the backend drains");
        assert_eq!(weights(drained), [0., 1.]);
        assert_row(&a.inspect("explain drained"), "its weight is 0");

        wait_until("the share to rise", || weights(quick)[1] >= 0.4);
        a.start(proxy);
        assert!(weights(quick)[1] >= 0.4);
        assert_eq!(weights(slow), [1., 0.1]);
        for host in clients {
            let answers = (0..22).map(|_| host.ask(Tcp, slow.cluster_ip(Family::V4)));
            assert_eq!(answers.filter(|it| it.backend == "new").count(), 2, "{}", host.name());
        }
        wait_until("the full share", || weights(quick) == [1., 1.]);
    });
}
