{{- if .Values.networkPolicy.enabled }}
{{- /* Selectors match only pods. A node port that names its callers may well be meant for those. */}}
{{- $type := .Values.gateway.serviceType }}
{{- $clients := .Values.networkPolicy.clients | default list }}
{{- $outside := false }}
{{- range $clients }}{{ $outside = or $outside (hasKey . "ipBlock") }}{{ end }}
{{- if or (and (eq $type "LoadBalancer") (not $outside)) (and (eq $type "NodePort") (eq (toJson $clients) `[{"podSelector":{}}]`)) }}
{{- fail (printf "gateway: serviceType is %s, but the NetworkPolicy admits nobody from outside the cluster. Add the callers to networkPolicy.clients, as in {ipBlock: {cidr: 10.0.0.0/8}}, or 0.0.0.0/0 for everyone" $type) }}
{{- end }}
{{- $most := 1 }}
{{- range .Values.pools }}{{ $most = max $most (len .stages) }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tensorferry.metadata" (list . "ingress") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tensorferry.selector" (list . "") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "tensorferry.selector" (list . "") | nindent 14 }}
      ports:
        {{- range until (int $most) }}
        - port: {{ add 7000 . }}
        - port: {{ add 7100 . }}
        {{- end }}
    {{- /* An empty `from` would let everyone in. */}}
    {{- with .Values.networkPolicy.clients }}
    - from: {{ toJson . }}
      ports:
        - port: 8001
        {{- if $.Values.gateway.httpPort }}
        - port: 8000
        {{- end }}
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports:
        {{- range until (int $most) }}
        - port: {{ add 9464 . }}
        {{- end }}
    {{- end }}
{{- end }}
