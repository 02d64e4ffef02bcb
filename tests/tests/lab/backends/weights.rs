//! Weights, under each algorithm.

use tests::{Family, Host, Lab, Pod, Protocol::Tcp, Service};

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
