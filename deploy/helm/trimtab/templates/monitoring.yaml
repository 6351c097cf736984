{{- $monitoring := .Values.monitoring }}
{{- $metadata := include "trimtab.metadata" (list $ (include "trimtab.name" .)) | fromYaml }}
{{- $metadata = merge $metadata (dict "labels" $monitoring.labels) }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "trimtab.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      honorLabels: true  # Keeps the label `namespace` of --namespace-metrics.
{{- end }}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- merge (dict "name" (print $metadata.name "-dashboard") "labels" (dict "grafana_dashboard" "1")) $metadata | toYaml | nindent 2 }}
data:
  trimtab.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
