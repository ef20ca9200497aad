{{/* These three take a list: the root, and a component's name. */}}
{{- define "tensorferry.name" -}}
{{- $name := printf "%s-%s" (first .).Release.Name (last .) -}}
{{- if gt (len $name) 63 }}{{ fail (printf "the name %s is over 63 characters. Shorten the release's or the pool's" $name) }}{{ end -}}
{{- $name -}}
{{- end -}}

{{- define "tensorferry.selector" -}}
app.kubernetes.io/name: tensorferry
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ quote . }}
{{- end }}
{{- end -}}

{{- define "tensorferry.metadata" -}}
name: {{ include "tensorferry.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "tensorferry.selector" . | nindent 2 }}
{{- end -}}

{{/* Lets a node's drain take one pod of a Deployment at a time. Takes the same list. */}}
{{- define "tensorferry.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tensorferry.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "tensorferry.selector" . | nindent 6 }}
{{- end -}}

{{/* A pod's template, up to its last volume. Takes `root`, `pod` and `checksum`. */}}
{{- define "tensorferry.pod" -}}
{{- $values := .root.Values -}}
metadata:
  labels:
    {{- include "tensorferry.selector" (list .root .pod.name) | nindent 4 }}
  annotations:
    checksum/pipelines: {{ quote .checksum }}
    {{- with .pod.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $values.drainSeconds 10 (max 5 .pod.lingerSeconds) }}
  imagePullSecrets: {{ toJson $values.imagePullSecrets }}
  nodeSelector: {{ toJson .pod.nodeSelector }}
  affinity: {{ toJson .pod.affinity }}
  tolerations: {{ toJson .pod.tolerations }}
  {{- with .pod.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  {{- if .pod.sharedGpus }}
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: {{ include "tensorferry.name" (list .root .pod.name) }}}
  {{- end }}
  {{- /* No fsGroup: it would open run_dir to the group, and endpoints refuse that. */}}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    seccompProfile: {type: RuntimeDefault}
  volumes:
    - name: shm
      {{- if .pod.hostPath }}
      hostPath: {path: {{ quote .pod.hostPath }}, type: Directory}
      {{- else }}
      emptyDir: {medium: Memory, sizeLimit: {{ int .pod.shmSizeMi }}Mi}
      {{- end }}
    {{- /* Passing these limits evicts the pod, and the same volume is the handlers' /tmp. */}}
    - name: spill
      emptyDir: {sizeLimit: {{ add .pod.spillSizeMi 1024 }}Mi}
    - name: pipelines
      configMap: {name: {{ include "tensorferry.name" (list .root "pipelines") }}}
    {{- if not $values.keys.insecure }}
    - name: keys
      secret: {secretName: {{ quote $values.keys.secretName }}}
    {{- end }}
    {{- with .pod.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}

{{/* What all containers have, up to their last mount. Takes `root` and `process`. */}}
{{- define "tensorferry.container" -}}
{{- $values := .root.Values -}}
{{- with .process -}}
name: {{ quote .name }}
image: {{ .image | default $values.image | quote }}
imagePullPolicy: {{ $values.imagePullPolicy }}
command: [tensorferry]
env:
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  {{- with .env }}{{ toYaml . | nindent 2 }}{{ end }}
resources:
  requests:
    cpu: {{ quote .cpu }}
    memory: {{ int .memoryMi }}Mi
    ephemeral-storage: {{ int .spillMi }}Mi
  limits:
    memory: {{ int .memoryMi }}Mi
    {{- if and .gpus (not .sharesGpus) }}
    {{ quote .gpuResource }}: {{ int .gpus }}
    {{- end }}
    {{- if .rdma }}
    {{ quote .rdmaResource }}: {{ int .rdma }}
    {{- end }}
  {{- if .sharesGpus }}
  claims: [{name: gpus}]
  {{- end }}
startupProbe:
  httpGet: {path: /healthz, port: {{ int .metricsPort }}}
  periodSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /healthz, port: {{ int .metricsPort }}}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: {{ int .metricsPort }}}
  {{- with .readyAfter }}
  initialDelaySeconds: {{ int . }}
  {{- end }}
  periodSeconds: 3
  timeoutSeconds: 3
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: shm, mountPath: /dev/shm}
  - {name: spill, mountPath: /var/tmp}
  - {name: spill, mountPath: /tmp}
  - {name: pipelines, mountPath: /etc/tensorferry, readOnly: true}
  {{- if not $values.keys.insecure }}
  - {name: keys, mountPath: /run/secrets/keys, readOnly: true}
  {{- end }}
  {{- with .volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}
{{- end -}}
