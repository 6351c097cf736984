{{- /* The release owns these objects, so uninstalling removes them. Admission only writes the certificate. */}}
{{- $name := include "trimtab.name" . }}
{{- $service := print $name "-webhook" }}
{{- $webhook := .Values.webhook }}
{{- range $component := include "trimtab.listComponents" . | fromJsonArray }}
{{- if .servesWebhook }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "trimtab.metadata" (list $ $service) | nindent 2 }}
spec:
  selector:
    {{- include "trimtab.selectorLabels" (list $ $component) | nindent 4 }}
  ports:
    - {name: webhook, port: {{ $webhook.port }}, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels:
    {{- include "trimtab.labels" $ | nindent 4 }}
  {{- if $webhook.certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ $.Release.Namespace }}/{{ $service }}
  {{- end }}
webhooks:
  {{- range list "pods" "autoscalers" }}
  - name: {{ . }}.trimtab.io
    rules:
      {{- if eq . "pods" }}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      {{- else }}
      - apiGroups: [autoscaling.k8s.io]
        apiVersions: [v1, v1beta2, v1beta1]
        operations: [CREATE, UPDATE]
        resources: [verticalpodautoscalers]
      {{- end }}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ list "kube-system" $.Release.Namespace | uniq | toJson }}
    clientConfig:
      service: {name: {{ $service }}, namespace: {{ quote $.Release.Namespace }}, port: {{ $webhook.port }}, path: /admit}
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: {{ $webhook.timeoutSeconds }}
    reinvocationPolicy: IfNeeded
  {{- end }}
---
{{- if $webhook.certManager.enabled }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "trimtab.metadata" (list $ $service) | nindent 2 }}
spec:
  secretName: {{ $service }}-tls
  dnsNames: [{{ $service }}.{{ $.Release.Namespace }}.svc]
  issuerRef: {{ $webhook.certManager.issuerRef | default (dict "name" $service) | toJson }}
{{- if not $webhook.certManager.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "trimtab.metadata" (list $ $service) | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
---
{{- /* cert-manager populates this Secret. If it also created it, uninstalling would not remove it. */}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "trimtab.metadata" (list $ (print $service "-tls")) | nindent 2 }}
{{- else }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "trimtab.metadata" (list $ $service) | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
