{{- $own := dict "app.kubernetes.io/name" "kube-ebpf-proxy" }}
{{- if ((.Values.monitoring).podMonitor).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kube-ebpf-proxy
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
  labels: {{ merge dict $own (.Values.monitoring.podMonitor.labels | default dict) | toJson }}
spec:
  selector:
    matchLabels: {{ toJson $own }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
{{- if ((.Values.monitoring).rules).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kube-ebpf-proxy
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
  labels: {{ merge dict $own (.Values.monitoring.rules.labels | default dict) | toJson }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
