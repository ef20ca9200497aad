{{- if .Values.networkPolicy.enabled }}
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
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports:
        {{- range until (int $most) }}
        - port: {{ add 9464 . }}
        {{- end }}
    {{- end }}
{{- end }}
