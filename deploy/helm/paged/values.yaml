# A hub id, or a folder in one of the volumes below.
model: Qwen/Qwen3-0.6B
# Further flags of `paged serve`, such as ["--kv-cache-dtype=fp8"], and variables.
args: []
env: []

# Build deploy/Dockerfile, and push it where the cluster can pull it.
image:
  repository: paged
  tag: cuda
  pullPolicy: IfNotPresent
  pullSecrets: []

# Without autoscaling.
replicas: 1

gpu:
  # false needs only the CPU image.
  enabled: true
  resource: nvidia.com/gpu
  runtimeClassName: ""
resources:
  requests: { cpu: 2, memory: 4Gi }

# Secrets that you have made. The first has one API key a line; without it the port is open to all who can reach it.
apiKeys: { secret: "", key: keys }
hubToken: { secret: "", key: token }

# /data holds downloaded models and saved plans. By default each pod starts with an empty one.
# A claim that replicas on several nodes share must be ReadWriteMany.
data: { claim: "" }
volumes: []
volumeMounts: []

# How long a pod may take to download and load its model.
startupSeconds: 1800
drain:
  # A pod that is told to stop goes on taking requests, until every router has heard of it.
  delaySeconds: 10
  # Then running requests have this long to finish.
  timeoutSeconds: 120
# A surge needs a spare GPU. Without one, use maxSurge: 0 and maxUnavailable: 1.
rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
disruptionBudget: { enabled: true, maxUnavailable: 1 }

service: { type: ClusterIP, port: 8000, annotations: {} }

# For the Prometheus operator.
podMonitor: { enabled: false, interval: 15s, labels: {} }

# Needs the pods' metrics in the custom metrics API, as podMonitor and prometheus-adapter put them there.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Replicas are added when either mean is exceeded. The second keeps busy replicas once the queue is gone.
  waitingRequests: 4
  runningRequests: 128
  scaleDownSeconds: 600

# Routing by prefix and load: an InferencePool, llm-d's endpoint picker and, if a Gateway is named, a route.
# Needs the CRDs of the Gateway API and of its inference extension.
inferencePool:
  enabled: false
  gateway: { name: "", namespace: "" }
  picker:
    image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.10.0
    resources:
      requests: { cpu: 1, memory: 1Gi }
    weights: { prefix: 3, queue: 2, pool: 2 }

podAnnotations: {}
podLabels: {}
nodeSelector: {}
affinity: {}
tolerations: []
topologySpreadConstraints: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
