global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [/etc/prometheus/rules.yaml]
scrape_configs:
  - job_name: tensorferry
    static_configs:
      - targets: ["gateway:9464", "prefill:9464", "decode:9464"]
        labels: {node: compose}
