apiVersion: 1
providers:
  - {name: Tensorferry, type: file, folder: Tensorferry, options: {path: /etc/grafana/dashboards}}
