{{- $shared := or .Values.store.url .Values.store.claim }}
{{- $resources := .Values.resources | default dict | deepCopy }}
{{- $tolerations := .Values.tolerations }}
{{- with .Values.gpu }}
{{- if .count }}
{{- $resources = merge $resources (dict "limits" (dict .resource .count)) }}
{{- $tolerations = append $tolerations (dict "key" .resource "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "fuseline.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ int .Values.timing.rolloutSeconds }}
  strategy:
    {{- if $shared }}
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
    {{- else }}
    # One service at a time may use a data directory.
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- include "fuseline.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fuseline.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "fuseline.name" . }}
      automountServiceAccountToken: false
      # A Service named fuseline would otherwise set FUSELINE_PORT to tcp://...
      enableServiceLinks: false
      # The delay, then 25 s for the requests in progress, and 10 s to spare.
      terminationGracePeriodSeconds: {{ add .Values.timing.stopDelaySeconds 35 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: fuseline
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          env:
            {{- include "fuseline.environment" . | nindent 12 }}
          {{- with .Values.store.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # /healthz answers while the models load, so a slow load only keeps traffic away.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div .Values.timing.startSeconds 5 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote .Values.timing.stopDelaySeconds }}]
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- if .Values.store.claim }}
            - {name: store, mountPath: /store}
            {{- end }}
            {{- if .Values.modelRepositoryClaim }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
      volumes:
        - name: data
          {{- if $shared }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ include "fuseline.name" . }}}
          {{- end }}
        {{- with .Values.store.claim }}
        - name: store
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- with .Values.modelRepositoryClaim }}
        - name: models
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "fuseline.selector" . | nindent 14 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      affinity: {{ toJson .Values.affinity }}
