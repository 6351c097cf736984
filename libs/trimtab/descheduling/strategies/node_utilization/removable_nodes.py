"""The nodes that consolidation may empty, and those that are waiting for a node autoscaler to remove them."""

import numpy as np

from trimtab.api.annotations import DO_NOT_DISRUPT, SCALE_DOWN_DISABLED, is_annotation_enabled
from trimtab.descheduling.plugin_arguments import HighNodeUtilizationArguments
from trimtab.descheduling.policy import DeschedulerPolicy
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.node_table import NodeMask


def find_removable_nodes(cache: SchedulerCache, policy: DeschedulerPolicy) -> NodeMask:
    node_table = cache.node_table

    def find_unprotected_nodes() -> NodeMask:
        keys = (DO_NOT_DISRUPT, SCALE_DOWN_DISABLED)
        annotations = (node.annotations for node in node_table.nodes)
        return np.array(
            [not (item and any(is_annotation_enabled(item, key) for key in keys)) for item in annotations], dtype=bool
        )

    # A node table outlives a change of annotations.
    nodes = node_table.get_or_compute_value(("unprotected", cache.view.node_revision), find_unprotected_nodes)
    return nodes & node_table.ready_nodes & node_table.match_selector(policy.node_selector)


def find_freed_nodes(cache: SchedulerCache, policy: DeschedulerPolicy) -> NodeMask:
    """Return the empty nodes that `policy` leaves to the node autoscaler, whoever emptied them."""
    if HighNodeUtilizationArguments.PLUGIN not in policy.list_plugins():
        return ~cache.node_table.all_nodes
    empty_nodes: NodeMask = cache.request_table.workload_pod_counts == 0
    return find_removable_nodes(cache, policy) & empty_nodes
