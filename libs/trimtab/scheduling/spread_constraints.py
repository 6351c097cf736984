"""The pod counts and skew of a topology spread constraint, computed as kube-scheduler computes them."""

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trimtab.api.objects import Pod, Selector
from trimtab.cluster.selectors import match_selector
from trimtab.scheduling.node_table import IntArray, NodeMask, NodeTable, TopologyDomains

_MIN_DOMAINS_FOR_NUMPY = 64  # For fewer domains, the built-in `min` and `max` are faster.


class ResolvedConstraint(NamedTuple):
    """A constraint with the labels and node requirements of one pod applied. Equal instances share their counts."""

    namespace: str
    topology_key: str
    max_skew: int
    is_hard: bool
    is_default: bool
    min_domains: int
    selector: Selector | None
    eligibility_key: Hashable  # Everything that determines which nodes are eligible.

    def is_pod_selected(self, pod: Pod) -> bool:
        return pod.namespace == self.namespace and match_selector(self.selector, pod.labels)

    def is_pod_counted(self, pod: Pod) -> bool:
        """Return whether `pod` adds to a count. The empty selector selects every pod, but counts none."""
        return bool(self.selector) and self.is_pod_selected(pod)

    def __str__(self) -> str:
        kind = "default" if self.is_default else "hard" if self.is_hard else "soft"
        return f"the {kind} constraint on {self.topology_key}"


class ConstraintSkew:
    """The current pod counts of a constraint. They are sparse, so the cost does not grow with the domain count."""

    def __init__(
        self, constraint: ResolvedConstraint, domains: TopologyDomains, node_table: NodeTable, selected_pods: list[Pod]
    ) -> None:
        self.constraint, self.domains = constraint, domains
        self.selected_pods = selected_pods  # Active pods, including those without a node.
        index_by_name, domain_by_node = node_table.index_by_name, domains.index_by_node_list
        domain_count = len(domains.names)
        counts: dict[int, int] = {}
        for pod in selected_pods:
            node_index = index_by_name.get(pod.node)
            if node_index is not None and (domain_index := domain_by_node[node_index]) < domain_count:
                counts[domain_index] = counts.get(domain_index, 0) + 1
        self.count_by_domain = counts
        has_nonzero_minimum = len(counts) == domain_count >= max(constraint.min_domains, 1)
        self.skew = max(counts.values(), default=0) - (min(counts.values()) if has_nonzero_minimum else 0)
        self.excess = max(0, self.skew - constraint.max_skew)

    def get_domain_pod_counts(self, max_empty_domains: int = 8) -> dict[str, int]:
        """Return the pod count by domain name, with at most `max_empty_domains` entries of 0."""
        names, counts = self.domains.names, self.count_by_domain
        indexes = range(min(len(names), len(counts) + max_empty_domains))
        empty_indexes = [index for index in indexes if index not in counts][:max_empty_domains]
        return {names[index]: counts.get(index, 0) for index in sorted([*counts, *empty_indexes])}


class SpreadState:
    """The mutable pod counts of a constraint in one simulation."""

    def __init__(self, skew: ConstraintSkew) -> None:
        self.constraint, self.domains = skew.constraint, skew.domains
        self._domain_count = len(self.domains.names)
        # With fewer domains than minDomains, the global minimum is 0.
        self.is_below_min_domains = self._domain_count < max(self.constraint.min_domains, 1)
        self._counts: IntArray = np.zeros(self._domain_count + 1, dtype=np.int64)  # The sentinel entry stays 0.
        self._counts[list(skew.count_by_domain)] = list(skew.count_by_domain.values())
        self.domain_pod_counts = self._counts[: self._domain_count]
        self._count_range: tuple[int, int] | None = None
        self._count_by_node: IntArray | None = None

    def update_pod_count(self, node_index: int, delta: int) -> None:
        if (domain_index := self.domains.index_by_node_list[node_index]) < self._domain_count:
            self._counts[domain_index] += delta
            self._count_range = self._count_by_node = None

    def get_pod_counts(self, domain_indexes: IntArray) -> IntArray:
        return self._counts.take(domain_indexes)

    @property
    def count_by_node(self) -> IntArray:
        """The pod count of the domain of each node."""
        if self._count_by_node is None:
            self._count_by_node = self.get_pod_counts(self.domains.index_by_node)
        return self._count_by_node

    @property
    def count_range(self) -> tuple[int, int]:
        """The global minimum and the maximum of the pod counts."""
        if self._count_range is None:
            counts = (
                (self.domain_pod_counts.tolist() or [0])
                if self._domain_count < _MIN_DOMAINS_FOR_NUMPY
                else (self.domain_pod_counts.min(), self.domain_pod_counts.max())
            )
            self._count_range = 0 if self.is_below_min_domains else int(min(counts)), int(max(counts))
        return self._count_range

    @property
    def excess(self) -> int:
        """The amount by which the skew exceeds maxSkew."""
        min_count, max_count = self.count_range
        return max(0, max_count - min_count - self.constraint.max_skew)

    @cached_property
    def is_per_node(self) -> bool:
        return self.domains.is_per_node

    def get_non_worsening_nodes(self, initial_excess: int) -> NodeMask:
        """Return the nodes where one more pod leaves at most `initial_excess`, the excess before a pod was removed."""
        (min_count, max_count), allowed_skew = self.count_range, self.constraint.max_skew + initial_excess
        if max_count - min_count <= allowed_skew:
            return self.count_by_node < min_count + allowed_skew
        # The removal lowered the minimum, so only a pod in that same domain restores the skew.
        return self.domains.covered_nodes & (self.count_by_node <= min_count)
