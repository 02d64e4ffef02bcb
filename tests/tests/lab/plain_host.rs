//! A host without Kubernetes: its manifests, its signals, its service manager and its guide.

use std::{fs, os::unix::net::UnixDatagram, process::Command};

use nix::sys::signal::Signal;
use tests::{
    Daemon, Family, Host, Lab, MANIFESTS, PATIENCE, Protocol::Tcp, Proxy, Software, agent_binary,
    wait_until,
};

use crate::{
    commands::assert_row,
    manual::{PLAIN_HOST, add_programs, script},
};

const EXAMPLE: &str = include_str!("../../../examples/web.yaml");

/// Returns whether it passed, and all that it printed.
fn validate(text: &str) -> (bool, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(agent_binary(), folder.path().join(".agent")).unwrap();
    fs::write(folder.path().join("web.yaml"), text).unwrap();
    let script = "chmod -R a+rX .; exec setpriv --reuid=65534 --regid=65534 --clear-groups ./.agent validate .";
    let output = Command::new("sh").args(["-ec", script]).current_dir(&folder).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn validate_needs_no_root_and_names_each_fault() {
    assert_eq!(
        validate(EXAMPLE),
        (true, "Valid. Files: 1, Services: 1, EndpointSlices: 1\n".into())
    );
    for (old, new, passes, part) in [
        ("port: 80\n", "port: eighty\n", false, "expected a port number"),
        ("kind: Service", "kind: [Service", false, "web.yaml:"),
        (
            "service-name: web",
            "service-name: wbe",
            true,
            "Service default/wbe, which does not exist",
        ),
        (
            "http\n    port: 8080",
            "other\n    port: 8080",
            true,
            "port \"other\", which Service default/web lacks",
        ),
    ] {
        assert!(EXAMPLE.contains(old), "{old}");
        let (passed, said) = validate(&EXAMPLE.replace(old, new));
        assert!(passed == passes && said.contains(part), "{new}: {said}");
    }
}

#[test]
fn the_agent_tells_systemd_reloads_on_sighup_and_warns() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    lab.delete_object(&node.object());
    node.sysctls(&[("ipv4/ip_forward", "0")]);
    let stray = EXAMPLE.replace("service-name: web", "service-name: wbe");
    node.write(&format!("{MANIFESTS}/web.yaml"), format!("{stray}---\nkind: Other\n"));
    let systemd = UnixDatagram::bind(node.path("/run/notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    node.spawn(
        &Proxy::agent().env("NOTIFY_SOCKET", "/run/notify").env("KUBE_EBPF_PROXY_SOKET_LB", "off"),
    );

    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
    assert_eq!(node.health("/readyz").unwrap().status, 200);
    for part in
        ["IPv4 forwarding is off", "Service default/wbe", "did you mean KUBE_EBPF_PROXY_SOCKET_LB?"]
    {
        wait_until(&format!("the log to say {part:?}"), || node.log().contains(part));
    }
    let readings = || node.log().matches("skipping the kinds").count();
    let before = readings();
    node.with_daemon(|agent| agent.signal(Signal::SIGHUP));
    wait_until("the file to be read again", || readings() > before);
    assert!(node.proxy_is_running());
}

#[test]
fn strict_validation_fails_on_a_misspelt_annotation() {
    let typo =
        "  name: web\n  annotations: {kube-ebpf-proxy.io/nodeport-source-range: 10.0.0.0/8}\n";
    for (text, flags, passes) in [
        (EXAMPLE.into(), &["--strict"][..], true),
        (EXAMPLE.replacen("  name: web\n", typo, 1), &[], true),
        (EXAMPLE.replacen("  name: web\n", typo, 1), &["--strict"], false),
    ] {
        let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
        fs::write(&file, &text).unwrap();
        let output = Command::new(agent_binary())
            .arg("validate")
            .args(flags)
            .arg(file.path())
            .output()
            .unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(
            (output.status.success(), said.contains("did you mean")),
            (passes, text != EXAMPLE),
            "{said}"
        );
    }
}

#[test]
fn two_balancers_share_an_address_drain_a_server_and_fail_over() {
    let lab = Lab::builder().nodes(4).no_proxy().start();
    let (balancers, servers) = lab.nodes().split_at(2);
    let run = |host: &Host, script: &str| host.sh(&format!("unset http_proxy\n{script}"));
    let spawn = |host: &Host, line: &str| {
        Daemon::spawn(line, host.command("sh").args(["-c", &format!("exec {line}")]))
    };
    let mut daemons = Vec::new();
    for server in servers {
        add_programs(server, &["busybox"]);
        server.write("/run/www/index.html", format!("{}\n", server.name()));
        daemons.push(spawn(server, "busybox httpd -f -p 8000 -h /run/www"));
    }
    for balancer in balancers {
        Software::Keepalived.install_on(balancer);
        balancer.sh(&format!("install {} /usr/local/bin/proxy-agent", agent_binary().display()));
        assert_row(&run(balancer, script(PLAIN_HOST, "kind: Service")), "Valid.");
        // The size of the conntrack table is the machine's, not the node's.
        let flags = "--cgroup-root=/sys/fs/cgroup --conntrack-max-per-core=0 --oom-score-adj=0";
        daemons.push(spawn(
            balancer,
            &format!("proxy-agent --manifests=/etc/kube-ebpf-proxy {flags}"),
        ));
        run(balancer, script(PLAIN_HOST, "vrrp_instance"));
        daemons.push(spawn(balancer, "keepalived --dont-fork --log-console --no-syslog --vrrp"));
    }
    add_programs(lab.outside(), &["busybox"]);
    let holds = |host: &Host| host.sh("ip address").contains("198.18.0.200");
    let answers = || run(lab.outside(), script(PLAIN_HOST, "wget"));
    let is_live = |host: &Host| {
        host.command("proxy-agent").args(["has-backend", "web"]).output().unwrap().status.success()
    };
    wait_until("one balancer to hold the address", || {
        balancers.iter().all(|it| is_live(it))
            && balancers.iter().filter(|it| holds(it)).count() == 1
    });
    let first = usize::from(holds(&balancers[1]));
    let (active, spare) = (&balancers[first], &balancers[1 - first]);
    wait_until("both servers to answer", || answers().lines().count() == 2);

    let to = "198.18.0.200:80".parse::<std::net::SocketAddr>().unwrap();
    let open = [0; 2].map(|_| {
        let socket = lab.outside().socket(Tcp, Family::V4);
        socket.connect(&to.into()).map(|()| socket).unwrap()
    });
    balancers.iter().for_each(|it| _ = run(it, script(PLAIN_HOST, "sed -i")));
    let shows = |row: &str| {
        let table = run(active, script(PLAIN_HOST, "--backends"));
        table.split_whitespace().collect::<Vec<_>>().join(" ").contains(row)
    };
    wait_until("the server to drain", || shows("198.18.0.13:8000 Ready remote false 0 1"));
    assert_eq!(answers().trim(), "40 node-d");
    drop(open);
    wait_until("its connection to end", || shows("198.18.0.13:8000 Ready remote false 0 0"));

    run(active, script(PLAIN_HOST, "route add"));
    wait_until("the address to move", || holds(spare) && !holds(active));
    wait_until("the spare to serve", || answers().trim() == "40 node-d");
    run(active, script(PLAIN_HOST, "route del"));
    wait_until("the first to be able to serve again", || is_live(active));
}

#[test]
fn direct_return_needs_no_pod_range_and_spares_the_hosts_containers() {
    let lab = Lab::builder().proxy(Proxy::agent().without("--cluster-cidr")).start();
    let [a, b] = lab.two_nodes();
    let (container, server) = (a.pod("container"), b.pod("server"));
    let web = lab.service("web").with_node_port().direct_return().endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();
    for family in Family::BOTH {
        let to = web.node_port(a.ip(family));
        wait_until("direct return", || {
            lab.outside().ask(Tcp, to).source.ip() == lab.outside().ip(family)
        });
        assert!(a.owns(container.ask(Tcp, to).source.ip()));
    }
}
