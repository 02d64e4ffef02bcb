{{- if not (hasPrefix "https://" (toString .Values.apiServer)) }}
{{- fail "set apiServer to https://HOST:PORT, where nodes reach the API server without a Service" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-ebpf-proxy
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kube-ebpf-proxy
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kube-ebpf-proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kube-ebpf-proxy
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      serviceAccountName: kube-ebpf-proxy
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: proxy-agent
          image: {{ .Values.image | default (print "kube-ebpf-proxy:" .Chart.AppVersion) | toJson }}
          command:
            - /usr/local/bin/proxy-agent
            - --config=/var/lib/kube-proxy/config.conf
            - --hostname-override=$(NODE_NAME)
            - {{ print "--master=" .Values.apiServer | toJson }}
            - --readyz-bind-address=127.0.0.1:10266
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          # Not on the health port, which is kube-proxy's for as long as that runs.
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 10266, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- with .Values.resources }}
          resources: {{ toJson . }}
          {{- end }}
          securityContext:
            privileged: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
            - {name: cgroup, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: config, mountPath: /var/lib/kube-proxy, readOnly: true}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: config
          configMap: {name: kube-ebpf-proxy}
