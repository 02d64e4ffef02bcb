# A Service with three backends, for `proxy-agent --manifests examples/web.yaml`.
# The agent follows changes to this file. `cargo xtask demo` runs it in a network of its own.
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
  - addresses: [198.19.16.2]
  - addresses: [198.19.16.3]
  - addresses: [198.19.16.4]
