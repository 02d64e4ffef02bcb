apiVersion: v2
name: kube-ebpf-proxy
description: A kube-proxy replacement that load-balances Services with eBPF
# The version is that of Cargo.toml, as a test checks.
version: &version 0.2.0
appVersion: *version
