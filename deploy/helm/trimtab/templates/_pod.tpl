{{/* Each template in this file takes (list $ COMPONENT). */}}

{{- define "trimtab.args" -}}
{{- $ := first . }}{{ $component := index . 1 }}{{ $values := $.Values }}{{ $name := include "trimtab.name" $ -}}
- run
{{- range $component.services }}
- {{ . }}
{{- end }}
- --listen=0.0.0.0:8080
- --own-namespace={{ $.Release.Namespace }}
{{- if $component.usesStore }}
- {{ printf "--store=%s" (default "/var/lib/trimtab" $values.store.url) | quote }}
{{- end }}
{{- if ne $values.kind "Deployment" }}
- --once
{{- end }}
{{- with $values.defaultUpdateMode }}
- --default-update-mode={{ . }}
{{- end }}
{{- if ne (int $values.maxNodeUtilizationPercent) 90 }}
- --max-node-utilization-percent={{ $values.maxNodeUtilizationPercent }}
{{- end }}
{{- if $values.policy }}
- --policy=/etc/trimtab/policy/policy.yaml
{{- end }}
{{- range $flag, $value := merge (dict "rebalance" $values.rebalance "consolidate" $values.consolidate "dry-run" $values.dryRun "deletion-cost" $values.deletionCost "surge" $values.surge "request-nodes" $values.requestNodes) $values.settings }}
{{- if kindIs "slice" $value }}
{{- range $value }}
- {{ printf "--%s=%s" $flag . | quote }}
{{- end }}
{{- else if not (kindIs "bool" $value) }}
- {{ printf "--%s=%v" $flag $value | quote }}
{{- else if $value }}
- --{{ $flag }}
{{- end }}
{{- end }}
{{- range $scheduler, $strategy := $values.schedulers }}
- {{ printf "--scheduler=%s=%s" $scheduler $strategy | quote }}
{{- end }}
{{- if has "watcher" $component.services }}
{{- range $values.workloadKinds }}
- --workload-kind={{ . }}
{{- end }}
{{- end }}
{{- if $component.servesWebhook }}
- --webhook-service={{ $name }}-webhook
- --webhook-target-port={{ $values.webhook.port }}
- --webhook-configuration={{ $name }}
- --drain-timeout={{ $values.webhook.drainSeconds | int }}s
{{- if $values.webhook.certManager.enabled }}
- --webhook-cert-dir=/etc/trimtab/webhook
{{- else }}
- --webhook-secret={{ $name }}-webhook
{{- end }}
{{- end }}
{{- with $component.kafka }}
{{- if .brokers }}
- {{ printf "--kafka=%s" .brokers | quote }}
{{- if kindIs "bool" $values.kafka.tls }}
- {{ ternary "--kafka-tls" "--no-kafka-tls" $values.kafka.tls }}
{{- end }}
{{- if .caSecret }}
- --kafka-ca-file=/etc/trimtab/kafka-ca/ca.crt
{{- end }}
{{- if .certificateSecret }}
- --kafka-cert-file=/etc/trimtab/kafka-client/tls.crt
- --kafka-key-file=/etc/trimtab/kafka-client/tls.key
{{- end }}
{{- if .saslMechanism }}
- --kafka-sasl-mechanism={{ .saslMechanism }}
{{- end }}
{{- if .saslSecret }}
- --kafka-password-file=/etc/trimtab/kafka-sasl/password
{{- end }}
{{- range $flag, $value := dict "token-url" .tokenUrl "token-file" .tokenFile "token-scope" .tokenScope "aws-region" .awsRegion "compression" .compression }}
{{- if $value }}
- {{ printf "--kafka-%s=%s" $flag $value | quote }}
{{- end }}
{{- end }}
{{- range $extension, $value := .saslExtensions }}
- {{ printf "--kafka-sasl-extension=%s=%s" $extension $value | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Volume sources by name. */}}
{{- define "trimtab.volumes" -}}
{{- $ := first . }}{{ $component := index . 1 }}{{ $values := $.Values }}{{ $name := include "trimtab.name" $ -}}
tmp: {emptyDir: {sizeLimit: 64Mi}}
{{- if and $component.usesStore (not $values.store.url) }}
state: {persistentVolumeClaim: {claimName: {{ default $name $values.persistence.existingClaim | quote }}}}
{{- end }}
{{- if $values.policy }}
policy: {configMap: {name: {{ $name }}-policy}}
{{- end }}
{{- if and $component.servesWebhook $values.webhook.certManager.enabled }}
webhook: {secret: {secretName: {{ $name }}-webhook-tls}}
{{- end }}
{{- with $component.kafka.caSecret }}
kafka-ca: {secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
{{- end }}
{{- with $component.kafka.certificateSecret }}
kafka-client: {secret: {secretName: {{ quote . }}}}
{{- end }}
{{- with $component.kafka.saslSecret }}
kafka-sasl: {secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end }}

