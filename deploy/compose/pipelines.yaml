version: 1
settings:
  arena.max: 1GiB    # Three of these fill the `shm` volume.
  pin.max: 2GiB
  spill.max: 8GiB
  metrics.listen: 0.0.0.0:9464
gateway:
  grpc_listen: 0.0.0.0:8001
  insecure: true     # The port is published on the host's loopback alone.
  max_bytes: 2GiB
pipelines:
  echo:
    stages:
      - {name: prefill, handler: echo}
      - {name: decode, handler: delay, concurrency: 8, options: {time: 20ms}}
