# Required: where nodes reach the API server without a Service, as https://HOST:PORT.
apiServer: ""

# The default is kube-ebpf-proxy:<the chart's appVersion>.
image: ""
imagePullSecrets: []

# Fields of a KubeProxyConfiguration, such as clusterCIDR.
config: {}

# More variables for the agent: its own options (KUBE_EBPF_PROXY_*), or HTTPS_PROXY and NO_PROXY.
env: []

resources: {}
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
