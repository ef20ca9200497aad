apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tensorferry.metadata" (list . "pipelines") | nindent 2 }}
data:
  pipelines.yaml: |
    {{- include "tensorferry.file" . | nindent 4 }}
