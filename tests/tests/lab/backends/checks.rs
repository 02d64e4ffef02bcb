//! Active checks on a plain host.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
    thread,
};

use tests::{Daemon, Echo, Family, Host, Lab, Protocol::Tcp, Proxy, Service};

use super::{row, udp::dns_server, wait_for_state};
use crate::commands::assert_row;

const HTTP_PORT: u16 = 9100;

fn checked(service: Service, settings: &[(&str, &str)]) -> Service {
    settings.iter().chain(&[("-interval", "100ms")]).fold(service, |service, (suffix, value)| {
        service.annotation(&format!("kube-ebpf-proxy.io/health-check{suffix}"), value)
    })
}

/// Answers `/healthz`, and any request for `www.test`, with the status that the result holds.
fn serve_http(host: &Host) -> Arc<AtomicU16> {
    let socket = host.bound_socket(Tcp, Family::V4, HTTP_PORT);
    socket.listen(16).unwrap();
    let status = Arc::new(AtomicU16::new(200));
    let shared = Arc::downgrade(&status);
    thread::spawn(move || {
        for mut stream in TcpListener::from(socket).incoming().flatten() {
            let Some(status) = shared.upgrade() else { return };
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let is_known = head.first().is_some_and(|it| it.starts_with("GET /healthz "))
                || head.iter().any(|line| line == "host: www.test");
            let status = if is_known { status.load(Relaxed) } else { 404 };
            let _ = write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: 0\r\n\r\n");
        }
    });
    status
}

#[test]
fn a_backend_that_fails_its_check_is_out_until_it_passes() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let [steady, shaky] = ["steady", "shaky"].map(|name| node.pod(name));
    let service = |name| {
        lab.service(name).algorithm("round-robin").endpoints([steady.endpoint(), shaky.endpoint()])
    };
    let by_tcp = checked(service("by-tcp").target_port(9000), &[("", "tcp")]);
    let by_http = [("", "http"), ("-path", "/healthz"), ("-port", "9100")];
    let by_http = checked(service("by-http").only(Family::V4), &by_http);
    let misspelt = checked(service("misspelt"), &[("", "http"), ("-path", "healthz")]);
    let listen = |pod: &Host| Echo::start_on(pod, pod.name(), &[Tcp], 9000);
    let (_listener, listener) = (listen(&steady), listen(&shaky));
    let [_status, status] = [&steady, &shaky].map(|pod| serve_http(pod));
    lab.apply_all([&by_tcp, &by_http, &misspelt]);
    lab.settle();
    let cases = [(&by_tcp, Family::V6, 9000), (&by_http, Family::V4, 8080)];
    let assert_served_by = |state, expected: [&str; 2]| {
        for (service, family, port) in cases {
            wait_for_state(node, service, shaky.ips().at(family, port), state);
            lab.settle();
            let mut backends =
                [0, 1].map(|_| lab.outside().ask(Tcp, service.cluster_ip(family)).backend);
            backends.sort();
            assert_eq!(backends, expected, "{}", service.name);
        }
    };
    assert_served_by("Ready", ["shaky", "steady"]);

    drop(listener);
    status.store(503, Relaxed);
    assert_served_by("Down", ["steady", "steady"]);
    assert_row(&node.log(), "of Service default/by-http fails its check: GET /healthz: status 503");
    assert_row(&node.inspect("explain by-tcp"), "it fails the Service's health check");
    assert_row(&node.log(), "metadata.annotations.kube-ebpf-proxy.io/health-check-path");
    assert_eq!(row(node, &misspelt, shaky.ips().at(Family::V4, 8080))["state"], "Ready");
    node.start(&Proxy::agent());
    assert_served_by("Down", ["steady", "steady"]);

    let _listener = listen(&shaky);
    status.store(204, Relaxed);
    assert_served_by("Ready", ["shaky", "steady"]);
}

#[test]
fn checks_speak_tls_name_a_host_and_ask_dns() {
    let lab = Lab::builder().nodes(1).start();
    let (node, family) = (&lab.nodes()[0], Family::V4);
    let [server, mute] = ["server", "mute"].map(|name| node.pod(name));
    server.sh(
        "cd /run; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=other \\
         -keyout key.pem -out cert.pem 2>/dev/null",
    );
    let tls = "s_server -www -accept 443 -cert /run/cert.pem -key /run/key.pem";
    let _tls = Daemon::spawn("openssl", server.command("openssl").args(tls.split(' ')));
    let (_dns, _status) = (dns_server(&server), serve_http(&server));
    let cases = [
        ("https", 443, &[("", "https"), ("-host", "www.test")][..], true),
        ("plain", HTTP_PORT, &[("", "https")], false),
        ("host", HTTP_PORT, &[("", "http"), ("-host", "www.test")], true),
        ("no-host", HTTP_PORT, &[("", "http")], false),
        ("dns", 53, &[("", "dns")], true),
        ("name", 53, &[("", "dns"), ("-host", "www.test")], true),
        ("no-name", 53, &[("", "dns"), ("-host", "www.invalid")], false),
    ];
    let services = cases.map(|(name, port, settings, _)| {
        let service = lab.service(name).only(family).target_port(port);
        checked(service.endpoints([server.endpoint(), mute.endpoint()]), settings)
    });
    lab.apply_all(&services);
    lab.settle();
    for (service, (name, port, _, passes)) in services.iter().zip(cases) {
        wait_for_state(node, service, mute.ips().at(family, port), "Down");
        wait_for_state(
            node,
            service,
            server.ips().at(family, port),
            if passes { "Ready" } else { "Down" },
        );
        lab.settle();
        let status = node.cli().args(["has-backend", name]).status().unwrap();
        assert_eq!(status.code(), Some(i32::from(!passes)), "{name}");
    }
    assert_row(&node.log(), "no-name fails its check: www.invalid: Refused");
}
