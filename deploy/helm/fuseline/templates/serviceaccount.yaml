apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
