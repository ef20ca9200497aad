{{/* A size, as a number of MiB. */}}
{{- define "tensorferry.mebibytes" -}}
{{- mul (atoi (regexFind "^[0-9]+" .)) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 .)) -}}
{{- end -}}

{{/* The size that was given, or else the one needed. Takes `given`, `needed`, `what` and `sum`. */}}
{{- define "tensorferry.atLeast" -}}
{{- $size := .given | default (printf "%dMi" (int .needed)) | include "tensorferry.mebibytes" | int -}}
{{- if lt $size (int .needed) -}}
{{- fail (printf "%s is %dMi, but must be at least %s = %dMi" .what $size .sum (int .needed)) -}}
{{- end -}}
{{- $size -}}
{{- end -}}

{{/* Adds a container's sizes in MiB to `.process`. `.requests` is what the gateway holds of them. */}}
{{- define "tensorferry.size" -}}
{{- $p := .process -}}
{{- range list "arena" "spill" "heap" "processMemory" -}}
{{- $_ := set $p (print . "Mi") (get $p . | include "tensorferry.mebibytes" | int) -}}
{{- end -}}
{{- $used := add $p.arenaMi $p.heapMi $p.processMemoryMi .requests -}}
{{- /* The library leaves a quarter of the limit free, and at most 1Gi. */ -}}
{{- $reserve := min 1024 (div (add $used 2) 3) -}}
{{- $sum := printf "arena %dMi + heap %dMi + processMemory %dMi" $p.arenaMi $p.heapMi $p.processMemoryMi -}}
{{- if .requests }}{{ $sum = printf "%s + (maxBytes + 2 x maxMessage) %dMi" $sum .requests }}{{ end -}}
{{- $limit := dict "given" $p.memoryLimit "needed" (add $used $reserve) "what" (print .what ": memoryLimit") "sum" (printf "%s + reserve %dMi" $sum $reserve) -}}
{{- $_ := set $p "memoryMi" (include "tensorferry.atLeast" $limit | int) -}}
{{- end -}}

{{/* Adds a pod's sizes in MiB to `.pod`, from those of its `.processes`. */}}
{{- define "tensorferry.sizePod" -}}
{{- $top := . -}}
{{- range list (list "shmSize" "arenaMi" "arena") (list "spillSize" "spillMi" "spill") (list "nodeMemory" "memoryMi" "memoryLimit") -}}
{{- $key := index . 0 }}{{ $field := index . 1 }}{{ $word := index . 2 -}}
{{- $total := 0 }}{{ $terms := list -}}
{{- range $top.processes -}}
{{- $total = add $total (get . $field) -}}
{{- $terms = append $terms (printf "%s's %s %dMi" .name $word (get . $field)) -}}
{{- end -}}
{{- $size := dict "given" (get $top.pod $key) "needed" $total "what" (printf "%s: %s" $top.what $key) "sum" (join " + " $terms) -}}
{{- $_ := set $top.pod (print $key "Mi") (include "tensorferry.atLeast" $size | int) -}}
{{- end -}}
{{- end -}}

{{/* Fills `.into` with `.from`, key by key. Unlike with `merge`, a 0 or an empty list counts. */}}
{{- define "tensorferry.fill" -}}
{{- range $key, $value := .from }}{{ if not (hasKey $.into $key) }}{{ $_ := set $.into $key $value }}{{ end }}{{ end -}}
{{- end -}}

{{/* A stage of a pipeline, which may be a bare name, as a JSON object. */}}
{{- define "tensorferry.placed" -}}
{{- ternary (dict "name" .) . (kindIs "string" .) | toJson -}}
{{- end -}}

{{/* Nothing, one name or several, as a JSON list. */}}
{{- define "tensorferry.list" -}}
{{- ternary (list .) (. | default list) (kindIs "string" .) | toJson -}}
{{- end -}}

{{/* Adds `kind` to a pool, and settles its `maxUnavailable`. */}}
{{- define "tensorferry.rollout" -}}
{{- $replicas := toString .replicas -}}
{{- $_ := set . "kind" (ternary "DaemonSet" "Deployment" (eq $replicas "")) -}}
{{- if eq (toString .maxUnavailable) "" -}}
{{- $_ = set . "maxUnavailable" (ternary 0 1 (has $replicas (list "1" "auto"))) -}}
{{- end -}}
{{- end -}}

