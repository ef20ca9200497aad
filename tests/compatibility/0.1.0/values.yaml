# Every value of the chart.
global: {team: speech}
image: registry.invalid/stages:1
imagePullPolicy: Always
imagePullSecrets: [{name: pull}]
keys: {secretName: curve, insecure: false}
settings: {log.format: text, checksum: true, copy.threads: 3, paths: [shm, inline]}
pools:
  - name: front
    nodeSelector: {pool: front}
    affinity: {nodeAffinity: {}}
    tolerations: [{key: front, operator: Exists}]
    podAnnotations: {owner: front}
    hostPath: /dev/shm
    runtimeClassName: crun
    volumes: [{name: models, emptyDir: {}}]
    shmSize: 3Gi
    spillSize: 6Gi
    nodeMemory: 1Ti
    stages:
      - name: encode
        image: registry.invalid/encode:2
        handler: stages:Encode
        options: {model: small, layers: 4}
        concurrency: 2
        gpus: 2
        gpuResource: amd.com/gpu
        cpu: 1500m
        arena: 2Gi
        spill: 5Gi
        heap: 64Mi
        processMemory: 3Gi
        memoryLimit: 7Gi
        settings: {ttl: 1m}
        env: [{name: STAGE, value: encode}]
        volumeMounts: [{name: models, mountPath: /models}]
  - name: back
    stages: [{name: decode}]
poolDefaults:
  nodeSelector: {pool: any}
  affinity: {podAntiAffinity: {}}
  tolerations: [{key: any, operator: Exists}]
  runtimeClassName: nvidia
  podAnnotations: {owner: any}
  volumes: [{name: cache, emptyDir: {}}]
  shmSize: 1536Mi
  spillSize: 4Gi
  nodeMemory: 64Gi
  hostPath: ""
stageDefaults:
  image: registry.invalid/decode:3
  handler: delay
  options: {time: 1ms}
  concurrency: 16
  settings: {ttl: 2m}
  gpus: 4
  gpuResource: nvidia.com/mig-1g.10gb
  cpu: 2
  arena: 1Gi
  spill: 3Gi
  heap: 128Mi
  processMemory: 4Gi
  memoryLimit: ""
  env: [{name: STAGE, value: any}]
  volumeMounts: [{name: cache, mountPath: /cache}]
pipelines:
  - name: speech
    stages: [encode, decode]
    inputs: {prompt: strings}
    outputs: {audio: {dtype: float32, shape: [-1]}}
  - {name: text, stages: [decode]}
drainSeconds: 40
gateway:
  replicas: 3
  port: 443
  serviceType: NodePort
  tlsSecretName: tls
  mutualTls: true
  tokenSecretName: token
  insecure: false
  maxRequests: 64
  maxBytes: 1Gi
  maxMessage: 16Mi
  requestTimeout: 90s
  cpu: "3"
  arena: 512Mi
  spill: 2Gi
  heap: 32Mi
  processMemory: 256Mi
  memoryLimit: 4Gi
  settings: {ttl: 3m}
  nodeSelector: {pool: edge}
  affinity: {podAffinity: {}}
  tolerations: [{key: edge, operator: Exists}]
  podAnnotations: {owner: edge}
  hostPath: /mnt/shm
networkPolicy:
  enabled: true
  clients: [{podSelector: {matchLabels: {app: web}}}]
  scrapers: [{podSelector: {matchLabels: {app: prometheus}}}]
podMonitor: {enabled: true, labels: {release: pods}}
prometheusRule: {enabled: true, labels: {release: rules}}
dashboards: {enabled: true, labels: {grafana_dashboard: "2"}}
