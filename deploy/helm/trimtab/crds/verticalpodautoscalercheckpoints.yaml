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
