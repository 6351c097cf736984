{{- /*
Creates each CRD that the cluster lacks. As hooks they are not part of the release, so no upgrade, rollback or uninstall
can change or delete them. Without a cluster to look up, as in `helm template`, nothing is rendered.
*/}}
{{- if and .Values.installCrds (lookup "v1" "Namespace" "" "kube-system") }}
{{- range .Files.Get "files/crds.yaml" | splitList "\n---\n" }}
{{- $crd := fromYaml . }}
{{- if not (lookup $crd.apiVersion $crd.kind "" $crd.metadata.name) }}
---
{{ merge $crd (dict "metadata" (dict "annotations" (dict "helm.sh/hook" "pre-install,pre-upgrade"))) | toYaml }}
{{- end }}
{{- end }}
{{- end }}
