# Every key of a pipeline file.
version: 1
settings:
  group: serving
  arena: {max: 1GiB}
gateway:
  grpc_listen: 0.0.0.0:8443
  max_requests: 64
  max_bytes: 2GiB
  max_message: 16MiB
  request_timeout: 90s
  drain_timeout: 5s
  tls_cert: tls/server.pem
  tls_key: tls/server.key
  tls_client_ca: /etc/ferry/clients.pem
  token_file: token
  insecure: yes
  settings: {arena.max: 512MiB}
pipelines:
  speech:
    inputs:
      prompt: strings
      image: {dtype: FP16, shape: [-1, 3, 224, 224], optional: true}
    outputs:
      audio: {dtype: float32, shape: []}
      text: BYTES
    stages:
      - &python
        name: encode
        handler: models.stages:Encode
        replicas: 2
        concurrency: 8
        drain_timeout: 1m
        settings: {arena.max: 4GiB, paths: [shm, file]}
      - <<: *python
        name: decode
        replicas: [decode-a, "tcp://10.0.0.5:7000", "dns://decode.prod.svc:7001"]
      - name: vocode
        handler: ./vocoder
        options: {rate: 24000, voice: alto, normalize: no, bands: [1, 2], scale: 1.50}
  text-only:
    stages:
      - decode
      - {name: pause, handler: delay, options: {time: 20ms}}
      - {name: copy, handler: echo}
