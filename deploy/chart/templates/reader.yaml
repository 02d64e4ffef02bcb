{{- if (.Values.reader).enabled }}
# Nothing is bound to this account. Its tokens only show that their holder has the role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-ebpf-proxy-reader
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
  labels: {app.kubernetes.io/name: kube-ebpf-proxy}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: kube-ebpf-proxy-reader
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
  labels: {app.kubernetes.io/name: kube-ebpf-proxy}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: kube-ebpf-proxy}
  ports: [{name: reader, port: 10268}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-ebpf-proxy-reader
  labels: {app.kubernetes.io/name: kube-ebpf-proxy}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get, list]}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    resourceNames: [kube-ebpf-proxy]
    verbs: [get]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [kube-ebpf-proxy-reader]
    verbs: [create]
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:kube-ebpf-proxy-reader:reader"]
    verbs: [create]
{{- end }}
