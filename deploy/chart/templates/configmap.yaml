apiVersion: v1
kind: ConfigMap
metadata:
  name: kube-ebpf-proxy
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
data:
  kubeconfig.conf: |
    apiVersion: v1
    kind: Config
    current-context: default
    contexts:
    - name: default
      context: {cluster: default, user: default}
    clusters:
    - name: default
      cluster:
        certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users:
    - name: default
      user:
        tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
