apiVersion: v2
name: kube-ebpf-proxy
description: A kube-proxy replacement that load-balances Services with eBPF
version: 0.1.0
appVersion: 0.1.0
