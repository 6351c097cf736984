"""Which workloads' requests a change of the view may affect."""

from collections.abc import Collection

from trimtab.api.autoscaling import HorizontalPodAutoscaler, VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import Pod, Workload, WorkloadId
from trimtab.cluster.view import Change, ClusterView


def list_affected_workloads(
    view: ClusterView, change: Change, known_workloads: Collection[WorkloadId], own_namespace: str
) -> list[WorkloadId]:
    """Return the workloads of the objects in `change`, and those of `known_workloads` in a changed namespace."""
    workloads = []
    for item in change:
        if isinstance(item, Pod | Workload):
            workloads.append(view.get_workload_id(item))
            # While its owner is absent from the view, an object counts under its own name.
            if (own_id := WorkloadId(item.namespace, item.kind, item.name)) in known_workloads:
                workloads.append(own_id)
        elif isinstance(item, VerticalPodAutoscaler | HorizontalPodAutoscaler) and item.target:
            workloads.append(item.target)
    if isinstance(namespace := change.new, Namespace):
        is_own = namespace.name == own_namespace  # Its annotation pauses every namespace.
        if is_own or view.get_namespace(namespace.name).by_kind:
            workloads += (workload for workload in known_workloads if is_own or workload.namespace == namespace.name)
    return workloads


def list_own_pods(view: ClusterView, workload: WorkloadId) -> list[Pod]:
    """Return the pods of `workload`, or none if it has an owner itself, as the Job of a CronJob does."""
    pods = view.list_workload_pods(workload)
    return pods if pods and view.get_workload_id(pods[0]) == workload else []
