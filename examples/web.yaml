# A Service with three backends, for `proxy-agent --manifests examples/web.yaml`.
# The agent follows changes to this file. `cargo xtask demo` runs it in a network of its own.
# For your own host, change the addresses, and make `nodeName` the host's name for each backend on it.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: NodePort
  clusterIP: 198.18.128.10
  ports:
    - name: http
      port: 80
      nodePort: 30080
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - name: http
    port: 8080
endpoints:
  - {addresses: [198.19.16.2], nodeName: node-a}
  - {addresses: [198.19.16.3], nodeName: node-a}
  - {addresses: [198.19.16.4], nodeName: node-a}
