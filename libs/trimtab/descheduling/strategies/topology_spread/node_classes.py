"""Partitions nodes into classes that are interchangeable, so that the search tries one move per class, not per node."""

from collections.abc import Iterable, Sequence

import numpy as np

from trimtab.scheduling.node_table import IntArray, NodeMask
from trimtab.scheduling.simulation import SchedulingSimulation, Victim
from trimtab.scheduling.spread_constraints import SpreadState


def compute_base_classes(simulation: SchedulingSimulation, victims: Sequence[Victim]) -> IntArray:
    """Return a class for each node, from the properties that no move changes.

    Nodes with equal pod counts still differ if only some `victims` can reach them, or if two topology keys overlap.
    """
    reachability_masks = {
        pod_class.reachable_nodes.tobytes(): pod_class.reachable_nodes
        for pod_class in dict.fromkeys(victim.equivalence_class for victim in victims)
    }
    domain_indexes_by_key = {
        spread.constraint.topology_key: spread.domains.index_by_node
        for spread in simulation.spread_states.values()
        if not spread.is_per_node
    }
    features: list[IntArray | NodeMask] = []
    if len(reachability_masks) > 1:
        features += reachability_masks.values()
    if len(domain_indexes_by_key) > 1:
        features += domain_indexes_by_key.values()
    return refine_classes(np.zeros(simulation.node_table.node_count, dtype=np.int64), features)


def get_spread_feature(spread: SpreadState) -> IntArray:
    """Return what distinguishes nodes for `spread`: their domain, or only their pod count if each is its own domain."""
    return spread.count_by_node if spread.is_per_node else spread.domains.index_by_node


def refine_classes(class_by_node: IntArray, features: Iterable[IntArray | NodeMask]) -> IntArray:
    """Split the classes in `class_by_node` until the nodes of each class agree in all `features`."""
    for feature in features:
        class_by_node = np.unique(class_by_node * (int(feature.max()) + 1) + feature, return_inverse=True)[1]
    return class_by_node
