"""Detects pods whose placement the scheduler model cannot predict."""

import numpy as np

from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.scheduling.cache import SchedulerCache


def check_predictability(cache: SchedulerCache, pod: Pod) -> Refusal | None:
    """Return a refusal if the scheduling of `pod` depends on something that the model does not implement."""
    view, spec = cache.view, pod.spec
    if spec.scheduler_name not in cache.scoring_strategies:
        cause = f"it is placed by the scheduler {spec.scheduler_name}, which --scheduler does not declare"
    elif spec.node_name:
        cause = f"its template names the node {spec.node_name}"
    elif spec.has_scheduling_gates:
        cause = "it has scheduling gates"
    elif spec.has_resource_claims:
        cause = "it claims devices"
    elif resources := [name for name in compute_pod_requests(spec).requested if _may_be_served_by_dra(cache, name)]:
        cause = f"it requests {resources[0]}, which may be served by DRA instead of a node's allocatable resources"
    elif spec.has_ephemeral_volumes:
        cause = "it needs a new ephemeral volume"
    elif spec.has_inline_disks:
        cause = "it names a disk directly"
    elif any(term.namespace_selector for term in spec.pod_affinity_terms) and not view.get_objects(Namespace):
        cause = "its affinity selects namespaces, whose labels are not known"
    else:
        return None
    return Refusal(
        RefusalCode.UNKNOWN_PLACEMENT, f"{cause}, so the placement of its replacement cannot be predicted", pod.name
    )


def _may_be_served_by_dra(cache: SchedulerCache, resource: str) -> bool:
    """Return whether `resource` is an extended resource that no node has, or that is in use on a node that omits it.

    A node whose device plugin has failed still lists the resource, with an amount of 0.
    """
    if "/" not in resource:
        return False
    node_table = cache.node_table
    if not node_table.get_allocatable(resource).any():
        return True
    omitting_nodes = node_table.get_or_compute_value(
        ("omits resource", resource), lambda: np.array([resource not in node.allocatable for node in node_table.nodes])
    )
    requested = cache.request_table.requested.get(resource)
    return requested is not None and bool(requested[omitting_nodes].any())
