{{/* Values that fit the schema and still can't work. This file renders nothing. */}}
{{- $store := .Values.store }}
{{- $resources := .Values.resources | default dict }}
{{- if not .Values.image.repository }}
{{- fail "set image.repository to where you pushed the image" }}
{{- end }}
{{- if not .Values.keys.secret }}
{{- fail "set keys.secret to a Secret with the entry admin-key" }}
{{- end }}

{{- if and (gt (include "fuseline.mostReplicas" . | int) 1) (not (or $store.url $store.claim)) }}
{{- fail "several replicas would each have their own models; set store.url or store.claim" }}
{{- end }}
{{- if and $store.url $store.claim }}
{{- fail "set store.url or store.claim, not both" }}
{{- end }}
{{- if and (or $store.region $store.endpoint $store.credentialsSecret) (not $store.url) }}
{{- fail "store.region, store.endpoint and store.credentialsSecret need store.url" }}
{{- end }}

{{- with .Values.autoscaling }}
{{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
{{- fail "autoscaling.minReplicas is over autoscaling.maxReplicas" }}
{{- end }}
{{- if and .enabled (not (or .cpuPercent .queueDepth)) }}
{{- fail "set autoscaling.cpuPercent or autoscaling.queueDepth" }}
{{- end }}
{{- $cpu := or (dig "requests" "cpu" "" $resources) (dig "limits" "cpu" "" $resources) }}
{{- if and .enabled .cpuPercent (not $cpu) }}
{{- fail "autoscaling.cpuPercent is a share of resources.requests.cpu, which is not set" }}
{{- end }}
{{- end }}

{{- with .Values.rollingUpdate }}
{{- if and (has (toString .maxSurge) (list "0" "0%")) (has (toString .maxUnavailable) (list "0" "0%")) }}
{{- fail "rollingUpdate.maxSurge and rollingUpdate.maxUnavailable can't both be 0" }}
{{- end }}
{{- end }}

{{- range $kind, $amounts := $resources }}
{{- if hasKey $amounts $.Values.gpu.resource }}
{{- fail (printf "ask for cards with gpu.count, not in resources.%s" $kind) }}
{{- end }}
{{- end }}

{{- $owners := dict
  "FUSELINE_ADMIN_KEY" "keys.secret" "FUSELINE_INFER_KEY" "keys.secret" "FUSELINE_NO_AUTH" "keys.secret"
  "FUSELINE_DATA_DIR" "persistence" "FUSELINE_DEVICE" "gpu.count" "FUSELINE_STORE" "store"
  "FUSELINE_HOST" "service" "FUSELINE_PORT" "service.port" "FUSELINE_MODEL" "models" }}
{{- range $name, $_ := .Values.env }}
{{- with get $owners (upper $name) }}
{{- fail (printf "env.%s is the chart's to set; see %s" $name .) }}
{{- end }}
{{- end }}
