"""The annotations and taints by which Karpenter, Cluster Autoscaler and termination handlers restrict disruption."""

from trimtab.api.annotations import DO_NOT_DISRUPT, SAFE_TO_EVICT, is_annotation_enabled
from trimtab.api.objects import Pod, Taint
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.view import ClusterView
from trimtab.errors import InvalidInputError
from trimtab.units import parse_duration_s

_DRAIN_TAINT_PREFIXES = (
    "karpenter.sh/disrupted",
    "karpenter.sh/rebooting",
    "ToBeDeletedByClusterAutoscaler",
    "DeletionCandidateOfClusterAutoscaler",
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/",
)
_TRANSIENT_TAINT_PREFIXES = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "karpenter.sh/unregistered",
    *_DRAIN_TAINT_PREFIXES,
)


def is_transient_taint(taint: Taint) -> bool:
    """Return whether `taint` reports the state of a node, as opposed to reserving the node for some pods."""
    return taint.key.startswith(_TRANSIENT_TAINT_PREFIXES)


def check_do_not_disrupt(view: ClusterView, pod: Pod, now_s: float) -> Refusal | None:
    """Refuse to evict or restart `pod` if an annotation on it or on its node forbids disruption."""
    node = view.nodes.get(pod.node)
    if node and is_annotation_enabled(node.annotations, DO_NOT_DISRUPT):
        reason = f"its node {node.name} is annotated {DO_NOT_DISRUPT}"
    elif is_annotation_enabled(pod.annotations, DO_NOT_DISRUPT) and not _has_annotation_expired(pod, now_s):
        reason = f"it is annotated {DO_NOT_DISRUPT}"
    elif (value := pod.annotations.get(SAFE_TO_EVICT, "").lower()) in ("false", "on-completion"):
        reason = f"it is annotated {SAFE_TO_EVICT}: {value}"
    else:
        return None
    return Refusal(RefusalCode.DO_NOT_DISRUPT, reason, pod.name)


def _has_annotation_expired(pod: Pod, now_s: float) -> bool:
    """Return whether the annotation is a duration that has elapsed since `pod` started. Other values never expire."""
    try:
        return pod.started_s is not None and now_s >= pod.started_s + parse_duration_s(pod.annotations[DO_NOT_DISRUPT])
    except InvalidInputError:
        return False


def is_drain_taint(taint: Taint) -> bool:
    return taint.key.startswith(_DRAIN_TAINT_PREFIXES)


def check_node_drain(view: ClusterView, pod: Pod, *, include_candidates: bool = True) -> Refusal | None:
    """Refuse if the node of `pod` is being drained. A `PreferNoSchedule` taint marks only a candidate for that."""
    node = view.nodes.get(pod.node)
    for taint in node.taints if node else ():
        if is_drain_taint(taint) and (include_candidates or taint.effect != "PreferNoSchedule"):
            reason = f"node {pod.node} has the taint {taint.key}, so its pods are left to the tool that drains it"
            return Refusal(RefusalCode.NODE_DRAINING, reason, pod.name)
    return None
