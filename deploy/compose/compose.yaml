# A pipeline, Prometheus and Grafana on one machine. In this directory: docker compose up --build
name: tensorferry

x-service: &service
  image: tensorferry
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 35s
  ulimits: {memlock: -1}
  # One node needs no TCP. For stages on other machines, set `listen` to port 7000 and `tcp.listen`
  # to 7100, and publish both under the same numbers: descriptors take one, and payloads the other.
  expose: ["7000", "7100"]
  # Sharing the first is what makes them one node.
  volumes: ["shm:/dev/shm", "spill:/var/tmp", "./pipelines.yaml:/etc/tensorferry/pipelines.yaml:ro"]

services:
  gateway:
    <<: *service
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: [gateway, /etc/tensorferry/pipelines.yaml]
    ports: ["127.0.0.1:8001:8001"]
  prefill:
    <<: *service
    pull_policy: never
    command: [worker, /etc/tensorferry/pipelines.yaml, --stage, prefill]
  decode:
    <<: *service
    pull_policy: never
    command: [worker, /etc/tensorferry/pipelines.yaml, --stage, decode]

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/rules.yaml:/etc/prometheus/rules.yaml:ro
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:11.1.0
    environment: {GF_AUTH_ANONYMOUS_ENABLED: "true"}
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tensorferry.yaml:ro
      - ../../dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  shm:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=3g,mode=1777"}
  spill:
