//! Kernels that withhold something from BPF programs. The conntrack engine needs none of it.

use std::{fs, path::Path};

use serde_json::Value;
use tests::{Lab, Node, Proxy, Service};

use crate::neighbours::{Shop, assert_served};

const BTF: &str = "/sys/kernel/btf";

#[test]
fn a_kernel_without_btf_is_served() {
    assert_conntrack_serves(|node| _ = node.sh(&format!("mount -t tmpfs no-btf {BTF}")));
}

/// The agent finds the kfunc's name on a function that no program may call.
#[test]
fn a_kernel_whose_verifier_refuses_a_kfunc_is_served() {
    assert_conntrack_serves(|node| swap_names(node, ["bpf_skb_ct_lookup", "nf_conntrack_free"]));
}

mod vm_only {
    /// `cargo xtask vm` locks the guest down before a test whose name ends like this one's.
    #[test]
    #[ignore = "needs a kernel in lockdown: run `cargo xtask vm lockdown`"]
    fn a_kernel_is_served_under_lockdown() {
        super::assert_conntrack_serves(|node| {
            let modes = node.sh("mount -t securityfs security /sys/kernel/security
                 cat /sys/kernel/security/lockdown");
            assert!(modes.contains("[confidentiality]"), "the kernel's lockdown is {modes}");
        });
    }
}

/// Starts the agent with its default flags after `prepare`, and tries every kind of client.
fn assert_conntrack_serves(prepare: impl FnOnce(&Node)) {
    let lab = Lab::builder().no_proxy().start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    prepare(node);
    node.start(&Proxy::agent());
    lab.settle();

    let targets = [shop.targets(Service::cluster_ip), shop.node_ports(&lab)].concat();
    for client in [&*shop.client, node, lab.outside()] {
        assert_served(client, &targets);
    }
    let status: Value = serde_json::from_str(&node.inspect("status -o json")).unwrap();
    assert_eq!(status["engine"], "conntrack");
    let outsider = lab.outside().ips().v4;
    let translated = node.sh(&format!("conntrack -L --dst-nat --orig-src {outsider}"));
    assert!(!translated.is_empty(), "conntrack has translated nothing from outside");
}

/// Gives the node its own copy of conntrack's BTF, with two names of one length exchanged.
fn swap_names(node: &Node, names: [&str; 2]) {
    let module = Path::new(BTF).join("nf_conntrack");
    let file = if module.exists() { module } else { module.with_file_name("vmlinux") };
    let mut types = fs::read(&file).unwrap();
    let strings = names.map(|name| format!("\0{name}\0").into_bytes());
    let places = strings.each_ref().map(|string| {
        let place = types.windows(string.len()).position(|it| it == string);
        place.unwrap_or_else(|| panic!("{} lacks one of {names:?}", file.display()))
    });
    for (place, other) in places.into_iter().zip(strings.iter().rev()) {
        types[place..][..other.len()].copy_from_slice(other);
    }
    node.write("/run/btf", types);
    node.sh(&format!("mount --bind /run/btf {}", file.display()));
}
