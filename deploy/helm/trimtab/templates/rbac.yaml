{{- /* Both rule templates take (list $ COMPONENT) and return the RBAC rules of its services. */}}
{{- define "trimtab.clusterRules" }}
{{- $ := first . }}{{ $component := index . 1 }}{{ $values := $.Values }}
{{- if has "watcher" $component.services }}
- apiGroups: [""]
  resources:
    [limitranges, namespaces, nodes, persistentvolumeclaims, persistentvolumes, pods, replicationcontrollers,
     resourcequotas, services]
  verbs: [list, watch]
- {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [list, watch]}
- {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [list, watch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [list, watch]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
- {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
- apiGroups: [autoscaling.k8s.io]
  resources: [verticalpodautoscalers, verticalpodautoscalercheckpoints]
  verbs: [list, watch]
{{- /* Leases show whether the Vertical Pod Autoscaler's own components are still active. */}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
- {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [list]}
{{- range $values.workloadKinds }}
{{- $kind := splitn "." 2 . }}
- {apiGroups: [{{ $kind._1 }}], resources: [{{ $kind._0 }}], verbs: [list, watch]}
- {apiGroups: [{{ $kind._1 }}], resources: [{{ $kind._0 }}/scale], verbs: [get]}
{{- end }}
{{- end }}
{{- if and $component.needsToken (not (has "watcher" $component.services)) }}
{{- /* The UID of kube-system identifies the cluster. */}}
- {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [list]}
{{- end }}
{{- if has "evictor" $component.services }}
- {apiGroups: [""], resources: [pods], verbs: [get]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list]}
{{- if regexMatch "KubernetesMetrics|metricsServer" (toString $values.policy) }}
- {apiGroups: [metrics.k8s.io], resources: [nodes], verbs: [list]}
- {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [get]}
{{- end }}
{{- if not $values.dryRun }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
{{- if or $values.deletionCost (include "trimtab.canSurge" $) }}
- {apiGroups: [""], resources: [pods], verbs: [patch]}
{{- end }}
{{- end }}
{{- end }}
{{- if and (has "reporter" $component.services) (not $values.dryRun) }}
- {apiGroups: [autoscaling.k8s.io], resources: [verticalpodautoscalers/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
{{- if and $component.servesWebhook (not $values.webhook.certManager.enabled) }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ include "trimtab.name" $ }}]
  verbs: [get, update]
{{- end }}
{{- end }}

{{- define "trimtab.namespaceRules" }}
{{- $ := first . }}{{ $component := index . 1 }}
{{- with $component.leases }}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ join ", " . }}], verbs: [get, update]}
{{- /* Needed to recreate a deleted Lease. RBAC cannot limit `create` by name. */}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
{{- end }}
{{- if and $component.servesWebhook (not $.Values.webhook.certManager.enabled) }}
- {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "trimtab.name" $ }}-webhook], verbs: [get, update]}
{{- end }}
{{- end }}

{{- range $component := include "trimtab.listComponents" . | fromJsonArray }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "trimtab.metadata" (list $ .name) | nindent 2 }}
  {{- with .serviceAccountAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- range $kind, $template := dict "ClusterRole" "trimtab.clusterRules" "Role" "trimtab.namespaceRules" }}
{{- $metadata := include "trimtab.metadata" (list $ $component.name) | fromYaml }}
{{- if eq $kind "ClusterRole" }}{{ $metadata = omit $metadata "namespace" }}{{ end }}
{{- with include $template (list $ $component) | trim }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
  {{- if and (eq $kind "ClusterRole") (has "evictor" $component.services) (include "trimtab.canSurge" $) }}
  {{- /* Tells the upgrade that removes this right to run the hook in end-surges.yaml. */}}
  annotations: {trimtab.io/surge: "true"}
  {{- end }}
rules:
  {{- nindent 2 . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $component.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $component.name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
{{- range .leases }}
---
{{- /* Part of the release, so that uninstalling removes it. */}}
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "trimtab.metadata" (list $ .) | nindent 2 }}
{{- end }}
{{- end }}
