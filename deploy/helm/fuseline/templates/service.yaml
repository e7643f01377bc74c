apiVersion: v1
kind: Service
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "fuseline.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
    {{- /* `helm upgrade --reuse-values` from a chart with no gRPC gives no grpcPort. */}}
    {{- $grpc := int (.Values.service.grpcPort | default 8001) }}
    {{- if ne $grpc (int .Values.service.port) }}
    - {name: grpc, port: {{ $grpc }}, targetPort: grpc, appProtocol: grpc}
    {{- end }}
