//! `trace`.

use std::{
    io::{BufRead, BufReader, Lines, Read},
    net::UdpSocket,
    process::{Child, ChildStderr, ChildStdout, Stdio},
};

use serde_json::{Value, json};
use tests::{Daemon, Family, Host, Lab, Node, PATIENCE, Protocol, eventually, wait_until};

use super::{assert_fields, assert_row, json};

fn listen(node: &Node, arguments: &str) -> Daemon {
    let trace = Daemon::spawn("trace", node.cli().arg("trace").args(arguments.split(' ')));
    wait_until("the trace to listen", || trace.log().contains("Listening"));
    trace
}

#[test]
fn trace_shows_choices_and_drops_on_the_path_that_explain_names() {
    let lab = Lab::builder().nodes(1).start();
    let node = &lab.nodes()[0];
    let (client, server) = (node.pod("client"), node.pod("server"));
    let web = lab.service("web").exposed().endpoints([server.endpoint()]);
    let sticky = lab.service("sticky").exposed().affinity(60).endpoints([server.endpoint()]);
    let empty = lab.service("empty").exposed();
    lab.apply_all([&web, &sticky, &empty]);
    lab.settle();
    node.stop();

    let mut beside = listen(node, "--drops");
    let mut trace = listen(node, "-a :80 -o json");
    let frontends = [
        web.cluster_ip(Family::V4),
        web.external_ip(Family::V6),
        sticky.cluster_ip(Family::V6),
        empty.cluster_ip(Family::V4),
    ];
    let (hosts, mut events): ([&Host; 3], _) = ([&client, node, lab.outside()], 0);
    for (host, to) in hosts.into_iter().flat_map(|host| frontends.map(|to| (host, to))) {
        for protocol in ["tcp", "udp", "udp --unconnected"] {
            let from = host.ip(Family::of(to.ip()));
            let said = json(node, &format!("explain {to} --from {from} -p {protocol}"));
            match protocol {
                "tcp" => host.probe(Protocol::Tcp, to, PATIENCE),
                "udp" => host.probe(Protocol::Udp, to, PATIENCE),
                _ => host.probe_unconnected(to, PATIENCE),
            };
            let event: Value = eventually("an event", || {
                let log = trace.log();
                let mut lines = log.lines().filter(|line| line.starts_with('{'));
                serde_json::from_str(lines.nth(events).unwrap_or_default())
            });
            events += 1;
            let fields = "time path service protocol client frontend backend pod masquerade dropReason \
                          engine outcome handshakeMicroseconds";
            assert_fields(&event, fields);
            if protocol == "tcp" && said["verdict"] == "Forwarded" {
                assert!(event["outcome"] == "answered" && event["client"].is_string(), "{event}");
            }
            let seen = ["service", "frontend", "path", "backend", "dropReason", "engine"]
                .map(|it| &event[it]);
            let (path, backend) = (&said["path"], &said["backends"][0]["address"]);
            let expected = [
                &said["service"],
                &json!(to),
                path,
                backend,
                &said["dropReason"],
                &said["backends"][0]["engine"],
            ];
            assert_eq!(seen, expected, "{protocol} from {} to {to}", host.name());
        }
    }
    // Not SIGINT, which a shell's background jobs and their children ignore.
    trace.end(nix::sys::signal::Signal::SIGTERM);
    wait_until("the other trace to show each drop", || beside.log().matches("drop: ").count() == 9);
    beside.end(nix::sys::signal::Signal::SIGTERM);
    assert!(listen(node, "--timeout 1ms").wait().success());

    let mut trace = listen(node, "--drops --count 1");
    let refused = empty.external_ip(Family::V4);
    client.ask(Protocol::Tcp, web.cluster_ip(Family::V4));
    lab.outside().probe(Protocol::Tcp, refused, PATIENCE);
    assert!(trace.wait().success());
    assert_row(&trace.log(), &format!("{refused}/TCP drop: no_endpoints"));

    let flood = UdpSocket::from(client.socket(Protocol::Udp, Family::V4));
    let mut blocked = Blocked::listen(node);
    // More than the ring and the pipe hold together.
    let sent = (0..10_000).filter(|_| flood.send_to(b"x", refused).is_ok()).count();
    assert!(blocked.lost() < sent);
    node.start(&tests::Proxy::agent());
    assert!(tests::faults::inspect::metric(node, "kube_ebpf_proxy_trace_events_lost_total") > 0);
}

/// A trace whose output nobody reads.
struct Blocked {
    child: Child,
    output: Option<ChildStdout>,
    messages: Lines<BufReader<ChildStderr>>,
}

impl Blocked {
    fn listen(node: &Node) -> Self {
        let mut command = node.cli();
        command.args(["trace", "--count=4000"]).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut messages = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(messages.any(|line| line.unwrap().starts_with("Listening")));
        Self { output: child.stdout.take(), child, messages }
    }

    /// Lets it run to its end, and returns the first loss that it reports.
    fn lost(&mut self) -> usize {
        self.output.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
        assert!(self.child.wait().unwrap().success());
        let message = self.messages.next().expect("a report of lost events").unwrap();
        message.strip_prefix("Lost ").unwrap().split(' ').next().unwrap().parse().unwrap()
    }
}