{{/* Also takes the pod's annotations. */}}
{{- define "trimtab.podMetadata" -}}
metadata:
  labels:
    {{- merge (include "trimtab.selectorLabels" . | fromYaml) (index . 1).labels | toYaml | nindent 4 }}
  {{- with index . 2 }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* These two have the fields that the services share with the hook in end-surges.yaml. */}}
{{- define "trimtab.commonPodSpec" -}}
{{- $values := (first .).Values }}{{ $component := index . 1 }}
{{- /* Service links would define TRIMTAB_… variables, which Trimtab would read as settings. */ -}}
enableServiceLinks: false
securityContext:
  {{- $restrictedContext := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
  {{- merge $restrictedContext $component.securityContext | toYaml | nindent 2 }}
{{- range $key, $value := pick $component "priorityClassName" "nodeSelector" "tolerations" "affinity" | merge (pick $values "imagePullSecrets") }}
{{- if $value }}
{{- dict $key $value | toYaml | nindent 0 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "trimtab.commonContainerSpec" -}}
{{- $ := first . -}}
image: {{ printf "%s:%s" $.Values.image.repository (default $.Chart.AppVersion $.Values.image.tag) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
resources:
  {{- include "trimtab.resources" . | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "trimtab.podTemplate" -}}
{{- $ := first . }}{{ $component := index . 1 }}{{ $values := $.Values }}
{{- $volumes := include "trimtab.volumes" . | fromYaml }}
{{- $writableMountPaths := dict "tmp" "/tmp" "state" "/var/lib/trimtab" }}
{{- $env := $component.env }}
{{- with $component.kafka.saslSecret }}
{{- $source := dict "secretKeyRef" (dict "name" . "key" "username") }}
{{- $env = prepend $env (dict "name" "TRIMTAB_KAFKA_USERNAME" "valueFrom" $source) }}
{{- end }}
{{- $annotations := deepCopy $component.annotations }}
{{- with $values.policy }}{{ $_ := set $annotations "checksum/policy" (toJson . | sha256sum) }}{{ end -}}
{{ include "trimtab.podMetadata" (list $ $component $annotations) }}
spec:
  serviceAccountName: {{ $component.name }}
  automountServiceAccountToken: {{ $component.needsToken }}
  {{- if $component.servesWebhook }}
  terminationGracePeriodSeconds: {{ add $values.webhook.drainSeconds 30 }}
  {{- end }}
  {{- if ne $values.kind "Deployment" }}
  restartPolicy: Never
  {{- end }}
  {{- include "trimtab.commonPodSpec" . | nindent 2 }}
  {{- if $values.kafka.brokers }}
  topologySpreadConstraints:
    {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
    - topologyKey: {{ . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      matchLabelKeys: [pod-template-hash]
      labelSelector:
        matchLabels:
          {{- include "trimtab.selectorLabels" (list $ $component) | nindent 10 }}
    {{- end }}
  {{- end }}
  containers:
    - name: trimtab
      {{- include "trimtab.commonContainerSpec" . | nindent 6 }}
      args:
        {{- include "trimtab.args" . | nindent 8 }}
      {{- with $env }}
      env:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if and $component.usesStore $values.store.secret }}
      envFrom:
        - secretRef: {name: {{ quote $values.store.secret }}}
      {{- end }}
      ports:
        - {name: http, containerPort: 8080}
        {{- if $component.servesWebhook }}
        - {name: webhook, containerPort: {{ $values.webhook.port }}}
        {{- end }}
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 150
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
      volumeMounts:
        {{- range $volume, $_ := $volumes }}
        - name: {{ $volume }}
          mountPath: {{ get $writableMountPaths $volume | default (print "/etc/trimtab/" $volume) }}
          readOnly: {{ not (hasKey $writableMountPaths $volume) }}
        {{- end }}
        {{- with $component.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    {{- range $volume, $source := $volumes }}
    - name: {{ $volume }}
      {{- toYaml $source | nindent 6 }}
    {{- end }}
    {{- with $component.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
