{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- range $component := include "trimtab.listComponents" . | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "trimtab.metadata" (list $ .name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "trimtab.selectorLabels" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  {{- if or $policy.httpFrom .servesWebhook }}
  ingress:
    {{- with $policy.httpFrom }}
    - ports: [{port: 8080}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if .servesWebhook }}
    - ports: [{port: {{ $.Values.webhook.port }}}]
      {{- with $policy.webhookFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- with $policy.egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
