"""Whether the pods of a workload can be moved, and whether their number is stable enough to plan."""

from collections import Counter

from trimtab.api.objects import Pod, WorkloadId, get_base_kind
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.node_autoscalers import check_node_drain
from trimtab.cluster.rollouts import check_rollout
from trimtab.cluster.view import ClusterView


def has_replicated_owner(view: ClusterView, pod: Pod) -> bool:
    """Return whether a move suits `pod`. A Job's pod would lose its work, and a DaemonSet's would keep its node."""
    owner = view.get_namespace(pod.namespace).get_owner(pod)
    return owner is not None and owner.replicas is not None and get_base_kind(owner.kind) not in ("Job", "DaemonSet")


def check_workload_stability(view: ClusterView, workload: WorkloadId) -> Refusal | None:
    """Refuse while pods of `workload` are being created or deleted, since the resulting skew is not yet known."""
    pods = view.list_active_pods(workload)
    nodes = view.nodes
    tainted_pods = [pod for pod in pods if (node := nodes.get(pod.node)) and node.taints]
    drain_refusals = (check_node_drain(view, pod, include_candidates=False) for pod in tainted_pods)
    if refusal := check_rollout(view, workload) or next(filter(None, drain_refusals), None):
        return refusal
    if released_pod := next((pod for pod in pods if pod.is_released), None):
        return Refusal(RefusalCode.MAX_SURGE, f"the surge that replaces pod {released_pod.name} must end first")
    if pending_count := sum(not pod.node for pod in pods):
        pending_text = f"{pending_count} Pending pod{'s' * (pending_count > 1)}"
        reason = f"{workload.kind} {workload.name} has {pending_text}, which must be placed first"
        return Refusal(RefusalCode.PENDING, reason)
    count_by_owner_uid = Counter([pod.owner.uid for pod in pods if pod.owner])
    for owner in view.get_namespace(workload.namespace).list_workload_objects(workload):
        pod_count = len(pods) if owner.kind == "Deployment" else count_by_owner_uid[owner.uid]
        if owner.replicas not in (None, pod_count) and (pod_count or owner.kind == "ReplicaSet"):
            reason = f"{owner.kind} {owner.name} has {pod_count} of its {owner.replicas} pods"
            return Refusal(RefusalCode.SCALING, reason)
    return None
