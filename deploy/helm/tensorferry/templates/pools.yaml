{{- range $pool := (include "tensorferry.model" . | fromJson).pools }}
{{- if .sharedGpus }}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  {{- include "tensorferry.metadata" (list $ .name) | nindent 2 }}
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly: {deviceClassName: {{ quote .gpuDeviceClass }}, allocationMode: ExactCount, count: {{ int .sharedGpus }}}
{{- end }}
---
apiVersion: apps/v1
kind: {{ .kind }}
metadata:
  {{- include "tensorferry.metadata" (list $ .name) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tensorferry.selector" (list $ .name) | nindent 6 }}
  {{- $unavailable := int .maxUnavailable }}
  {{- $host := "POD_NAME" }}
  {{- if eq .kind "Deployment" }}
  {{- if ne (toString .replicas) "auto" }}
  replicas: {{ int .replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ $unavailable }}}
  {{- else }}
  {{- /* A node's name is unique only while the node never has two of the pool's pods. */}}
  {{- if $unavailable }}{{ $host = "NODE_NAME" }}{{ end }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ ternary 1 0 (eq $unavailable 0) }}, maxUnavailable: {{ $unavailable }}}
  {{- end }}
  {{- $checksum := include "tensorferry.poolChecksum" (dict "root" $ "pool" $pool) }}
  template:
    {{- include "tensorferry.pod" (dict "root" $ "pod" $pool "checksum" $checksum) | nindent 4 }}
      containers:
        {{- range $index, $stage := .stages }}
        - args: [worker, /etc/tensorferry/pipelines.yaml, "--stage={{ .name }}", "--name={{ .name }}@$({{ $host }})", "--tcp-listen=tcp://0.0.0.0:{{ int .payloadPort }}"]
          ports:
            - {name: transport-{{ $index }}, containerPort: {{ int .port }}}
            - {name: metrics-{{ $index }}, containerPort: {{ int .metricsPort }}}
            - {name: payload-{{ $index }}, containerPort: {{ int .payloadPort }}}
          {{- include "tensorferry.container" (dict "root" $ "process" $stage) | nindent 10 }}
        {{- end }}
{{- if eq .kind "Deployment" }}
---
{{ include "tensorferry.budget" (list $ .name) }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tensorferry.metadata" (list $ .name) | nindent 2 }}
spec:
  clusterIP: None
  {{- /* Each worker tells gateways itself, so one that is loading hides no other of its pod. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "tensorferry.selector" (list $ .name) | nindent 4 }}
  ports:
    {{- range $index, $stage := .stages }}
    - {name: transport-{{ $index }}, port: {{ int .port }}}
    {{- end }}
{{- end }}
