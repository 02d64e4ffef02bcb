{{- define "kube-ebpf-proxy.hook" -}}
name: {{ .name | default "kube-ebpf-proxy-cleanup" }}
labels: {app.kubernetes.io/name: kube-ebpf-proxy-cleanup}
annotations:
  helm.sh/hook: {{ .hook | default "pre-delete,post-delete" }}
  helm.sh/hook-weight: {{ .hook | empty | ternary "0" "1" | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- $cleanup := .Values.cleanup | default dict }}
{{- if dig "enabled" true $cleanup }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
  {{- include "kube-ebpf-proxy.hook" dict | nindent 2 }}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "kube-ebpf-proxy.hook" dict | nindent 2 }}
{{- if eq $kind "Role" }}
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete, deletecollection, get, list, watch]}
{{- else }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [kube-proxy], verbs: [get]}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "kube-ebpf-proxy.hook" dict | nindent 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: kube-ebpf-proxy-cleanup}
subjects:
  - {kind: ServiceAccount, name: kube-ebpf-proxy-cleanup, namespace: {{ include "kube-ebpf-proxy.namespace" $ }}}
{{- end }}
{{- /* The first refuses while a node would be left with no proxy. */}}
{{- range $hook := list "pre-delete" "post-delete" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ include "kube-ebpf-proxy.namespace" $ }}
  {{- include "kube-ebpf-proxy.hook" (dict "hook" $hook "name" (print "kube-ebpf-proxy-" $hook)) | nindent 2 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {app.kubernetes.io/name: kube-ebpf-proxy-cleanup}
    spec:
      # The hook's pod must not need a Service.
      hostNetwork: true
      restartPolicy: Never
      serviceAccountName: kube-ebpf-proxy-cleanup
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: proxy-agent
          {{- include "kube-ebpf-proxy.image" $ | nindent 10 }}
          {{- if $.Values.hardened }}
          # The cleaning pods are hardened if this one is.
          securityContext: {capabilities: {drop: [ALL]}, readOnlyRootFilesystem: true}
          {{- end }}
          command:
            - /usr/local/bin/proxy-agent
            - clean-nodes
            - {{ print "--api-server=" $.Values.apiServer | toJson }}
            - {{ print "--timeout=" ($cleanup.timeout | default "1m") | toJson }}
            - --own-pod=$(POD_NAME)
            {{- if eq $hook "pre-delete" }}
            - --check
            {{- end }}
          args: {{ prepend ($.Values.extraArgs | default list) "--" | toJson }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- range $.Values.env }}
            - {{ toJson . }}
            {{- end }}
{{- end }}
{{- end }}
