{{- $canSurge := include "trimtab.canSurge" . }}
{{- range include "trimtab.listComponents" . | fromJsonArray }}
{{- if and (or $.Values.deletionCost $canSurge) (has "evictor" .services) }}
{{- include "trimtab.patchGuard" (dict "root" $ "name" .name "allowsRelease" $canSurge) }}
{{- end }}
{{- end }}
