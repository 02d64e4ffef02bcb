# Required: where nodes reach the API server without a Service, as https://HOST:PORT.
apiServer: ""

# One text, or its parts. The default is kube-ebpf-proxy:<the chart's appVersion>.
# image:
#   repository: registry.example/kube-ebpf-proxy
#   tag: VERSION
#   pullPolicy: IfNotPresent
imagePullSecrets: []

# Where the objects go, whatever namespace Helm is given [default: kube-system]. It must exist, and
# Pod Security must allow privileged pods there.
namespace: ""

# Run with only the capabilities that the agent needs and a read-only root, instead of privileged.
hardened: false
# Fields that replace those of the container's securityContext.
securityContext: {}

# Add the read-only role kube-ebpf-proxy-reader, and its listener on port 10268 of each node.
reader: {enabled: false}

# Fields of a KubeProxyConfiguration, such as clusterCIDR. A change is a rolling update.
config: {}

# The agent's own options, as flags or as KUBE_EBPF_PROXY_* variables; HTTPS_PROXY and NO_PROXY.
extraArgs: []
env: []

# Enough for 10,000 Services. A memory limit also bounds the flow table.
resources:
  requests: {cpu: 50m, memory: 128Mi}

# Run only on the nodes that `proxy-agent migrate` has been asked to move.
migratedNodesOnly: false
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}

# A node has room for one agent, so maxSurge must stay 0.
updateStrategy: {}
minReadySeconds: 0

# Of the DaemonSet, and of its pods.
labels: {}
annotations: {}
podLabels: {}
podAnnotations: {}

# Fields that replace those of the built-in readiness probe. The other two are off by default.
readinessProbe: {}
livenessProbe: {}
startupProbe: {}

monitoring:
  # Label the pods k8s-app=kube-proxy, for scrapes and dashboards that select kube-proxy.
  asKubeProxy: false
  # podMonitor and rules need the Prometheus Operator.
  podMonitor: {enabled: false, labels: {}}
  rules: {enabled: false, labels: {}}

# Clean the nodes on `helm uninstall`.
cleanup: {enabled: true, timeout: 1m}
