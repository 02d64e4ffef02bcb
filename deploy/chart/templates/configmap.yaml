{{- $fixed := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" }}
{{- $_ := set $fixed "clientConnection" (dict "kubeconfig" "/var/lib/kube-proxy/kubeconfig.conf") }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: kube-ebpf-proxy
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
data:
  config.conf: |
    {{- mergeOverwrite (deepCopy (.Values.config | default dict)) $fixed | toYaml | nindent 4 }}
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
