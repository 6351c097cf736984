{{- /* Invalid combinations that the schema cannot reject with a clear message. */}}
{{- $values := .Values }}
{{- if and $values.kafka.brokers $values.services.recommender.enabled (not $values.store.url) }}
{{- fail "kafka.brokers needs store.url: recommenders share their state through an object store" }}
{{- end }}
{{- if and $values.kafka.brokers (ne $values.kind "Deployment") }}
{{- fail (printf "kind=%s runs in one process: leave kafka.brokers empty" $values.kind) }}
{{- end }}
{{- if and (ne $values.kind "Deployment") (not $values.rebalance) (not $values.policy) }}
{{- fail (printf "kind=%s only rebalances: set rebalance=true or policy" $values.kind) }}
{{- end }}
{{- if and $values.endSurges (include "trimtab.canSurge" .) }}
{{- fail "endSurges is for turning surge off: set surge=false and requestNodes=false" }}
{{- end }}
{{- if and $values.rebalance $values.policy }}
{{- fail "set rebalance or policy, not both" }}
{{- end }}
{{- if not (or $values.kafka.brokers $values.services.watcher.enabled) }}
{{- fail "services.watcher.enabled=false needs kafka.brokers: otherwise the other services have no input" }}
{{- end }}
{{- $usesOauth := eq $values.kafka.saslMechanism "OAUTHBEARER" }}
{{- $tokenSourceCount := list $values.kafka.tokenUrl $values.kafka.tokenFile $values.kafka.awsRegion | compact | len }}
{{- if and $usesOauth (ne $tokenSourceCount 1) }}
{{- fail "kafka.saslMechanism=OAUTHBEARER needs exactly one of kafka.tokenUrl, kafka.tokenFile and kafka.awsRegion" }}
{{- end }}
{{- if and (not $usesOauth) (or $tokenSourceCount $values.kafka.saslExtensions) }}
{{- fail "kafka.tokenUrl, tokenFile, awsRegion and saslExtensions need kafka.saslMechanism=OAUTHBEARER" }}
{{- end }}
{{- if and $values.kafka.tokenScope (not $values.kafka.tokenUrl) }}
{{- fail "kafka.tokenScope needs kafka.tokenUrl" }}
{{- end }}
{{- range $component := include "trimtab.listComponents" . | fromJsonArray }}
{{- $credentialsValue := ternary "tokenUrl" "saslMechanism" $usesOauth }}
{{- if ne (empty (get .kafka $credentialsValue)) (empty .kafka.saslSecret) }}
{{- fail (printf "%s needs both kafka.%s and kafka.saslSecret, or neither" .name $credentialsValue) }}
{{- end }}
{{- $volumes := include "trimtab.volumes" (list $ $component) | fromYaml }}
{{- range .extraVolumes }}
{{- if hasKey $volumes .name }}
{{- fail (printf "extraVolumes: %s already has a volume named %s" $component.name .name) }}
{{- end }}
{{- $_ := set $volumes .name true }}
{{- end }}
{{- range .extraVolumeMounts }}
{{- if not (hasKey $volumes .name) }}
{{- fail (printf "extraVolumeMounts: %s has no volume named %s" $component.name .name) }}
{{- end }}
{{- end }}
{{- end }}
{{- /* RBAC rules, volumes and Services depend on these flags, and a password must not appear in a pod's arguments. */}}
{{- range $flag, $_ := $values.settings }}
{{- if regexMatch "^(dry-run|deletion-cost|surge|request-nodes|rebalance|consolidate|max-node-utilization-percent|policy|once|store|listen|own-namespace|workload-kind|kafka|kafka-(tls|username|compression|aws-region|token-.*|sasl-.*|.*-file)|webhook-.*)$" $flag }}
{{- fail (printf "settings.%s: the chart sets this flag from a dedicated value; see values.yaml" $flag) }}
{{- end }}
{{- end }}
