# A snapshot for `trimtab plan`: four nodes in two zones, one of them tainted, and a Deployment whose pods are all in zone-a.
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Namespace, metadata: {name: shop}}
- apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata: {name: web, namespace: shop}
  spec: {minAvailable: 2, selector: {matchLabels: {app: web}}}
  status: {currentHealthy: 3, desiredHealthy: 2, disruptionsAllowed: 1, expectedPods: 3}
- &node
  apiVersion: v1
  kind: Node
  metadata: {name: a1, labels: {kubernetes.io/hostname: a1, topology.kubernetes.io/zone: zone-a}}
  status:
    allocatable: {cpu: "4", memory: 16Gi, pods: "110"}
    conditions: [{type: Ready, status: "True"}]
- <<: *node
  metadata: {name: a2, labels: {kubernetes.io/hostname: a2, topology.kubernetes.io/zone: zone-a}}
  spec: {taints: [{key: maintenance, effect: NoSchedule}]}
- <<: *node
  metadata: {name: b1, labels: {kubernetes.io/hostname: b1, topology.kubernetes.io/zone: zone-b}}
- <<: *node
  metadata: {name: b2, labels: {kubernetes.io/hostname: b2, topology.kubernetes.io/zone: zone-b}}
- apiVersion: apps/v1
  kind: Deployment
  metadata: {name: web, namespace: shop, uid: web, generation: 1}
  spec:
    replicas: 3
    selector: {matchLabels: {app: web}}
    strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 25%, maxUnavailable: 25%}}
    template:
      metadata: {labels: {app: web}}
      spec: &spec
        containers: [{name: app, image: web, resources: {requests: {cpu: 500m, memory: 1Gi}}}]
        topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: web}}}
  status: &ready {observedGeneration: 1, replicas: 3, updatedReplicas: 3, readyReplicas: 3, availableReplicas: 3}
- apiVersion: apps/v1
  kind: ReplicaSet
  metadata:
    name: web-7d4b9
    namespace: shop
    uid: web-7d4b9
    generation: 1
    ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: web, uid: web, controller: true}]
  spec:
    replicas: 3
    selector: {matchLabels: &labels {app: web, pod-template-hash: 7d4b9}}
    template: {metadata: {labels: *labels}, spec: *spec}
  status: *ready
- &pod
  apiVersion: v1
  kind: Pod
  metadata: &metadata
    name: web-7d4b9-1
    namespace: shop
    uid: pod-1
    labels: *labels
    ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: web-7d4b9, uid: web-7d4b9, controller: true}]
  spec: {<<: *spec, nodeName: a1}
  status: {phase: Running, conditions: [{type: Ready, status: "True"}]}
- <<: *pod
  metadata: {<<: *metadata, name: web-7d4b9-2, uid: pod-2}
- <<: *pod
  metadata: {<<: *metadata, name: web-7d4b9-3, uid: pod-3}
  spec: {<<: *spec, nodeName: a2}
