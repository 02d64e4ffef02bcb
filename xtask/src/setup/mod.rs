//! Installs what a command needs and this machine lacks.

mod conda;
pub mod debian;
pub mod foreign;
pub mod toolchain;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;

use self::debian::Method::{self, Install, Unpack};
use crate::{arch::Arch, host};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Need {
    /// Compiling the agent: rust-src and bpf-linker
    Build,
    /// Networks of namespaces, as in the demo
    Lab,
    /// A real API server and kube-proxy
    Cluster,
    /// The integration tests' other tools: a real node, CNI plugins, Helm, firewalls
    Test,
    /// Other kernels under QEMU
    Vm,
    /// The servers that the benchmark measures
    Bench,
    /// The tool that writes a release's bill of materials
    Dist,
}

/// Who needs a program, the program, its Debian package, and how to get that.
const DEBIAN: &[(Need, &str, &str, Method)] = &[
    (Need::Lab, "bpftool", "bpftool", Install),
    (Need::Lab, "ip", "iproute2", Install),
    (Need::Lab, "unshare", "util-linux", Install),
    (Need::Cluster, "conntrack", "conntrack", Install),
    (Need::Cluster, "etcd", "etcd-server", Unpack),
    (Need::Cluster, "iptables", "iptables", Install),
    (Need::Cluster, "nft", "nftables", Install),
    (Need::Cluster, "openssl", "openssl", Install),
    (Need::Test, "/usr/lib/cni/bridge", "containernetworking-plugins", Install),
    (Need::Test, "busybox", "busybox-static", Install),
    (Need::Test, "containerd", "containerd", Unpack),
    (Need::Test, "ctr", "containerd", Unpack),
    (Need::Test, "dnsmasq", "dnsmasq-base", Unpack),
    (Need::Test, "ethtool", "ethtool", Install),
    (Need::Test, "promtool", "prometheus", Unpack),
    (Need::Test, "runc", "runc", Install),
    (Need::Vm, "busybox", "busybox-static", Install),
    (Need::Vm, "ipset", "ipset", Install),
    (Need::Vm, "modprobe", "kmod", Install),
    (Need::Vm, "wg", "wireguard-tools", Install),
    (Need::Bench, "dnsmasq", "dnsmasq-base", Unpack),
    (Need::Bench, "ipvsadm", "ipvsadm", Install),
    (Need::Bench, "nginx", "nginx", Unpack),
    (Need::Bench, "redis-server", "redis-server", Unpack),
];

/// The packages that tests run on a lab's nodes. Each is unpacked into a folder of its own.
const NEIGHBOURS: &[(Need, &str)] = &[
    (Need::Test, "firewalld"),
    (Need::Test, "keepalived"),
    (Need::Test, "ufw"),
    (Need::Vm, "openvswitch-switch"),
];

/// Who needs a program, the program, and its conda-forge package.
const CONDA: &[(Need, &str, &str)] = &[
    (Need::Cluster, "kube-apiserver", "kubernetes-server=1.34.3"),
    (Need::Cluster, "kube-proxy", "kubernetes-node=1.34.3"),
    (Need::Dist, "syft", "syft"),
    (Need::Test, "helm", "kubernetes-helm"),
    (Need::Test, "kube-controller-manager", "kubernetes-server=1.34.3"),
    (Need::Test, "kube-scheduler", "kubernetes-server=1.34.3"),
    (Need::Test, "kubeadm", "kubernetes-node=1.34.3"),
    (Need::Test, "kubectl", "kubernetes-client=1.34.3"),
    (Need::Test, "kubelet", "kubernetes-node=1.34.3"),
];

pub fn run(needs: &[Need]) -> Result<()> {
    ensure(if needs.is_empty() { Need::value_variants() } else { needs })?;
    eprintln!("Everything is installed. Downloads are kept in {}", host::cache("").display());
    Ok(())
}

/// Images and guests get busybox without any library.
fn is_usable(program: &str) -> bool {
    host::find(program).is_some_and(|path| {
        program != "busybox" || host::libraries(&path).is_ok_and(|needed| needed.is_empty())
    })
}

pub fn ensure(needs: &[Need]) -> Result<()> {
    let lacks = |need, program| needs.contains(need) && !is_usable(program);
    if needs.contains(&Need::Build) {
        toolchain::ensure()?;
    }
    if needs.contains(&Need::Vm) {
        qemu(Arch::of_host())?;
    }
    for method in [Install, Unpack] {
        let missing = DEBIAN.iter().filter(|tool| tool.3 == method && lacks(&tool.0, tool.1));
        if let Some(packages) = distinct(missing.map(|tool| tool.2)) {
            debian::get(&packages, method)?;
        }
    }
    for (_, package) in NEIGHBOURS.iter().filter(|(need, _)| needs.contains(need)) {
        debian::unpack_apart(package, &host::cache("neighbours").join(package))?;
    }
    let missing = CONDA.iter().filter(|tool| lacks(&tool.0, tool.1));
    if let Some(packages) = distinct(missing.map(|tool| tool.2)) {
        conda::install(&host::cache("kubernetes"), &packages)?;
    }
    Ok(())
}

/// The emulator of a processor.
pub fn qemu(arch: Arch) -> Result<PathBuf> {
    let program = format!("qemu-system-{}", arch.machine());
    if host::find(&program).is_none() {
        debian::get(
            &[if arch == Arch::Arm64 { "qemu-system-arm" } else { "qemu-system-x86" }],
            Unpack,
        )?;
    }
    host::find(&program).context("QEMU is missing")
}

/// Each package once, if there are any.
fn distinct<'a>(packages: impl Iterator<Item = &'a str>) -> Option<Vec<&'a str>> {
    let mut packages: Vec<_> = packages.collect();
    packages.sort_unstable();
    packages.dedup();
    (!packages.is_empty()).then_some(packages)
}
