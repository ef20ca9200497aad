{{- $gateway := (include "tensorferry.model" . | fromJson).gateway }}
{{- $_ := set $gateway "volumes" list }}
{{- $_ = set $gateway "volumeMounts" list }}
{{- range $name, $secret := dict "tls" (ternary "" $gateway.tlsSecretName $gateway.insecure) "token" $gateway.tokenSecretName }}
{{- if $secret }}
{{- $_ = set $gateway "volumes" (append $gateway.volumes (dict "name" $name "secret" (dict "secretName" $secret))) }}
{{- $_ = set $gateway "volumeMounts" (append $gateway.volumeMounts (dict "name" $name "mountPath" (print "/run/secrets/" $name) "readOnly" true)) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tensorferry.metadata" (list . "gateway") | nindent 2 }}
spec:
  {{- if ne (toString $gateway.replicas) "auto" }}
  replicas: {{ int $gateway.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "tensorferry.selector" (list . "gateway") | nindent 6 }}
  template:
    {{- include "tensorferry.pod" (dict "root" . "pod" $gateway "checksum" (include "tensorferry.gatewayChecksum" .)) | nindent 4 }}
      containers:
        - args: [gateway, /etc/tensorferry/pipelines.yaml, "--name=$(POD_NAME)"]
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics-0, containerPort: {{ int $gateway.metricsPort }}}
            {{- if $gateway.httpPort }}
            - {name: http, containerPort: 8000}
            {{- end }}
          {{- /* Until the Service has stopped sending it connections. */}}
          lifecycle:
            preStop: {exec: {command: [sleep, "{{ int $gateway.lingerSeconds }}"]}}
          {{- include "tensorferry.container" (dict "root" . "process" $gateway) | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tensorferry.metadata" (list . "gateway") | nindent 2 }}
spec:
  type: {{ $gateway.serviceType }}
  {{- with $gateway.externalTrafficPolicy }}
  externalTrafficPolicy: {{ . }}
  {{- end }}
  selector:
    {{- include "tensorferry.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int $gateway.port }}, targetPort: grpc}
    {{- with $gateway.httpPort }}
    - {name: http, port: {{ int . }}, targetPort: http}
    {{- end }}
---
{{ include "tensorferry.budget" (list . "gateway") }}
