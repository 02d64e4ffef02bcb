# For `promtool test rules`. Each instance has one fate from the fifth minute on.
rule_files: [../../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="well"}', values: 1x30}
      - {series: 'kube_ebpf_proxy_problems{instance="well",work="watch"}', values: 0x30}
      - {series: 'kubeproxy_sync_proxy_rules_service_changes_total{instance="well"}', values: 0x30}
      - {series: 'up{instance="cut-off"}', values: 1x30}
      - {series: 'kube_ebpf_proxy_problems{instance="cut-off",work="watch"}', values: 0x4 1x25}
      - {series: 'kubeproxy_sync_proxy_rules_service_changes_total{instance="cut-off"}', values: 0x30}
      - {series: 'up{instance="crashed"}', values: 1x4 0x25}
      - {series: 'kube_ebpf_proxy_problems{instance="crashed",work="watch"}', values: 0x4 stale}
      - {series: 'kubeproxy_sync_proxy_rules_service_changes_total{instance="crashed"}', values: 0x4 stale}
      - {series: 'up{instance="deleted"}', values: 1x4 stale}
      - {series: 'kube_ebpf_proxy_problems{instance="deleted",work="watch"}', values: 0x4 stale}
      - {series: 'kubeproxy_sync_proxy_rules_service_changes_total{instance="deleted"}', values: 0x4 stale}
      - {series: 'up{instance="moved-back"}', values: 1x30}
      - {series: 'kube_ebpf_proxy_problems{instance="moved-back",work="watch"}', values: 0x4 stale}
      - {series: 'kubeproxy_sync_proxy_rules_service_changes_total{instance="moved-back"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KubeEbpfProxyProblems",instance="cut-off"}', value: 1}
          - {labels: '{alertname="KubeEbpfProxyAgentDown",instance="crashed"}', value: 1}
          - {labels: '{alertname="KubeEbpfProxyAgentMissing",instance="deleted"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'kube_ebpf_proxy_backend_failing{instance="a",service_name="web",backend="10.1.1.7:80"}', values: 1x30}
      - {series: 'kube_ebpf_proxy_backend_failing{instance="b",service_name="web",backend="10.1.1.7:80"}', values: 1x30}
      - {series: 'kube_ebpf_proxy_backend_failing{instance="a",service_name="web",backend="10.1.1.8:80"}', values: 1x3 stale}
      - {series: 'kube_ebpf_proxy_backend_ejected{instance="a",service_name="web",backend="10.1.1.9:80"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname, backend) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KubeEbpfProxyBackendFailing",backend="10.1.1.7:80"}', value: 1}
          - {labels: '{alertname="KubeEbpfProxyBackendEjected",backend="10.1.1.9:80"}', value: 1}
