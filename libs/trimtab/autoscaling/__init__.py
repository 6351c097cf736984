"""Which pods to resize, and to which requests and limits.

`pod_sizer.PodSizer` is the entry point. A recommendation passes through these modules in order:

1. `recommendations` stores the record.
2. `policy` resolves the pod's VPA object and HPAs into a `SizingPolicy`.
3. `targets` combines the two into one target per container and resource, and `canary` adds floors to them.
   Under an HPA, the CPU target is the step that the recommender chose with `hpa`.
4. `resize_triggers` finds the targets from which a running pod deviates, except those that `deferral` postpones.
5. `resize_planner` chooses between an in-place resize and an eviction.
6. `constraints` and `container_resources` compute requests and limits that the cluster accepts.
7. `in_place` builds the patch for a running pod, and `pod_mutation` sizes a new one.
"""
