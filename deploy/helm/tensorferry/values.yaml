# Sizes are whole numbers of Mi, Gi or Ti. docs/deploy.md has the arithmetic.

image: tensorferry:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

keys:
  # A Secret with cluster.key and cluster.pub, from `tensorferry keygen cluster`.
  secretName: tensorferry-keys
  # True: no keys. Anyone who can reach a worker's port is then trusted.
  insecure: false

# For every process, by their dotted keys. Those that the chart derives are refused.
settings:
  log.format: json

# Each pool is a set of pods, and each of its stages a container of those.
pools:
  - name: prefill
    nodeSelector: {tensorferry/pool: prefill}
    stages:
      - name: prefill
  - name: decode
    nodeSelector: {tensorferry/pool: decode}
    stages:
      - name: decode

# What a pool has unless it says otherwise.
poolDefaults:
  # A number: a Deployment of that many pods. `auto`: one whose size is left to an autoscaler.
  # Empty: a DaemonSet, with one pod on each node.
  replicas: ""
  # How many pods an upgrade may stop before their successors are ready. With 0 it needs room for one
  # more pod. Empty: 0 where `replicas` is 1 or `auto`, and otherwise 1.
  maxUnavailable: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  runtimeClassName: ""
  podAnnotations: {}
  volumes: []
  # Empty: derived. If set, each is checked against what the stages need.
  shmSize: ""
  spillSize: ""
  nodeMemory: ""    # What a node can give the pod.
  # A tmpfs directory of the node, such as /dev/shm, in place of the memory emptyDir. Pods that name
  # the same one share arenas. Pod Security then has to be `privileged`.
  hostPath: ""
  # Above 0: the pod claims this many GPUs, and each of its stages that has `gpus` sees them all, as
  # the channel `gpu` needs. It takes Kubernetes 1.34, and a DRA driver with this device class.
  sharedGpus: 0
  gpuDeviceClass: gpu.nvidia.com

# What a stage has unless it says otherwise.
stageDefaults:
  image: ""    # Empty: the one above.
  handler: echo
  options: {}
  concurrency: 1
  batch: {}    # As in a pipeline file: {max: 16, wait: 5ms}.
  callTimeout: ""    # A call with no progress for this long restarts the worker. Empty: requestTimeout.
  settings: {}
  gpus: 1
  gpuResource: nvidia.com/gpu
  rdma: 0    # Above 0: it asks for this many of rdmaResource, and `paths` gains rdma, which is not encrypted.
  rdmaResource: rdma/hca    # As the cluster's device plugin names it.
  cpu: "1"
  arena: 4Gi
  spill: 16Gi
  heap: 256Mi
  processMemory: 8Gi    # The handler's own.
  memoryLimit: ""       # Empty: derived.
  env: []
  volumeMounts: []

# Each may also have `inputs`, `outputs` and `reply`, as in a pipeline file. A stage is its name, or
# {name, from, when, join}.
pipelines:
  - name: echo
    stages: [prefill, decode]

drainSeconds: 25
# The longest that the cluster's DNS may give an old answer. A pool's new pod counts as ready only
# once gateways can have found it.
dnsCacheSeconds: 30

gateway:
  replicas: 2    # Or `auto`.
  image: ""      # Empty: the one above.
  env: []
  port: 8001
  httpPort: 0    # Above 0: the Service's port for the Open Inference Protocol over HTTP.
  tracing: false    # It needs the Python image here, and OTEL_* variables in env.
  traceOneIn: 1
  serviceType: ClusterIP            # Any other needs its callers in networkPolicy.clients.
  externalTrafficPolicy: ""         # Local: the NetworkPolicy sees outside callers' own addresses.
  lingerSeconds: 5                  # How long a pod serves on while the Service learns that it is going.
  tlsSecretName: tensorferry-tls    # With tls.crt and tls.key.
  mutualTls: false                  # True: clients need a certificate signed by its ca.crt.
  tokenSecretName: ""               # With the key `token`.
  insecure: false                   # True: no TLS.
  maxRequests: 256
  maxBytes: 4Gi
  maxMessage: 128Mi
  requestTimeout: 10m
  stallTimeout: 5m
  minPingInterval: 1s
  cpu: "1"
  arena: 2Gi
  spill: 8Gi
  heap: 256Mi
  processMemory: 512Mi
  memoryLimit: ""
  settings: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  podAnnotations: {}
  hostPath: ""

networkPolicy:
  enabled: true
  # Who may call the gateway, and who may scrape, as in a NetworkPolicy's `from`.
  clients:
    - podSelector: {}
  scrapers:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

dashboards:
  enabled: true
  labels: {grafana_dashboard: "1"}
