# Generated from crds/ by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: verticalpodautoscalercheckpoints.autoscaling.k8s.io
  annotations:
    api-approved.kubernetes.io: "unapproved, a superset of the Vertical Pod Autoscaler's API"
spec:
  group: autoscaling.k8s.io
  scope: Namespaced
  names:
    kind: VerticalPodAutoscalerCheckpoint
    listKind: VerticalPodAutoscalerCheckpointList
    plural: verticalpodautoscalercheckpoints
    singular: verticalpodautoscalercheckpoint
    shortNames: [vpacheckpoint]
  versions:
    - name: v1
      served: true
      storage: true
      schema: &schema
        openAPIV3Schema:
          description: One container's usage history, as upstream's recommender saved it. Trimtab reads it once.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              properties:
                vpaObjectName: {type: string}
                containerName: {type: string}
            status:
              type: object
              properties:
                version: {type: string}
                lastUpdateTime: &time {type: string, format: date-time, nullable: true}
                firstSampleStart: *time
                lastSampleStart: *time
                totalSamplesCount: {type: integer}
                cpuHistogram: &histogram
                  type: object
                  properties:
                    referenceTimestamp: *time
                    totalWeight: {type: number}
                    bucketWeights:
                      description: Relative weights by bucket index.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                memoryHistogram: *histogram
    - name: v1beta2
      served: true
      storage: false
      schema: *schema
---
# Every version has the same schema, so nothing is lost between them and no conversion webhook is needed.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: verticalpodautoscalers.autoscaling.k8s.io
  annotations:
    api-approved.kubernetes.io: "unapproved, a superset of the Vertical Pod Autoscaler's API"
