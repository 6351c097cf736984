{{- /*
A hook that leaves no released pod behind. It runs after the evictor has lost its right to patch pods, so that no surge
can start later, and therefore has a service account of its own, which exists only while it runs.
*/}}
{{- $name := printf "%s-end-surges" (include "trimtab.name" .) }}
{{- $canSurge := include "trimtab.canSurge" . }}
{{- $hook := "" }}
{{- if $canSurge }}
{{- $hook = "post-delete" }}
{{- else if .Values.endSurges }}
{{- $hook = "post-install,post-upgrade" }}
{{- else if .Release.IsUpgrade }}
{{- /* The previous revision's evictor, in either layout. `lookup` finds nothing under `helm template`. */}}
{{- range $suffix := list "" "-evictor" }}
{{- $role := lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" (print (include "trimtab.name" $) $suffix) }}
{{- if dig "metadata" "annotations" "trimtab.io/surge" "" $role }}{{ $hook = "post-upgrade" }}{{ end }}
{{- end }}
{{- end }}

{{- if $hook }}
{{- $annotations := dict "helm.sh/hook" $hook "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- /* In order of weight: the policy, then the right that it limits, then the Job. */}}
{{- include "trimtab.patchGuard" (dict "root" . "name" $name "allowsRelease" true "annotations" (merge (dict "helm.sh/hook-weight" "-2") $annotations)) }}
{{- $metadata := include "trimtab.metadata" (list . $name) | fromYaml }}
{{- $rbacMetadata := merge (dict "annotations" (merge (dict "helm.sh/hook-weight" "-1") $annotations)) $metadata }}
{{- $component := merge (dict "name" $name "componentLabel" "end-surges") .Values.pod }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- toYaml $rbacMetadata | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- toYaml (omit $rbacMetadata "namespace") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [apps], resources: [deployments, replicasets], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- toYaml (omit $rbacMetadata "namespace") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- if and .Values.networkPolicy.enabled .Values.networkPolicy.egress }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- toYaml $rbacMetadata | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "trimtab.selectorLabels" (list . $component) | nindent 6 }}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml .Values.networkPolicy.egress | nindent 4 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- toYaml (merge (dict "annotations" $annotations) $metadata) | nindent 2 }}
spec:
  backoffLimit: 1
  template:
    {{- include "trimtab.podMetadata" (list . $component $component.annotations) | nindent 4 }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: true
      restartPolicy: Never
      {{- include "trimtab.commonPodSpec" (list . $component) | nindent 6 }}
      containers:
        - name: trimtab
          args: [restore, --all-namespaces, --surges-only]
          {{- with $component.env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- include "trimtab.commonContainerSpec" (list . $component) | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: 64Mi}}
{{- end }}
