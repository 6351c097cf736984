"""Why no node is feasible for a pod, as kube-scheduler's FitError reports it."""

import numpy as np

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.scheduling.interface import FailureReason, FilterResults
from trimtab.scheduling.node_table import NodeMask

_NOT_READY = FailureReason(RefusalCode.NODE_NOT_READY, "not Ready")


def build_fit_error(filters: FilterResults, nodes: NodeMask, ready_nodes: NodeMask | None = None) -> Refusal:
    """Attribute each of `nodes` to the first of `filters` that rejects it.

    The code of the refusal is that of the last filter to which a node is attributed. A rejected node outside
    `ready_nodes` is reported as not Ready, which is the cause of its taints.
    """
    causes, code = [], RefusalCode.NO_NODES
    if ready_nodes is not None:
        filters = {_NOT_READY: ready_nodes | np.logical_and.reduce(list(filters.values()))} | filters
    for reason, passing_nodes in filters.items():
        if rejected_count := int(np.count_nonzero(nodes & ~passing_nodes)):
            causes.append(f"{rejected_count} node{'s' * (rejected_count > 1)} {reason.description}")
            code, nodes = reason.code, nodes & passing_nodes
    return Refusal(code, ", ".join(causes) or "there are no nodes")
