"""The annotations and taints that forbid a resize."""

from trimtab.api.objects import Pod
from trimtab.autoscaling.resize_planner import PlannedResize, ResizeDecision
from trimtab.cluster.exemption import check_exemption
from trimtab.cluster.node_autoscalers import check_do_not_disrupt, check_node_drain
from trimtab.cluster.view import ClusterView


def apply_protections(view: ClusterView, pod: Pod, decision: ResizeDecision, now_s: float) -> ResizeDecision:
    """Return `decision`, or the refusal of an annotation or a taint that forbids it."""
    if decision is None:
        return None
    refusal = check_exemption(view, pod)
    # Restarting a container that is already down causes no further disruption.
    if isinstance(decision, PlannedResize) and (
        not decision.is_in_place or (decision.restarts_container and not is_oom_loop_fix(view, pod, decision))
    ):
        refusal = refusal or check_do_not_disrupt(view, pod, now_s)
        if not is_oom_loop_fix(view, pod, decision):  # A node can remain a candidate for removal indefinitely.
            refusal = refusal or check_node_drain(view, pod)
    return refusal or decision


def is_oom_loop_fix(view: ClusterView, pod: Pod, resize: PlannedResize) -> bool:
    """Whether `resize` is the OOM fix of an unready pod. A pod on an unreachable node is unready, but may serve."""
    node = view.nodes.get(pod.node)
    return resize.is_urgent and resize.fixes_unready_pod and not pod.ready and node is not None and node.ready