{{/* The pools and the gateway, with defaults, ports and sizes, as JSON. It fails unless they fit. */}}
{{- define "tensorferry.model" -}}
{{- $pools := deepCopy .Values.pools }}{{ $stages := dict }}{{ $names := list "gateway" }}{{ $used := list -}}
{{- range $pipeline := .Values.pipelines -}}
{{- $earlier := list -}}
{{- range .stages -}}
{{- $placed := include "tensorferry.placed" . | fromJson -}}
{{- range include "tensorferry.list" $placed.from | fromJsonArray -}}
{{- if not (has . (append $earlier "$client")) }}{{ fail (printf "pipeline %s: %s is from %s, which is neither an earlier stage nor $client" $pipeline.name $placed.name .) }}{{ end -}}
{{- end -}}
{{- $earlier = append $earlier $placed.name -}}
{{- end -}}
{{- range include "tensorferry.list" .reply | fromJsonArray -}}
{{- if not (has . $earlier) }}{{ fail (printf "pipeline %s: its reply %s is none of its stages" $pipeline.name .) }}{{ end -}}
{{- end -}}
{{- $used = concat $used $earlier -}}
{{- end -}}
{{- range $pool := $pools -}}
{{- if has .name $names }}{{ fail (printf "the name %s cannot be given to another pool" .name) }}{{ end -}}
{{- $names = append $names .name -}}
{{- include "tensorferry.fill" (dict "into" $pool "from" $.Values.poolDefaults) -}}
{{- /* `helm upgrade --reuse-values` has only the defaults of the chart that was installed. */ -}}
{{- include "tensorferry.fill" (dict "into" $pool "from" (dict "replicas" "" "maxUnavailable" "")) -}}
{{- include "tensorferry.rollout" $pool -}}
{{- range $index, $stage := .stages -}}
{{- if hasKey $stages .name }}{{ fail (printf "stage %s is defined twice" .name) }}{{ end -}}
{{- if not (has .name $used) }}{{ fail (printf "stage %s is in no pipeline" .name) }}{{ end -}}
{{- include "tensorferry.fill" (dict "into" $stage "from" $.Values.stageDefaults) -}}
{{- include "tensorferry.size" (dict "process" $stage "requests" 0 "what" (print "stage " .name)) -}}
{{- if gt (int .gpus) (int ($pool.sharedGpus | default 64)) }}{{ fail (printf "stage %s has %d gpus, and its pool only %d sharedGpus" .name (int .gpus) (int $pool.sharedGpus)) }}{{ end -}}
{{- $_ := set $stage "pool" $pool.name -}}
{{- $_ = set $stage "sharesGpus" (and .gpus $pool.sharedGpus) -}}
{{- if .rdma -}}
{{- $paths := .settings.paths | default $.Values.settings.paths | default "shm,file,inline" | toStrings | join "," -}}
{{- $_ = set $stage "settings" (merge (dict "paths" (append (regexFindAll "[^, ]+" $paths -1) "rdma" | uniq)) .settings) -}}
{{- end -}}
{{- /* Upgrades and disruption budgets go by readiness, so it waits until gateways can know the pod. */ -}}
{{- $_ = set $stage "readyAfter" (add 10 (ternary $.Values.dnsCacheSeconds 30 (hasKey $.Values "dnsCacheSeconds"))) -}}
{{- $_ = set $stage "port" (add 7000 $index) -}}
{{- $_ = set $stage "payloadPort" (add 7100 $index) -}}
{{- $_ = set $stage "metricsPort" (add 9464 $index) -}}
{{- $_ = set $stages .name $stage -}}
{{- end -}}
{{- include "tensorferry.sizePod" (dict "pod" $pool "processes" .stages "what" (print "pool " .name)) -}}
{{- range .stages }}{{ $_ := set . "pinMi" $pool.shmSizeMi }}{{ end -}}
{{- end -}}
{{- range $used }}{{ if not (hasKey $stages .) }}{{ fail (printf "a pipeline has stage %s, which is in no pool" .) }}{{ end }}{{ end -}}

{{- $gateway := deepCopy .Values.gateway -}}
{{- $_ := set $gateway "name" "gateway" -}}
{{- include "tensorferry.fill" (dict "into" $gateway "from" (dict "lingerSeconds" 5)) -}}
{{- if eq (int $gateway.httpPort) (int $gateway.port) }}{{ fail "gateway: httpPort and port must differ" }}{{ end -}}
{{- if and $gateway.externalTrafficPolicy (eq $gateway.serviceType "ClusterIP") }}{{ fail "gateway: externalTrafficPolicy needs the serviceType NodePort or LoadBalancer" }}{{ end -}}
{{- $bytes := include "tensorferry.mebibytes" $gateway.maxBytes | int -}}
{{- $message := include "tensorferry.mebibytes" $gateway.maxMessage | int -}}
{{- if or (lt $bytes 16) (lt $message 2) (gt $message 2000) }}{{ fail "gateway: maxBytes is from 16Mi, and maxMessage from 2Mi to 2000Mi" }}{{ end -}}
{{- include "tensorferry.size" (dict "process" $gateway "requests" (add $bytes (mul 2 $message)) "what" "gateway") -}}
{{- if gt $bytes (add $gateway.arenaMi $gateway.spillMi) -}}
{{- fail (printf "gateway: maxBytes is %dMi, but its inputs must fit arena %dMi + spill %dMi = %dMi" $bytes $gateway.arenaMi $gateway.spillMi (add $gateway.arenaMi $gateway.spillMi)) -}}
{{- end -}}
{{- if and $gateway.mutualTls $gateway.insecure }}{{ fail "gateway: mutualTls needs TLS, which insecure turns off" }}{{ end -}}
{{- include "tensorferry.sizePod" (dict "pod" $gateway "processes" (list $gateway) "what" "gateway") -}}
{{- $_ = set $gateway "pinMi" $gateway.arenaMi -}}
{{- $_ = set $gateway "metricsPort" 9464 -}}
{{- toJson (dict "pools" $pools "stages" $stages "gateway" $gateway) -}}
{{- end -}}
