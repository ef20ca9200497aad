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
kind: DaemonSet
metadata:
  {{- include "tensorferry.metadata" (list $ .name) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tensorferry.selector" (list $ .name) | nindent 6 }}
  {{- /* Gateways need a moment to find a new pod before the next one goes. */}}
  minReadySeconds: 10
  template:
    {{- include "tensorferry.pod" (dict "root" $ "pod" $pool) | nindent 4 }}
      containers:
        {{- range $index, $stage := .stages }}
        - args: [worker, /etc/tensorferry/pipelines.yaml, "--stage={{ .name }}", "--name={{ .name }}@$(NODE_NAME)", "--tcp-listen=tcp://0.0.0.0:{{ int .payloadPort }}"]
          ports:
            - {name: transport-{{ $index }}, containerPort: {{ int .port }}}
            - {name: metrics-{{ $index }}, containerPort: {{ int .metricsPort }}}
            - {name: payload-{{ $index }}, containerPort: {{ int .payloadPort }}}
          {{- include "tensorferry.container" (dict "root" $ "process" $stage) | nindent 10 }}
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
