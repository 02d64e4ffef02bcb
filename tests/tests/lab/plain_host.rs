//! A host without Kubernetes: its manifests, its signals and its service manager.

use std::{fs, os::unix::net::UnixDatagram, process::Command};

use nix::sys::signal::Signal;
use tests::{Lab, MANIFESTS, PATIENCE, Proxy, agent_binary, wait_until};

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
