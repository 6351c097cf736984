"""The rules by which one planned move restricts the destinations of others.

Each rule holds for any subset of the recorded moves, in any order. A plan therefore stays valid when the gate delays
or refuses some of its moves, and a search can revert any of them.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trimtab.scheduling.node_table import NodeMask, TopologyDomains
from trimtab.scheduling.spread_constraints import ConstraintSkew


class MoveCounter(Protocol):
    def record_move(self, source_index: int, target_index: int, delta: int) -> None:
        """Count a move between two nodes. `delta=-1` reverts that."""


class MoveRule(Protocol):
    def restrict_nodes(self, nodes: NodeMask, source_index: int) -> None:
        """Clear the `nodes` to which one more pod may not be moved from `source_index`."""


class NodePodCounter:
    """The pods of a group by node index. A moved pod also counts on its source node."""

    def __init__(self, pod_counts: Mapping[int, int]) -> None:
        self.initial_counts, self.pod_counts = dict(pod_counts), dict(pod_counts)

    def record_move(self, source_index: int, target_index: int, delta: int) -> None:
        self.pod_counts[target_index] = self.pod_counts.get(target_index, 0) + delta


class NodeLimit(NamedTuple):
    """A destination must have fewer than `limit` pods of `counter`."""

    counter: NodePodCounter
    limit: int

    def restrict_nodes(self, nodes: NodeMask, source_index: int) -> None:
        for node_index, pod_count in self.counter.pod_counts.items():
            if pod_count >= self.limit:
                nodes[node_index] = False


class SameDomainRule(NamedTuple):
    domains: TopologyDomains

    def restrict_nodes(self, nodes: NodeMask, source_index: int) -> None:
        nodes &= self.domains.index_by_node == self.domains.index_by_node_list[source_index]


class SpreadRule:
    """Keeps the skew of a constraint from growing past maxSkew, and each move within a hard constraint's filter."""

    def __init__(self, skew: ConstraintSkew) -> None:
        self._constraint, self._domains = skew.constraint, skew.domains
        # By domain: the count if only the departures happen, and if only the arrivals happen.
        self._min_counts = [skew.count_by_domain.get(index, 0) for index in range(len(skew.domains.names))]
        self._max_counts, self._arrival_counts = self._min_counts.copy(), Counter[int]()
        self._allowed_by_source: dict[int, NDArray[np.bool_]] = {}

    def record_move(self, source_index: int, target_index: int, delta: int) -> None:
        source, target = (self._domains.index_by_node_list[index] for index in (source_index, target_index))
        if source != target and source < len(self._min_counts):
            self._min_counts[source] -= delta
        if source != target and target < len(self._max_counts):
            self._max_counts[target] += delta
            self._arrival_counts[target] += delta
        if source != target:
            self._allowed_by_source.clear()

    def restrict_nodes(self, nodes: NodeMask, source_index: int) -> None:
        source, domain_count = self._domains.index_by_node_list[source_index], len(self._min_counts)
        if source not in self._allowed_by_source:
            is_allowed = [self._is_move_allowed(source, target) for target in range(domain_count)]
            self._allowed_by_source[source] = np.array([*is_allowed, False])
        nodes &= self._allowed_by_source[source].take(self._domains.index_by_node)

    def _is_move_allowed(self, source: int, target: int) -> bool:
        max_skew, min_counts, max_counts = self._constraint.max_skew, self._min_counts.copy(), self._max_counts
        if source == target:
            return not self._constraint.is_hard or max_counts[target] <= self._get_min_count(min_counts) + max_skew
        if source < len(min_counts):
            min_counts[source] -= 1
            # The source must not become the minimum of a skew past maxSkew.
            if min_counts[source] < min(max(max_counts) - max_skew, max_counts[target]):
                return False
        # An arrival raises the minimum of its own domain, so only the other domains limit it.
        return all(
            max_counts[domain] + (domain == target)
            <= self._get_min_count(min_counts[:domain] + min_counts[domain + 1 :]) + max_skew
            for domain in {target, *(+self._arrival_counts)}
        )

    def _get_min_count(self, counts: list[int]) -> float:
        return min(counts, default=math.inf) if len(self._min_counts) >= self._constraint.min_domains else 0


class ZoneRule:
    """Keeps a workload, whose pods are on `node_indexes`, in at least `min_zone_count` zones."""

    def __init__(self, zones: TopologyDomains, node_indexes: Iterable[int], min_zone_count: int) -> None:
        self._zones, self._min_zone_count = zones, min_zone_count
        # Has a key for each zone that the workload is in now.
        self._staying_counts = Counter(zones.index_by_node_list[index] for index in node_indexes)
        self._staying_counts.pop(len(zones.names), None)
        self._move_counts: Counter[tuple[int, int]] = Counter()  # By source and target zone.

    def record_move(self, source_index: int, target_index: int, delta: int) -> None:
        source, target = self._zones.index_by_node_list[source_index], self._zones.index_by_node_list[target_index]
        if source != target and source in self._staying_counts:
            self._staying_counts[source] -= delta
            self._move_counts[source, target] += delta

    def restrict_nodes(self, nodes: NodeMask, source_index: int) -> None:
        source = self._zones.index_by_node_list[source_index]
        if self._staying_counts.get(source) != 1:
            return
        is_allowed = [
            target == source or self._count_certain_zones(source, target) >= self._min_zone_count
            for target in range(len(self._zones.names) + 1)
        ]
        nodes &= np.array(is_allowed).take(self._zones.index_by_node)

    def _count_certain_zones(self, source: int, target: int) -> int:
        """Count the zones that keep a pod, or send one to a new zone of their own, if `source` loses its last pod."""
        certain_zones = {zone for zone, count in self._staying_counts.items() if count and zone != source}
        used_zones = {*self._staying_counts, len(self._zones.names)}
        for move_source, move_target in (
            *(move for move, count in self._move_counts.items() if count),
            (source, target),
        ):
            if move_source not in certain_zones and move_target not in used_zones:
                certain_zones.add(move_source)
                used_zones.add(move_target)
        return len(certain_zones)