spec:
  group: autoscaling.k8s.io
  scope: Namespaced
  names:
    kind: VerticalPodAutoscaler
    listKind: VerticalPodAutoscalerList
    plural: verticalpodautoscalers
    singular: verticalpodautoscaler
    shortNames: [vpa]
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns: &columns
        - {name: Mode, type: string, jsonPath: .spec.updatePolicy.updateMode}
        - {name: CPU, type: string, jsonPath: ".status.recommendation.containerRecommendations[0].target.cpu"}
        - {name: Mem, type: string, jsonPath: ".status.recommendation.containerRecommendations[0].target.memory"}
        - {name: Provided, type: string, jsonPath: ".status.conditions[?(@.type=='RecommendationProvided')].status"}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: MinReplicas, type: integer, priority: 1, jsonPath: .spec.updatePolicy.minReplicas}
        - {name: OOMSeconds, type: integer, priority: 1, jsonPath: .spec.updatePolicy.evictAfterOOMSeconds}
      schema: &schema
        openAPIV3Schema:
          description: Configures CPU and memory recommendations for a workload, and whether they are applied.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              x-kubernetes-validations:
                - rule: has(self.targetRef) || has(self.selector)
                  message: name the workload in spec.targetRef, or its pods in spec.selector
              properties:
                targetRef:
                  description: The topmost owner of the pods, such as a Deployment, a CronJob or a kind with /scale.
                  type: object
                  required: [kind, name]
                  x-kubernetes-map-type: atomic
                  properties:
                    apiVersion: {type: string}
                    kind: {type: string}
                    name: {type: string}
                selector:
                  description: Selects the pods by label, instead of targetRef. This is the v1beta1 form.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                recommenders:
                  description: >-
                    At most one. It is "default" or one of Trimtab's algorithms; under any other name, Trimtab applies
                    what that recommender writes in the status.
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string}
                startupBoost: &boost
                  description: Extra CPU for a starting pod, reverted in place once it is Ready.
                  type: object
                  properties:
                    cpu:
                      type: object
                      required: [type]
                      properties:
                        type: {type: string, enum: [Factor, Quantity]}
                        factor:
                          description: Multiplies the CPU request, with type Factor.
                          type: integer
                          format: int32
                        quantity:
                          description: Is added to the CPU request, with type Quantity.
                          anyOf: &int-or-string [{type: integer}, {type: string}]
                          pattern: &quantity '^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                          x-kubernetes-int-or-string: true
                        durationSeconds:
                          description: How long the pod keeps the boost after it becomes Ready. The default is 0.
                          type: integer
                          format: int32
                updatePolicy:
                  type: object
                  # Unknown fields are preserved, so that a condition can report them.
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    initialDelaySeconds:
                      description: For this long after the object's creation, no pod is sized.
                      type: integer
                      format: int32
                    updateMode:
                      description: >-
                        Off only recommends. Initial sizes new pods. Recreate (the default; Auto means the same) also
                        evicts. InPlaceOrRecreate resizes running pods, and evicts where it cannot. InPlace never evicts.
                      type: string
                      enum: ["Off", Initial, Recreate, InPlaceOrRecreate, InPlace, Auto]
                    minReplicas:
                      description: With fewer replicas than this, none is evicted or restarted for its size.
                      type: integer
                      format: int32
                    evictAfterOOMSeconds:
                      description: If set, only an OOM kill within this long of the container's start is urgent.
                      type: integer
                      format: int32
                    evictionRequirements:
                      description: A running pod is changed only if one of its containers meets all of these.
                      type: array
                      items:
                        type: object
                        required: [resources, changeRequirement]
                        properties:
                          resources:
                            description: The requirement is met if it holds for any of these resources.
                            type: array
                            items: {type: string}
                          changeRequirement:
                            type: string
                            enum: [TargetHigherThanRequests, TargetLowerThanRequests]
                resourcePolicy:
                  type: object
                  properties:
                    containerPolicies:
                      description: A container uses the entry with its name, else the one for "*", never both.
                      type: array
                      items:
                        type: object
                        properties:
                          containerName: {type: string}
                          mode:
                            description: Off disables sizing of the container. The default is Auto.
                            type: string
                            enum: [Auto, "Off"]
                          minAllowed: &amounts
                            type: object
                            additionalProperties:
                              anyOf: *int-or-string
                              pattern: *quantity
                              x-kubernetes-int-or-string: true
                          maxAllowed: *amounts
                          controlledResources:
                            description: Which of cpu and memory are sized. The default is both.
                            type: array
                            items: {type: string}
                          controlledValues:
                            description: >-
                              RequestsAndLimits keeps each limit in ratio to its request, if it is set explicitly or
                              the algorithm is vpa. RequestsOnly never changes a limit.
                            type: string
                            enum: [RequestsAndLimits, RequestsOnly]
                          startupBoost: *boost
                          oomBumpUpRatio:
                            description: After an OOM kill, memory grows by at least this factor.
                            anyOf: *int-or-string
                            pattern: *quantity
                            x-kubernetes-int-or-string: true
                          oomMinBumpUp:
                            description: After an OOM kill, memory grows by at least this much.
                            anyOf: *int-or-string
                            pattern: *quantity
                            x-kubernetes-int-or-string: true
                          memoryAggregationIntervalSeconds:
                            description: The length of the windows that each give one memory peak.
                            type: integer
                            format: int32
                          memoryAggregationIntervalCount:
                            description: How many of those windows make up the history.
                            type: integer
                            format: int64
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64, minimum: 0}
                recommendation:
                  type: object
                  properties:
                    containerRecommendations:
                      description: >-
                        The target is the request to set. A request between the bounds causes no eviction.
                        uncappedTarget is the target before minAllowed and maxAllowed.
                      type: array
                      items:
                        type: object
                        required: [target]
                        properties:
                          containerName: {type: string}
                          target: *amounts
                          lowerBound: *amounts
                          upperBound: *amounts
                          uncappedTarget: *amounts
                conditions:
                  type: array
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
    - name: v1beta2
      served: true
      storage: false
      subresources:
        status: {}
      additionalPrinterColumns: *columns
      schema: *schema
    - name: v1beta1
      served: true
      storage: false
      subresources:
        status: {}
      additionalPrinterColumns: *columns
      schema: *schema
