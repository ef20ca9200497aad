{{/* The settings of one process of the model. */}}
{{- define "tensorferry.settings" -}}
{{- $settings := dict "metrics.listen" (printf "0.0.0.0:%d" (int .metricsPort)) -}}
{{- range $key, $size := dict "arena.max" .arenaMi "spill.max" .spillMi "heap.max" .heapMi "pin.max" .pinMi -}}
{{- $_ := set $settings $key (printf "%dMiB" (int $size)) -}}
{{- end -}}
{{- range $key, $value := .settings }}{{ $_ := set $settings $key $value }}{{ end -}}
{{- toJson $settings -}}
{{- end -}}

{{/* The pipeline file. */}}
{{- define "tensorferry.file" -}}
{{- $model := include "tensorferry.model" . | fromJson -}}
{{- $drain := printf "%ds" (int .Values.drainSeconds) -}}
{{- $settings := deepCopy .Values.settings -}}
{{- $_ := set $settings "group" .Release.Name -}}
{{- if .Values.keys.insecure -}}
{{- $_ = set $settings "insecure" true -}}
{{- else -}}
{{- $_ = set $settings "curve.key" "/run/secrets/keys/cluster.key" -}}
{{- $_ = set $settings "curve.allow" "/run/secrets/keys/cluster.pub" -}}
{{- end -}}
version: 1
settings: {{ toJson $settings }}
{{- with $model.gateway }}
gateway:
  grpc_listen: 0.0.0.0:8001
  {{- if .httpPort }}
  http_listen: 0.0.0.0:8000
  {{- end }}
  {{- if .tracing }}
  tracing: true
  trace_one_in: {{ int .traceOneIn }}
  {{- end }}
  max_requests: {{ int .maxRequests }}
  max_bytes: {{ .maxBytes }}B
  max_message: {{ .maxMessage }}B
  request_timeout: {{ toJson .requestTimeout }}
  {{- with .stallTimeout }}
  stall_timeout: {{ toJson . }}
  {{- end }}
  {{- with .minPingInterval }}
  min_ping_interval: {{ toJson . }}
  {{- end }}
  drain_timeout: {{ $drain }}
  {{- if .insecure }}
  insecure: true
  {{- else }}
  tls_cert: /run/secrets/tls/tls.crt
  tls_key: /run/secrets/tls/tls.key
  {{- end }}
  {{- if .mutualTls }}
  tls_client_ca: /run/secrets/tls/ca.crt
  {{- end }}
  {{- if .tokenSecretName }}
  token_file: /run/secrets/token/token
  {{- end }}
  settings: {{ include "tensorferry.settings" . }}
{{- end }}
pipelines:
{{- $defined := dict }}
{{- range .Values.pipelines }}
  {{ toJson .name }}:
    inputs: {{ toJson (.inputs | default dict) }}
    outputs: {{ toJson (.outputs | default dict) }}
    {{- with .reply }}
    reply: {{ toJson . }}
    {{- end }}
    stages:
    {{- range .stages }}
    {{- $placed := include "tensorferry.placed" . | fromJson }}
    {{- $name := $placed.name }}
    {{- if hasKey $defined $name }}
      - {{ ternary $name $placed (eq (len $placed) 1) | toJson }}
    {{- else }}
    {{- $_ = set $defined $name true }}
    {{- with get $model.stages $name }}
      - name: {{ toJson .name }}
        {{- range $key, $value := omit $placed "name" }}
        {{ $key }}: {{ toJson $value }}
        {{- end }}
        {{- with .batch }}
        batch: {{ toJson . }}
        {{- end }}
        handler: {{ toJson .handler }}
        options: {{ toJson .options }}
        concurrency: {{ int .concurrency }}
        {{- with .callTimeout }}
        call_timeout: {{ toJson . }}
        {{- end }}
        drain_timeout: {{ $drain }}
        replicas: ["dns://{{ include "tensorferry.name" (list $ .pool) }}.{{ $.Release.Namespace }}.svc:{{ int .port }}"]
        settings: {{ include "tensorferry.settings" . }}
    {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end -}}
