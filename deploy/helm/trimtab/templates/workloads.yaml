{{- define "trimtab.jobSpec" -}}
backoffLimit: 2
activeDeadlineSeconds: {{ (first .).Values.jobDeadlineSeconds | int }}
template:
  {{- include "trimtab.podTemplate" . | nindent 2 }}
{{- end }}

{{- range $component := include "trimtab.listComponents" . | fromJsonArray }}
{{- $arguments := list $ $component }}
---
{{- if eq $.Values.kind "Job" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job's pod template is immutable, so each upgrade creates a new Job. */}}
  {{- include "trimtab.metadata" (list $ (printf "%s-%d" .name $.Release.Revision)) | nindent 2 }}
spec:
  {{- include "trimtab.jobSpec" $arguments | nindent 2 }}
{{- else if eq $.Values.kind "CronJob" }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "trimtab.metadata" (list $ .name) | nindent 2 }}
spec:
  schedule: {{ quote $.Values.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      {{- include "trimtab.jobSpec" $arguments | nindent 6 }}
{{- else }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "trimtab.metadata" (list $ .name) | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  {{- if .isSingleton }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      {{- include "trimtab.selectorLabels" $arguments | nindent 6 }}
  template:
    {{- include "trimtab.podTemplate" $arguments | nindent 4 }}
{{- end }}
{{- if gt (int .replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "trimtab.metadata" (list $ .name) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "trimtab.selectorLabels" $arguments | nindent 6 }}
{{- end }}
{{- if has "console" .services }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "trimtab.metadata" (list $ (print (include "trimtab.name" $) "-console")) | nindent 2 }}
spec:
  selector:
    {{- include "trimtab.selectorLabels" $arguments | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- end }}
{{- end }}
