{{- define "trimtab.name" -}}
{{- ternary .Release.Name (printf "%s-trimtab" .Release.Name) (contains "trimtab" .Release.Name) | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "trimtab.labels" -}}
app.kubernetes.io/name: trimtab
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ NAME). */}}
{{- define "trimtab.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "trimtab.labels" (first .) | nindent 2 }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "trimtab.selectorLabels" -}}
{{ include "trimtab.labels" (first .) }}
app.kubernetes.io/component: {{ (index . 1).componentLabel }}
{{- end }}

{{/* The services that run, as a JSON list. A Job only rebalances, and a dry run has no webhook. */}}
{{- define "trimtab.listServices" -}}
{{- $services := list "watcher" "topology" "evictor" "reporter" }}
{{- if eq .Values.kind "Deployment" }}
{{- $services = list "watcher" "recommender" "updater" "topology" "evictor" "admission" "reporter" "console" }}
{{- end }}
{{- range $name, $service := .Values.services }}
{{- if or (not $service.enabled) (and $.Values.dryRun (eq $name "admission")) }}
{{- $services = without $services $name }}
{{- end }}
{{- end }}
{{- toJson $services }}
{{- end }}

{{/*
The components to deploy, as a JSON list. A component is one pod template with its own service account: one per service
on Kafka, otherwise one for all services. Replicas of a component with `isSingleton` must never run concurrently.
*/}}
{{- define "trimtab.listComponents" -}}
{{- $name := include "trimtab.name" . }}
{{- $services := include "trimtab.listServices" . | fromJsonArray }}
{{- $components := list (dict "name" $name "componentLabel" "embedded" "services" $services "replicas" 1) }}
{{- if .Values.kafka.brokers }}
{{- $components = list }}
{{- range $services }}
{{- $identity := dict "name" (printf "%s-%s" $name .) "componentLabel" . "services" (list .) }}
{{- $components = append $components (merge $identity (index $.Values.services .)) }}
{{- end }}
{{- end }}
{{- range $component := $components }}
{{- range $key, $value := $.Values.pod }}
{{- if not (hasKey $component $key) }}{{ $_ := set $component $key $value }}{{ end }}
{{- end }}
{{- $_ := set $component "kafka" (merge (dict) (default (dict) $component.kafka) $.Values.kafka) }}
{{- $_ := set $component "servesWebhook" (has "admission" $component.services) }}
{{- $_ := merge $component (dict "needsToken" $component.servesWebhook "leases" (list) "isSingleton" (not $.Values.kafka.brokers)) }}
{{- range list "watcher" "evictor" "reporter" }}
{{- if has . $component.services }}
{{- $_ := set $component "needsToken" true }}
{{- if $.Values.dryRun }}
{{- /* A dry run takes no Lease, so a second replica would be active, not a standby. */}}
{{- $_ := set $component "isSingleton" true }}
{{- $_ := set $component "replicas" (min 1 $component.replicas) }}
{{- else if or $.Values.kafka.brokers (ne . "watcher") }}
{{- $_ := set $component "leases" (append $component.leases (print "trimtab-" .)) }}
{{- end }}
{{- end }}
{{- end }}
{{- $_ := set $component "usesStore" (has $component.componentLabel (list "embedded" "recommender")) }}
{{- end }}
{{- toJson $components }}
{{- end }}

{{/* Not empty if an evictor may release pods. */}}
{{- define "trimtab.canSurge" -}}
{{- if and (or .Values.surge .Values.requestNodes) .Values.services.evictor.enabled (not .Values.dryRun) }}true{{ end }}
{{- end }}
