# Prometheus alert rules. Name this file under `rule_files`, or make it the `spec` of a PrometheusRule.
groups:
  - name: kube-ebpf-proxy
    rules:
      - alert: KubeEbpfProxyAgentDown
        expr: up == 0 and on (instance) max_over_time(kube_ebpf_proxy_problems[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer"
          description: The node serves the Services that it last knew. See the pod's status and log.

      - alert: KubeEbpfProxyAgentMissing
        # A deleted pod is no target, so it has no `up`. The last line spares nodes with kube-proxy.
        expr: >-
          count by (instance) (max_over_time(kube_ebpf_proxy_problems[1h]))
          unless on (instance) up == 0
          unless on (instance) kubeproxy_sync_proxy_rules_service_changes_total
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} had an agent, and now has no proxy"
          description: Unless the node is gone, bring the agent back or run `proxy-agent migrate --back`.

      - alert: KubeEbpfProxyProblems
        expr: kube_ebpf_proxy_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} has a problem with: {{ $labels.work }}"
          description: Traffic follows the last known state. /readyz has the cause.

      - alert: KubeEbpfProxySyncStale
        # kube-proxy has the first metric too, so the second picks this proxy's nodes.
        expr: >-
          time() - max by (instance) (kubeproxy_sync_proxy_rules_last_timestamp_seconds) > 600
          and on (instance) kube_ebpf_proxy_services_waiting
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not synced for 10 minutes"
          description: Traffic follows the last known state. See the agent's log and /readyz.

      - alert: KubeEbpfProxyServicesWaiting
        expr: kube_ebpf_proxy_services_waiting > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} Services are out of date on {{ $labels.instance }}"
          description: The agent's log names them. If a map is full, raise --max-frontends or --max-endpoints.

      - alert: KubeEbpfProxyMapNearlyFull
        expr: kube_ebpf_proxy_map_entries / kube_ebpf_proxy_map_max_entries > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The map {{ $labels.map }} is {{ $value | humanizePercentage }} full on {{ $labels.instance }}"
          description: Raise --max-flows, --max-frontends or --max-endpoints, or for conntrack the setting conntrack.maxPerCore.

      - alert: KubeEbpfProxyFlowTableFull
        expr: increase(kube_ebpf_proxy_drops_total{reason="flow_table_full"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} drops new connections: its flow table is full"
          description: Raise --max-flows. `proxy-agent flows` shows what fills the table.

      - alert: KubeEbpfProxyConntrackFull
        expr: increase(kube_ebpf_proxy_drops_total{reason="conntrack_full"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} drops new connections: conntrack's table is full"
          description: Raise conntrack.maxPerCore or conntrack.min. `conntrack -L` shows what fills the table.

      - alert: KubeEbpfProxyOutOfMemory
        expr: increase(kube_ebpf_proxy_drops_total{reason="out_of_memory"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} drops new connections: the kernel has no memory for their flows"
          description: Raise the agent's memory limit, or free memory on the node.

      - alert: KubeEbpfProxySourcePortsScarce
        expr: >-
          rate(kube_ebpf_proxy_source_port_collisions_total[5m])
          > 2 * rate(kube_ebpf_proxy_source_ports_allocated_total[5m]) + 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most source ports that {{ $labels.instance }} tries are taken"
          description: Widen --snat-port-range, or add backends.

      - alert: KubeEbpfProxySourcePortsExhausted
        expr: increase(kube_ebpf_proxy_drops_total{reason="source_ports_exhausted"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} drops new connections: no source port is free"
          description: Widen --snat-port-range, or add backends. `proxy-agent trace --drops` names the Service.

      - alert: KubeEbpfProxyRewritesFailing
        expr: rate(kube_ebpf_proxy_drops_total{reason="rewrite_failed"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The kernel of {{ $labels.instance }} fails to change packets"
          description: Check the node's memory.

      - alert: KubeEbpfProxyNoLocalEndpoints
        expr: rate(kube_ebpf_proxy_drops_total{reason="no_local_endpoints"}[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets traffic for a Local Service that has no endpoint there"
          description: "`proxy-agent trace --drops` names the Service. Its load balancer should use the health-check port."

      - alert: KubeEbpfProxyBackendFailing
        expr: count by (service_namespace, service_name, backend) (kube_ebpf_proxy_backend_failing)
        # Longer than a backend counts as failing after its last failure.
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} of {{ $labels.service_namespace }}/{{ $labels.service_name }} fails the connections or UDP flows of {{ $value }} nodes"
          description: "`kubectl ebpf-proxy backends --failing` names the nodes, and `explain --probe` the cause."

      - alert: KubeEbpfProxyBackendEjected
        expr: count by (service_namespace, service_name, backend) (kube_ebpf_proxy_backend_ejected)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes route around {{ $labels.backend }} of {{ $labels.service_namespace }}/{{ $labels.service_name }}"
          description: Its siblings take its share. `kubectl ebpf-proxy explain --probe` tells the cause.
