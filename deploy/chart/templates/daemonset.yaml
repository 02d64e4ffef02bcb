{{- if not (hasPrefix "https://" (toString .Values.apiServer)) }}
{{- fail "set apiServer to https://HOST:PORT, where nodes reach the API server without a Service" }}
{{- end }}
{{- $own := dict "app.kubernetes.io/name" "kube-ebpf-proxy" }}
{{- $familiar := (.Values.monitoring).asKubeProxy | default false | ternary (dict "k8s-app" "kube-proxy") dict }}
{{- $config := include "kube-ebpf-proxy.config" . }}
{{- $context := include "kube-ebpf-proxy.securityContext" . }}
{{- $privileged := (fromJson $context).privileged }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-ebpf-proxy
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
  labels: {{ merge dict $own (.Values.labels | default dict) | toJson }}
  {{- with .Values.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  selector:
    matchLabels: {{ toJson $own }}
  {{- with .Values.updateStrategy }}
  updateStrategy: {{ toJson . }}
  {{- end }}
  {{- with .Values.minReadySeconds }}
  minReadySeconds: {{ int . }}
  {{- end }}
  template:
    metadata:
      labels: {{ merge dict $own $familiar (.Values.podLabels | default dict) | toJson }}
      # Each pod carries its configuration, so a bad one reaches only the first that is replaced.
      annotations: {{ merge (dict "kube-ebpf-proxy.io/config" $config) (.Values.podAnnotations | default dict) | toJson }}
    spec:
      affinity: {{ include "kube-ebpf-proxy.affinity" . }}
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
          {{- include "kube-ebpf-proxy.image" . | nindent 10 }}
          command:
            - /usr/local/bin/proxy-agent
            - --config=/var/lib/kube-proxy/config.conf
            - --hostname-override=$(NODE_NAME)
            - {{ print "--master=" .Values.apiServer | toJson }}
            - --readyz-bind-address=127.0.0.1:10266
            {{- if (.Values.reader).enabled }}
            - --reader-bind-address=[::]:10268
            {{- with .Values.namespace }}
            - {{ print "--reader-namespace=" . | toJson }}
            {{- end }}
            {{- end }}
          {{- with .Values.extraArgs }}
          args: {{ toJson . }}
          {{- end }}
          {{- if ((.Values.monitoring).podMonitor).enabled }}
          ports:
            - name: metrics
              containerPort: {{ regexFind ":[0-9]+$" (fromYaml $config).metricsBindAddress | trimPrefix ":" | default "10249" }}
          {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          # Not on the health port, which is kube-proxy's for as long as that runs.
          {{- $readyz := dict "host" "127.0.0.1" "port" 10266 "path" "/readyz" }}
          {{- $probe := dict "httpGet" $readyz "periodSeconds" 2 "timeoutSeconds" 5 }}
          readinessProbe: {{ mergeOverwrite $probe (.Values.readinessProbe | default dict) | toJson }}
          {{- with .Values.livenessProbe }}
          livenessProbe: {{ toJson . }}
          {{- end }}
          {{- with .Values.startupProbe }}
          startupProbe: {{ toJson . }}
          {{- end }}
          {{- with .Values.resources }}
          resources: {{ toJson . }}
          {{- end }}
          securityContext: {{ $context }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf{{ if $privileged }}, mountPropagation: Bidirectional{{ end }}}
            - {name: cgroup, mountPath: /sys/fs/cgroup, readOnly: true}
            {{- if not $privileged }}
            - {name: sysctls, mountPath: /host/proc/sys/net}
            {{- end }}
            - {name: config, mountPath: /var/lib/kube-proxy, readOnly: true}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- if not $privileged }}
        - name: sysctls
          hostPath: {path: /proc/sys/net, type: Directory}
        {{- end }}
        - name: config
          projected:
            sources:
              - configMap:
                  name: kube-ebpf-proxy
                  items: [{key: kubeconfig.conf, path: kubeconfig.conf}]
              - downwardAPI:
                  items:
                    - path: config.conf
                      fieldRef: {fieldPath: "metadata.annotations['kube-ebpf-proxy.io/config']"}
