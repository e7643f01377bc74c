{{- define "fuseline.device" -}}
{{- $cards := list }}
{{- range until (int .Values.gpu.count) }}{{ $cards = append $cards (printf "cuda:%d" .) }}{{ end }}
{{- join "," $cards | default "cpu" }}
{{- end }}

{{- define "fuseline.environment" -}}
- name: FUSELINE_DEVICE
  value: {{ include "fuseline.device" . | quote }}
- name: FUSELINE_ADMIN_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote .Values.keys.secret }}, key: admin-key}
{{- if .Values.keys.guardInference }}
- name: FUSELINE_INFER_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote .Values.keys.secret }}, key: infer-key}
{{- end }}
{{- with .Values.models }}
{{- $flags := list }}
{{- range $name, $source := . }}{{ $flags = append $flags (printf "'%s=%s'" $name $source) }}{{ end }}
- name: FUSELINE_MODEL
  value: {{ join " " $flags | quote }}
{{- end }}
{{- if .Values.modelRepositoryClaim }}
- name: FUSELINE_MODEL_REPOSITORY
  value: /models
{{- end }}
{{- with .Values.hub.secret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: token}
{{- end }}
{{- with .Values.store }}
{{- if or .url .claim }}
- name: FUSELINE_STORE
  value: {{ .url | default "/store" | quote }}
{{- end }}
{{- with .region }}
- name: AWS_REGION
  value: {{ quote . }}
{{- end }}
{{- with .endpoint }}
- name: AWS_ENDPOINT_URL
  value: {{ quote . }}
{{- end }}
{{- end }}
{{- range $name, $value := .Values.env }}
- name: {{ quote $name }}
  {{- /* Helm reads a number as a float, and would write a large one as 8e+09. */}}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
{{- end }}
{{- end }}
