{{- $name := include "trimtab.name" . }}
{{- if not (or .Values.kafka.brokers .Values.store.url .Values.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "trimtab.metadata" (list $ $name) | nindent 2 }}
  {{- if .Values.persistence.keep }}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
spec:
  accessModes: [ReadWriteOnce]
  {{- if kindIs "string" .Values.persistence.storageClassName }}
  storageClassName: {{ quote .Values.persistence.storageClassName }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.persistence.size }}}
{{- end }}
{{- with .Values.policy }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "trimtab.metadata" (list $ (print $name "-policy")) | nindent 2 }}
data:
  {{- dict "policy.yaml" (ternary . (toYaml .) (kindIs "string" .)) | toYaml | nindent 2 }}
{{- end }}
