{{/* `--reuse-values` brings none of a later chart's defaults, so any value may be missing. */}}

{{- define "kube-ebpf-proxy.namespace" -}}
{{ .Values.namespace | default "kube-system" | toJson }}
{{- end }}

{{- define "kube-ebpf-proxy.securityContext" -}}
{{- $context := dict "privileged" true }}
{{- if .Values.hardened }}
{{- $context = dict "readOnlyRootFilesystem" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $_ := set $context "capabilities" (dict "drop" (list "ALL") "add" (list "NET_ADMIN" "SYS_ADMIN")) }}
{{- /* The runtimes' default profile and label forbid writing below /sys/fs/bpf. */}}
{{- $_ = set $context "appArmorProfile" (dict "type" "Unconfined") }}
{{- $_ = set $context "seLinuxOptions" (dict "type" "spc_t") }}
{{- end }}
{{- range $field, $value := .Values.securityContext }}
{{- $_ := set $context $field $value }}
{{- end }}
{{- toJson $context }}
{{- end }}

{{- define "kube-ebpf-proxy.image" -}}
{{- $image := .Values.image | default dict -}}
{{- if kindIs "string" $image -}}
image: {{ toJson $image }}
{{- else -}}
{{- $tag := $image.tag | default .Chart.AppVersion | toString -}}
image: {{ print ($image.repository | default "kube-ebpf-proxy") ":" $tag | toJson }}
{{- with $image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kube-ebpf-proxy.config" -}}
{{- $config := deepCopy (.Values.config | default dict) }}
{{- if or (.Values.monitoring).asKubeProxy ((.Values.monitoring).podMonitor).enabled }}
{{- $_ := set $config "metricsBindAddress" ($config.metricsBindAddress | default "0.0.0.0:10249") }}
{{- end }}
{{- $fixed := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" }}
{{- $_ := set $fixed "clientConnection" (dict "kubeconfig" "/var/lib/kube-proxy/kubeconfig.conf") }}
{{- mergeOverwrite $config $fixed | toYaml }}
{{- end }}

{{/* The operator's affinity, with the stages that `proxy-agent migrate` gives to nodes. */}}
{{- define "kube-ebpf-proxy.affinity" -}}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $migrated := dict "key" "kube-ebpf-proxy.io/proxy" "operator" "In" "values" (list "both" "switching" "ebpf") }}
{{- $kept := dict "key" "kube-ebpf-proxy.io/proxy" "operator" "NotIn" "values" (list "leaving" "kube-proxy") }}
{{- $terms := list (dict "matchExpressions" (list $migrated)) }}
{{- if not .Values.migratedNodesOnly }}
{{- range dig "nodeAffinity" $key "nodeSelectorTerms" (list dict) $affinity }}
{{- $terms = append $terms (set . "matchExpressions" (append (.matchExpressions | default list) $kept)) }}
{{- end }}
{{- end }}
{{- $nodes := set ($affinity.nodeAffinity | default dict) $key (dict "nodeSelectorTerms" $terms) }}
{{- set $affinity "nodeAffinity" $nodes | toJson }}
{{- end }}
