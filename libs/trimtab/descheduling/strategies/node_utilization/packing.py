"""Assigns pods to nodes within the free capacity of each node and the rules of each pod."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from trimtab.api.objects import Pod
from trimtab.descheduling.strategies.node_utilization.move_rules import MoveCounter, MoveRule
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask

UNASSIGNED = -1
_FULLNESS_WEIGHT = 0.05


@dataclass(eq=False, slots=True)
class PackingItem:
    """A movable pod."""

    pod: Pod
    replacement: Pod
    source_index: int
    demand: FloatArray  # Of `replacement`, as a column with one row per resource.
    allowed_nodes: NodeMask  # Shared between items.
    rules: Sequence[MoveRule]
    counters: Sequence[MoveCounter]
    # The acceptable nodes that steering needs, which exceeds 1 where kube-scheduler scores only a sample.
    min_node_count: int = 1
    target_index: int = UNASSIGNED

    @property
    def is_assigned(self) -> bool:
        return self.target_index != UNASSIGNED


class NodePacker:
    """`free_amounts` has a row per resource and a column per node. Only `target_nodes` receive pods."""

    def __init__(self, free_amounts: FloatArray, allocatable: FloatArray, target_nodes: NodeMask) -> None:
        self.free_amounts: FloatArray = np.maximum(free_amounts, 0)
        self.target_nodes = target_nodes.copy()
        self.items_by_target: dict[int, list[PackingItem]] = defaultdict(list)
        # Makes the amounts of different resources comparable.
        self.resource_scales: FloatArray = 1 / np.maximum(allocatable.max(axis=1, keepdims=True, initial=0), 1)

    def compute_size(self, item: PackingItem) -> float:
        return float(np.vdot(item.demand, self.resource_scales))

    def find_allowed_nodes(self, item: PackingItem) -> NodeMask:
        """Return the destinations of the unassigned `item` if capacity is ignored."""
        nodes = item.allowed_nodes & self.target_nodes
        for rule in item.rules:
            rule.restrict_nodes(nodes, item.source_index)
        return nodes

    def find_destinations(self, item: PackingItem) -> NodeMask:
        nodes = self.find_allowed_nodes(item)
        nodes &= (self.free_amounts >= item.demand).all(axis=0)
        if item.min_node_count > 1 and np.count_nonzero(nodes) < item.min_node_count:
            nodes[:] = False
        return nodes

    def try_assign_item(self, item: PackingItem, preferred_nodes: NodeMask, node_ranks: IntArray) -> bool:
        """Assign `item` to the best fit among `preferred_nodes`, or else to the other node with the highest rank."""
        nodes = self.find_destinations(item)
        if (indexes := (nodes & preferred_nodes).nonzero()[0]).size:
            # The best fit makes the free CPU and memory most alike, so that neither is stranded, and is then fullest.
            cpu_scale, memory_scale = self.resource_scales[:2, 0].tolist()
            cpu = self.free_amounts[0].take(indexes) * cpu_scale
            memory = self.free_amounts[1].take(indexes) * memory_scale
            imbalances, change = cpu - memory, item.demand[1, 0] * memory_scale - item.demand[0, 0] * cpu_scale
            scores = np.abs(imbalances + change) - np.abs(imbalances) + _FULLNESS_WEIGHT * (cpu + memory)
            self.assign_item(item, int(indexes[scores.argmin()]))
        elif (indexes := nodes.nonzero()[0]).size:
            self.assign_item(item, int(indexes[node_ranks[indexes].argmax()]))
        return item.is_assigned

    def assign_item(self, item: PackingItem, target_index: int) -> None:
        item.target_index = target_index
        self.items_by_target[target_index].append(item)
        self._record_move(item, 1)

    def unassign_items(self, items: Iterable[PackingItem]) -> None:
        for item in items:
            if item.is_assigned:
                self.items_by_target[item.target_index].remove(item)
                self._record_move(item, -1)
                item.target_index = UNASSIGNED

    def _record_move(self, item: PackingItem, delta: int) -> None:
        self.free_amounts[:, item.target_index] -= delta * item.demand[:, 0]
        for counter in item.counters:
            counter.record_move(item.source_index, item.target_index, delta)
