# Before applying this, set the API server's address in --master, and the image: see docs/install.md.
# Printed by `proxy-agent install --print-manifest --api-server https://api-server.invalid:6443`.
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
  name: kube-ebpf-proxy
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
  name: kube-ebpf-proxy
rules:
- apiGroups:
  - ""
  resources:
  - nodes
  - services
  verbs:
  - list
  - watch
- apiGroups:
  - discovery.k8s.io
  resources:
  - endpointslices
  verbs:
  - list
  - watch
- apiGroups:
  - events.k8s.io
  resources:
  - events
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
  name: kube-ebpf-proxy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kube-ebpf-proxy
subjects:
- kind: ServiceAccount
  name: kube-ebpf-proxy
  namespace: kube-system
---
apiVersion: v1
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
kind: ConfigMap
metadata:
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
  name: kube-ebpf-proxy
  namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
  name: kube-ebpf-proxy
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kube-ebpf-proxy
  template:
    metadata:
      annotations:
        kube-ebpf-proxy.io/config: |
          apiVersion: kubeproxy.config.k8s.io/v1alpha1
          clientConnection:
            kubeconfig: /var/lib/kube-proxy/kubeconfig.conf
          kind: KubeProxyConfiguration
      labels:
        app.kubernetes.io/name: kube-ebpf-proxy
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kube-ebpf-proxy.io/proxy
                operator: In
                values:
                - both
                - switching
                - ebpf
            - matchExpressions:
              - key: kube-ebpf-proxy.io/proxy
                operator: NotIn
                values:
                - leaving
                - kube-proxy
      containers:
      - command:
        - /usr/local/bin/proxy-agent
        - --config=/var/lib/kube-proxy/config.conf
        - --hostname-override=$(NODE_NAME)
        - --master=https://api-server.invalid:6443
        - --readyz-bind-address=127.0.0.1:10266
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        image: kube-ebpf-proxy:0.2.0
        name: proxy-agent
        readinessProbe:
          httpGet:
            host: "127.0.0.1"
            path: /readyz
            port: 10266
          periodSeconds: 2
          timeoutSeconds: 5
        resources:
          requests:
            cpu: 50m
            memory: 128Mi
        securityContext:
          privileged: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /sys/fs/bpf
          mountPropagation: Bidirectional
          name: bpffs
        - mountPath: /sys/fs/cgroup
          name: cgroup
          readOnly: true
        - mountPath: /var/lib/kube-proxy
          name: config
          readOnly: true
      hostNetwork: true
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      serviceAccountName: kube-ebpf-proxy
      tolerations:
      - operator: Exists
      volumes:
      - hostPath:
          path: /sys/fs/bpf
          type: Directory
        name: bpffs
      - hostPath:
          path: /sys/fs/cgroup
          type: Directory
        name: cgroup
      - name: config
        projected:
          sources:
          - configMap:
              items:
              - key: kubeconfig.conf
                path: kubeconfig.conf
              name: kube-ebpf-proxy
          - downwardAPI:
              items:
              - fieldRef:
                  fieldPath: metadata.annotations['kube-ebpf-proxy.io/config']
                path: config.conf
