{{/*
Every pod mounts the whole pipeline file, and reads it once. Its annotation has a checksum of the
parts that it uses, so that it restarts when those change, and only then.
*/}}

{{/* A worker learns the graph from each request. Takes `root` and `pool`. */}}
{{- define "tensorferry.poolChecksum" -}}
{{- $file := include "tensorferry.file" .root | fromYaml -}}
{{- $stages := dict -}}
{{- range $file.pipelines }}{{ range .stages -}}
{{- if and (kindIs "map" .) (hasKey . "handler") -}}
{{- $_ := set . "call_timeout" (.call_timeout | default $file.gateway.request_timeout) -}}
{{- $_ = set $stages .name (omit . "from" "when" "join") -}}
{{- end -}}
{{- end }}{{ end -}}
{{- $used := list $file.settings -}}
{{- range .pool.stages }}{{ $used = append $used (get $stages .name) }}{{ end -}}
{{- toJson $used | sha256sum -}}
{{- end -}}

{{/* A gateway compares each worker's handler, options, concurrency and batch with its own file's. */}}
{{- define "tensorferry.gatewayChecksum" -}}
{{- $file := include "tensorferry.file" . | fromYaml -}}
{{- range $file.pipelines }}{{ range $stage := .stages -}}
{{- if kindIs "map" $stage -}}
{{- range list "settings" "call_timeout" "drain_timeout" }}{{ $_ := unset $stage . }}{{ end -}}
{{- end -}}
{{- end }}{{ end -}}
{{- toJson $file | sha256sum -}}
{{- end -}}
