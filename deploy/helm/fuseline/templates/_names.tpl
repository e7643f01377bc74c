{{/* The name always contains "fuseline", because the alert FuselineDown matches the job by it. */}}
{{- define "fuseline.name" -}}
{{ .Release.Name }}{{ if not (contains "fuseline" .Release.Name) }}-fuseline{{ end }}
{{- end }}

{{- define "fuseline.selector" -}}
app.kubernetes.io/name: fuseline
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* The labels come last, so that a template can add to them. */}}
{{- define "fuseline.metadata" -}}
name: {{ include "fuseline.name" . }}
namespace: {{ quote .Release.Namespace }}
labels:
  {{- include "fuseline.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "fuseline.mostReplicas" -}}
{{ ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled | int }}
{{- end }}
