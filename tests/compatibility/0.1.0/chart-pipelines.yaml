version: 1
settings: {"checksum":true,"copy.threads":3,"curve.allow":"/run/secrets/keys/cluster.pub","curve.key":"/run/secrets/keys/cluster.key","group":"ferry","log.format":"text","paths":["shm","inline"]}
gateway:
  grpc_listen: 0.0.0.0:8001
  max_requests: 64
  max_bytes: 1GiB
  max_message: 16MiB
  request_timeout: "90s"
  drain_timeout: 40s
  tls_cert: /run/secrets/tls/tls.crt
  tls_key: /run/secrets/tls/tls.key
  tls_client_ca: /run/secrets/tls/ca.crt
  token_file: /run/secrets/token/token
  settings: {"arena.max":"512MiB","heap.max":"32MiB","metrics.listen":"0.0.0.0:9464","pin.max":"512MiB","spill.max":"2048MiB","ttl":"3m"}
pipelines:
  "speech":
    inputs: {"prompt":"strings"}
    outputs: {"audio":{"dtype":"float32","shape":[-1]}}
    stages:
      - name: "encode"
        handler: "stages:Encode"
        options: {"layers":4,"model":"small"}
        concurrency: 2
        drain_timeout: 40s
        replicas: ["dns://ferry-front.serving.svc:7000"]
        settings: {"arena.max":"2048MiB","heap.max":"64MiB","metrics.listen":"0.0.0.0:9464","pin.max":"3072MiB","spill.max":"5120MiB","ttl":"1m"}
      - name: "decode"
        handler: "delay"
        options: {"time":"1ms"}
        concurrency: 16
        drain_timeout: 40s
        replicas: ["dns://ferry-back.serving.svc:7000"]
        settings: {"arena.max":"1024MiB","heap.max":"128MiB","metrics.listen":"0.0.0.0:9464","pin.max":"1536MiB","spill.max":"3072MiB","ttl":"2m"}
  "text":
    inputs: {}
    outputs: {}
    stages:
      - "decode"
