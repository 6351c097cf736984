"""Orders the nodes by how cheap they are to empty, from their loads alone."""

from typing import NamedTuple

import numpy as np

from trimtab.descheduling.strategies.node_utilization.packing import NodePacker
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask, TopologyDomains
from trimtab.scheduling.sampling import compute_dispersion_ranks

_SIZE_CLASSES_PER_DOUBLING = 4


class NodeRanking(NamedTuple):
    node_indexes: list[int]  # The candidates, the cheapest first.
    rank_by_node: IntArray
    kept_nodes: NodeMask  # An estimate, if every pod can move within its zone.


def rank_nodes(
    packer: NodePacker, candidate_nodes: NodeMask, requested: FloatArray, pod_counts: IntArray, zones: TopologyDomains
) -> NodeRanking:
    """Order `candidate_nodes` by the capacity that their removal costs, and then by their `pod_counts`."""
    indexes, free_amounts = candidate_nodes.nonzero()[0], packer.free_amounts[: len(requested)] * packer.target_nodes
    # A resource that only some nodes have does not limit the others.
    is_common = np.asarray(((free_amounts + requested)[:, indexes] > 0).all(axis=1))
    is_common[0] = True
    free_amounts, requested = free_amounts[is_common], requested[is_common]
    lost_amounts = free_amounts + requested
    scarce_row = (free_amounts.sum(axis=1) / np.maximum(lost_amounts[:, indexes].sum(axis=1), 1)).argmin()
    size_classes = np.round(_SIZE_CLASSES_PER_DOUBLING * np.log2(np.maximum(lost_amounts[scarce_row], 1)))
    # The tie-breaker distributes the kept nodes over kube-scheduler's search order, so that every sample has some.
    tie_breakers = compute_dispersion_ranks(indexes)
    sort_keys = tie_breakers, requested[scarce_row, indexes], pod_counts[indexes], size_classes[indexes]
    indexes = indexes[np.lexsort(sort_keys)]
    rank_by_node, kept_nodes = np.zeros(candidate_nodes.size, dtype=np.int64), np.ones_like(candidate_nodes)
    rank_by_node[indexes] = np.arange(indexes.size)
    for zone_index in range(len(zones.names) + 1):
        zone_nodes = zones.index_by_node == zone_index
        zone_indexes = indexes[zone_nodes[indexes]]
        fits = lost_amounts[:, zone_indexes].cumsum(axis=1) <= free_amounts[:, zone_nodes].sum(axis=1, keepdims=True)
        kept_nodes[zone_indexes[fits.all(axis=0)]] = False
    return NodeRanking(indexes.tolist(), rank_by_node, kept_nodes)
