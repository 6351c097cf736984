"""Detection of rollouts, in which a workload's own controller replaces its pods."""

from trimtab.api.objects import WorkloadId
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.view import ClusterView


def check_rollout(view: ClusterView, workload: WorkloadId) -> Refusal | None:
    """Return a refusal if `workload` is being rolled out or deleted.

    Several active ReplicaSets indicate a rollout even if their owner's kind is not watched.
    """
    name = f"{workload.kind} {workload.name}"
    if (top_owner := view.get_workload(workload)) and top_owner.terminating:
        return Refusal(RefusalCode.ROLLOUT, f"{name} is being deleted")
    owners = view.get_namespace(workload.namespace).list_workload_objects(workload)
    pod_owners = {pod.owner for pod in view.list_active_pods(workload)}
    replica_sets = {owner.name for owner in pod_owners if owner and owner.kind == "ReplicaSet"}
    replica_sets.update(owner.name for owner in owners if owner.kind == "ReplicaSet" and owner.replicas)
    if len(replica_sets) > 1 or any(owner.is_rolling_out for owner in owners):
        return Refusal(RefusalCode.ROLLOUT, f"{name} is being rolled out")
    return None


def compute_workload_generation(view: ClusterView, workload: WorkloadId) -> int:
    """Return a number that changes when `workload` is rolled out or scaled.

    Only the pods' direct owners count: a Deployment's own generation also rises with its annotations, which some
    controllers rewrite whenever a pod is created or deleted.
    """
    owners = view.get_namespace(workload.namespace).list_workload_objects(workload)
    indirect_owner_uids = {owner.owner.uid for owner in owners if owner.owner}
    return sum(owner.generation for owner in owners if owner.uid not in indirect_owner_uids)
