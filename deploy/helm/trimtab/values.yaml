# With these defaults Trimtab is one pod that recommends sizes for every workload and changes only those that opt in.

image:
  repository: trimtab # build it from deploy/Dockerfile and push it where your nodes can pull
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Deployment runs continuously. Job and CronJob run `trimtab run --once`: they rebalance and exit, and size nothing.
kind: Deployment
schedule: "*/15 * * * *"
jobDeadlineSeconds: 3600

# Size every workload that has no VPA object and no trimtab.io/update-mode label in this mode, such as InPlaceOrRecreate.
# kube-system and Trimtab's own namespace are left out.
defaultUpdateMode: ""

# Pods are rebalanced only if `rebalance` or `policy` is set.
rebalance: false
policy: null # a descheduler/v1alpha2 policy, as a map or as text (--set-file policy=policy.yaml)
# Empty as many nodes as possible, for a node autoscaler to remove, and fill none past this percentage of any resource.
consolidate: false
maxNodeUtilizationPercent: 90

# Decide and explain, with no webhook and no permission to change a pod.
dryRun: false
# Balance scale-downs. Lets the evictor patch pods, limited to two annotations by a ValidatingAdmissionPolicy.
deletionCost: false
# Start a Deployment's replacement before evicting its pod. Lets the evictor patch pods, limited by the same policy to
# the label pod-template-hash and Trimtab's annotations. A hook ends the surges in progress on uninstalling.
surge: false
# Also ask the node autoscaler for a node in an empty or full zone, or for a larger size. Implies surge.
requestNodes: false
# Run that hook after this upgrade. Helm does so itself when surge is turned off; Argo CD and `helm template` need this.
endSurges: false
# Custom kinds that own pods, as PLURAL.GROUP, such as rollouts.argoproj.io.
workloadKinds: []
# Schedulers compatible with kube-scheduler, with their scoring strategy, such as {my-scheduler: MostAllocated}.
schedulers: {}
# Any other flag of `trimtab run` (docs/settings.md), such as {settle: 2m, evictions-per-minute: 10}.
# A list repeats the flag: {prometheus-header: [X-Scope-OrgID=shop, X-Team=platform]}.
# For Amazon Managed Service for Prometheus: {prometheus: URL, prometheus-aws-region: eu-west-1}, with an IAM role.
settings: {}
# Create the VPA CRDs if the cluster lacks them. Existing CRDs are never changed or deleted.
installCrds: true

# With brokers, and a store URL, each service gets a Deployment of its own.
kafka:
  brokers: "" # HOST:PORT,HOST:PORT
  tls: null # on with SASL or either certificate below, unless set to false
  caSecret: "" # a Secret with ca.crt
  certificateSecret: "" # a Secret with tls.crt and tls.key, for mutual TLS
  saslMechanism: "" # PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER
  saslSecret: "" # a Secret with username and password; with tokenUrl, they are the client ID and secret
  # OAUTHBEARER needs one of these three.
  tokenUrl: "" # an OAuth token endpoint, for the client credentials grant
  tokenFile: "" # the path of a token that pod.extraVolumeMounts provides
  awsRegion: "" # the region of an MSK cluster with IAM access control
  tokenScope: "" # the scope to request from tokenUrl
  saslExtensions: {} # for OAUTHBEARER, such as {logicalCluster: lkc-1, identityPoolId: pool-1}
  compression: "" # zstd (the default), lz4, snappy, gzip or none

store:
  url: "" # s3://, gs:// or az://. Without one, state is on the volume below.
  secret: "" # a Secret whose keys become environment variables, such as AWS_ACCESS_KEY_ID

persistence:
  size: 2Gi
  storageClassName: null # the cluster's default
  existingClaim: ""
  keep: true # the claim holds the usage history, so it outlives the release

webhook:
  port: 8443
  timeoutSeconds: 2
  drainSeconds: 120 # maximum time for which a terminating pod keeps admitting replacements of evicted pods
  certManager:
    enabled: false # otherwise admission issues and rotates its own certificate
    issuerRef: {} # a self-signed Issuer by default

# The maximum expected pod count of the cluster. Memory requests are derived from it.
clusterPods: 20000

# For every pod. On Kafka, a service may override any of these keys under `services`.
pod:
  resources:
    requests: {cpu: 100m} # a memory request or limit here overrides the one derived from `clusterPods`
  env: []
  extraVolumes: [] # as in a pod spec, such as a Secret for settings.prometheus-ca-file
  extraVolumeMounts: []
  annotations: {}
  labels: {}
  serviceAccountAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # runAsUser and fsGroup: set both to null on OpenShift, which assigns them.
  securityContext: {runAsUser: 65532, fsGroup: 65532}

# `enabled` applies to both layouts, other keys only on Kafka. A service may also have a `kafka` key with its
# own certificateSecret or saslSecret. A second watcher, evictor or reporter is a standby; the others share the load.
services:
  watcher: {enabled: true, replicas: 2}
  recommender: {enabled: true, replicas: 2}
  updater: {enabled: true, replicas: 2}
  topology: {enabled: true, replicas: 2}
  evictor: {enabled: true, replicas: 2}
  admission: {enabled: true, replicas: 2}
  reporter: {enabled: true, replicas: 2}
  console: {enabled: true, replicas: 1}

networkPolicy:
  enabled: true
  # Peers that may reach the console and /metrics, which are unauthenticated. `kubectl port-forward` always can.
  httpFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Peers that may reach the webhook. Empty allows all, since the API server's address differs between clusters.
  webhookFrom: []
  # If set, the only destinations besides DNS: list the API server, the brokers and the store.
  egress: []

monitoring:
  podMonitor: false # these two need the Prometheus Operator
  prometheusRule: false
  dashboard: false # a ConfigMap for Grafana's sidecar
  labels: {}
