version: v2
lint:
  use: [STANDARD]
  # The Open Inference Protocol fixes the names there.
  ignore: [grpc, inference]
