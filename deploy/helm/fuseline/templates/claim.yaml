{{- if not (or .Values.store.url .Values.store.claim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
  annotations:
    # It holds the only copy of the uploads.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.persistence.size }}}
{{- end }}
