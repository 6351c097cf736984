{{/* Takes a Kubernetes quantity, and returns it as a decimal number. */}}
{{- define "trimtab.parseQuantity" -}}
{{- $factors := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $suffix := regexFind "[a-zA-Z]+$" (toString .) }}
{{- mulf (trimSuffix $suffix (toString .)) (dig $suffix 1 $factors) | printf "%f" }}
{{- end }}

{{/*
Takes (list $ COMPONENT). Under memory pressure the kubelet first evicts pods that exceed their requests, so the
request is well above the peaks in docs/performance.md. The limit is always set, since a LimitRange would otherwise
supply its default. It fits the largest supported cluster, so a `clusterPods` that is too low causes no OOM kill.
*/}}
{{- define "trimtab.resources" -}}
{{- $ := first . }}{{ $component := index . 1 }}{{ $mebibyte := 1048576 }}
{{- $resources := deepCopy (default (dict) $component.resources) }}
{{- if not ($resources.limits).memory }}
{{- $mebibytesPerThousandPods := dig $component.componentLabel 2 (dict "embedded" 9 "console" 5 "recommender" 4) }}
{{- $request := ($resources.requests).memory | default (printf "%dMi" (add 192 (div (mul $mebibytesPerThousandPods $.Values.clusterPods) 1000))) }}
{{- $requestBytes := include "trimtab.parseQuantity" $request | float64 }}
{{- $limitBytes := mulf 2 (maxf $requestBytes (mul (add 192 (mul $mebibytesPerThousandPods 150)) $mebibyte)) }}
{{- /* The API server rejects a pod above these bounds. `lookup` finds nothing under `helm template`. */}}
{{- range (lookup "v1" "LimitRange" $.Release.Namespace "").items }}
{{- range .spec.limits }}
{{- with (.max).memory }}
{{- $limitBytes = minf $limitBytes (include "trimtab.parseQuantity" .) }}
{{- end }}
{{- with (.maxLimitRequestRatio).memory }}
{{- $limitBytes = minf $limitBytes (mulf $requestBytes (include "trimtab.parseQuantity" .)) }}
{{- end }}
{{- end }}
{{- end }}
{{- if lt $limitBytes $requestBytes }}
{{- fail (printf "%s requests %v of memory, above the maximum of a LimitRange in namespace %s" $component.name $request $.Release.Namespace) }}
{{- end }}
{{- $limit := printf "%dMi" (divf $limitBytes $mebibyte | int64) }}
{{- if lt (include "trimtab.parseQuantity" $limit | float64) $requestBytes }}{{ $limit = $request }}{{ end }}
{{- $resources = merge $resources (dict "requests" (dict "memory" $request) "limits" (dict "memory" $limit)) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}
