image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

keys:
  # Required: a Secret with the entry `admin-key`.
  secret: ""
  # Whether inference and reads need a key too: the Secret's entry `infer-key`.
  guardInference: false

# Served from the start, as by `fuseline serve --model`. Each is NAME: SOURCE, as in
#   minilm: hf://Xenova/all-MiniLM-L6-v2?pooling=mean&precision=int8
models: {}

# An existing claim that holds a Triton Inference Server model repository. It is only read.
modelRepositoryClaim: ""

hub:
  # For private or gated models: a Secret with the entry `token`.
  secret: ""

gpu:
  # Cards for each replica. With 0 it serves on the CPU, and the `cpu` image is enough.
  count: 1
  resource: nvidia.com/gpu

# A worker's threads follow the CPU limit, and the limits on builds and workers follow the memory's.
resources:
  requests: {cpu: 4, memory: 16Gi}
  limits: {cpu: 4, memory: 16Gi}

# More than one needs a store.
replicas: 1

# What the replicas share: give `url` or `claim`. Each replica's own disk is then only a cache.
store:
  # s3://bucket/prefix
  url: ""
  region: ""
  # For an S3 server other than Amazon's.
  endpoint: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For a role, leave it empty and
  # annotate the service account.
  credentialsSecret: ""
  # An existing ReadWriteMany claim.
  claim: ""

# With no store, the one replica keeps its models in this claim, which outlives the release.
persistence:
  size: 100Gi
  storageClass: ""

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # The mean use of the CPU request, in percent; 0 for none. It says little of a GPU's load.
  cpuPercent: 70
  # The mean of fuseline_queue_depth over the pods; 0 for none. It needs a metrics adapter.
  queueDepth: 0

# The PodDisruptionBudget, which is created only if there can be several replicas.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Used only with a store. A surge needs a spare GPU: without one, swap the two numbers.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

timing:
  # How long the process may take to answer /healthz. Loading the models has no such limit.
  startSeconds: 600
  # After this, a rollout whose pods still load is reported as failed.
  rolloutSeconds: 3600
  # How long a pod that is told to stop still takes requests, while the proxies learn of it.
  stopDelaySeconds: 10

service:
  type: ClusterIP
  port: 8000
  grpcPort: 8001
  annotations: {}

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

serviceAccount:
  annotations: {}

# More variables, such as FUSELINE_MAX_UPLOAD_BYTES: 8000000000.
env:
  FUSELINE_LOG_FORMAT: json

podAnnotations: {}
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
