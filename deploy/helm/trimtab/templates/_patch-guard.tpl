{{/*
`patch` on pods could change an image. This policy limits one service account to the deletion cost and, with
`allowsRelease`, to the label `pod-template-hash` and the annotations that Trimtab writes. A released pod may also get
back the reference to the ReplicaSet that created it, for the garbage collector.
Takes (dict "root" $ "name" SERVICE_ACCOUNT "allowsRelease" BOOL "annotations" MAP).
*/}}
{{- define "trimtab.patchGuard" }}
{{- $metadata := omit (include "trimtab.metadata" (list .root .name) | fromYaml) "namespace" }}
{{- with .annotations }}{{ $_ := set $metadata "annotations" . }}{{ end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: from-the-evictor
      expression: request.userInfo.username == 'system:serviceaccount:{{ .root.Release.Namespace }}:{{ .name }}'
  variables:
    {{- range $variable, $field := dict "Labels" "labels" "Annotations" "annotations" }}
    - name: old{{ $variable }}
      expression: oldObject.metadata.?{{ $field }}.orValue({})
    - name: new{{ $variable }}
      expression: object.metadata.?{{ $field }}.orValue({})
    - name: changed{{ $variable }}
      expression: >-
        variables.new{{ $variable }}.filter(key, variables.old{{ $variable }}[?key] != variables.new{{ $variable }}[?key])
        + variables.old{{ $variable }}.filter(key, !(key in variables.new{{ $variable }}))
    {{- end }}
  validations:
    - message: >-
        Trimtab may change only a pod's deletion cost
        {{- if .allowsRelease }}, its pod-template-hash label and Trimtab's own annotations{{ end }}
      expression: >-
        object.spec == oldObject.spec
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        {{- if .allowsRelease }}
        && object.metadata.?generateName == oldObject.metadata.?generateName
        && (object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
          || !has(oldObject.metadata.ownerReferences) && has(oldObject.metadata.generateName)
          && 'trimtab.io/released' in variables.oldAnnotations && !('pod-template-hash' in variables.oldLabels)
          && object.metadata.ownerReferences.all(owner, owner.apiVersion == 'apps/v1' && owner.kind == 'ReplicaSet'
            && owner.name + '-' == oldObject.metadata.generateName))
        {{- /* Users set the three excluded annotations to restrict Trimtab. */}}
        && variables.changedLabels.all(key, key == 'pod-template-hash')
        && variables.changedAnnotations.all(key, key == 'controller.kubernetes.io/pod-deletion-cost'
          || key.startsWith('trimtab.io/')
          && !(key in ['trimtab.io/paused', 'trimtab.io/exempt', 'trimtab.io/maintenance-window']))
        {{- else }}
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && size(variables.changedLabels) == 0
        && variables.changedAnnotations.all(key,
          key in ['controller.kubernetes.io/pod-deletion-cost', 'trimtab.io/deletion-cost'])
        {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ .name }}
  validationActions: [Deny]
{{- end }}
