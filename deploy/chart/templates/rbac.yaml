apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-ebpf-proxy
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-ebpf-proxy
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  {{- if (.Values.reader).enabled }}
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-ebpf-proxy
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kube-ebpf-proxy
subjects:
  - kind: ServiceAccount
    name: kube-ebpf-proxy
    namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
