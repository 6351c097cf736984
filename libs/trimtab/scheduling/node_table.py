"""The nodes as columns, so that one operation evaluates a pod against all nodes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trimtab.api.cluster_scoped import Node
from trimtab.api.labels import REGION_LABEL, ZONE_LABEL
from trimtab.api.objects import NodeAffinityTerm, Selector, SelectorRequirement, Taint
from trimtab.cluster.selectors import is_requirement_met

_NAME_FIELD = "metadata.name"  # The only field that matchFields supports. It is treated as one more label key.
_MAX_CACHED_VALUES = 8192
# Caching a column for each of thousands of rarer images would take more memory than the view.
_MIN_NODES_FOR_CACHED_IMAGE = 500

NodeMask = NDArray[np.bool_]  # One entry per node.
IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]
NodeTerms = tuple[NodeAffinityTerm, ...]  # A node must match at least one.
T = TypeVar("T")


class TopologyDomains(NamedTuple):
    """The values of one label on a subset of the nodes. Every other node has the sentinel index `len(names)`."""

    names: list[str]
    index_by_node: IntArray
    covered_nodes: NodeMask
    index_by_node_list: list[int]  # A copy of `index_by_node`: a scalar lookup is much faster in a list.

    @property
    def is_per_node(self) -> bool:
        return len(self.names) == np.count_nonzero(self.covered_nodes)

    def find_present_domains(self, nodes: NodeMask) -> NDArray[np.bool_]:
        """Return, for each domain and then for the sentinel, whether it contains one of `nodes`."""
        is_present = np.zeros(len(self.names) + 1, dtype=bool)
        is_present[self.index_by_node[nodes]] = True
        return is_present


class NodeTable:
    """The node properties that do not depend on pods. Results are cached, so callers must not mutate them."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = _sort_in_search_order(nodes)
        self.names = [node.name for node in self.nodes]
        self.index_by_name = {name: node_index for node_index, name in enumerate(self.names)}
        self.node_count = len(self.nodes)
        self.all_nodes: NodeMask = np.ones(self.node_count, dtype=bool)
        self.ready_nodes: NodeMask = np.array([node.ready for node in self.nodes], dtype=bool)
        self.cordoned_nodes: NodeMask = np.array([node.cordoned for node in self.nodes], dtype=bool)
        self.node_indexes_by_taint: dict[Taint, list[int]] = {}
        for node_index, node in enumerate(self.nodes):
            for taint in node.taints:
                self.node_indexes_by_taint.setdefault(taint, []).append(node_index)
        self._cached_values: dict[Hashable, Any] = {}
        self._node_indexes_by_image: dict[str, list[int]] | None = None
        self._image_columns: dict[str, FloatArray] = {}

    def try_update_nodes(self, nodes: Sequence[Node]) -> bool:
        """Apply `nodes` if only their images or annotations changed. Return False if the table must be rebuilt."""
        if len(nodes) != self.node_count or any(node.name not in self.index_by_name for node in nodes):
            return False
        for node in nodes:
            if (previous_node := self.nodes[self.index_by_name[node.name]]) is not node:
                if replace(previous_node, image_bytes=node.image_bytes, annotations=node.annotations) != node:
                    return False
                self.nodes[self.index_by_name[node.name]] = node
                self._node_indexes_by_image, self._image_columns = None, {}
        return True

    def get_or_compute_value(self, key: Hashable, compute_value: Callable[[], T]) -> T:
        """Return the cached result of `compute_value`, which must depend only on `key` and the nodes."""
        value: T | None = self._cached_values.get(key)
        if value is None:
            if len(self._cached_values) >= _MAX_CACHED_VALUES:
                self._cached_values.clear()
            value = self._cached_values[key] = compute_value()
        return value

    def get_allocatable(self, resource: str) -> FloatArray:
        """Return the amounts by node as floats, which hold any realistic amount exactly and divide faster."""
        amounts = (node.allocatable.get(resource, 0) for node in self.nodes)
        return self.get_or_compute_value(
            ("allocatable", resource), lambda: np.fromiter(amounts, np.float64, self.node_count)
        )

    def get_nonzero_allocatable(self, resource: str) -> FloatArray:
        """Return the allocatable amounts with 1 in place of 0, for use as a divisor."""
        return self.get_or_compute_value(
            ("nonzero allocatable", resource), lambda: np.maximum(self.get_allocatable(resource), 1)
        )

    def get_domains(self, key: str) -> TopologyDomains:
        return self.get_or_compute_value(("domains", key), lambda: self.compute_domains(key, self.all_nodes))

    def compute_domains(self, key: str, eligible_nodes: NodeMask) -> TopologyDomains:
        values = self.names if key == _NAME_FIELD else [node.labels.get(key) for node in self.nodes]
        eligible_values = [
            value if is_eligible else None for value, is_eligible in zip(values, eligible_nodes.tolist(), strict=True)
        ]
        names = sorted({value for value in eligible_values if value is not None})
        index_by_value: dict[str | None, int] = {name: index for index, name in enumerate(names)}
        index_by_node_list = [index_by_value.get(value, len(names)) for value in eligible_values]
        index_by_node = np.array(index_by_node_list, dtype=np.int64)
        return TopologyDomains(names, index_by_node, index_by_node < len(names), index_by_node_list)

    def match_names(self, node_names: Iterable[str]) -> NodeMask:
        """Return the nodes in `node_names`, ignoring those that do not exist."""
        return self.build_mask(np.array(self.list_indexes(node_names), dtype=np.int64))

    def list_indexes(self, node_names: Iterable[str]) -> list[int]:
        return [index for index in map(self.index_by_name.get, node_names) if index is not None]

    def build_mask(self, node_indexes: IntArray) -> NodeMask:
        mask = np.zeros(self.node_count, dtype=bool)
        mask[node_indexes] = True
        return mask

    def match_selector(self, selector: Selector) -> NodeMask:
        def compute_mask() -> NodeMask:
            mask = self.all_nodes
            for requirement in selector:
                domains = self.get_domains(requirement.key)
                mask = mask & _match_label_values(requirement, domains.names)[domains.index_by_node]
            return mask

        return self.get_or_compute_value(("selector", selector), compute_mask)

    def match_node_terms(self, terms: NodeTerms | None) -> NodeMask:
        """Return the nodes that match any of `terms`. `None` matches every node, and an empty term matches none."""

        def compute_mask() -> NodeMask:
            mask = ~self.all_nodes
            for term in terms or ():
                has_valid_fields = all(field.key == _NAME_FIELD for field in term.match_fields)
                if (term.match_expressions or term.match_fields) and has_valid_fields:
                    mask = mask | (self.match_selector(term.match_expressions) & self.match_selector(term.match_fields))
            return mask

        return self.all_nodes if terms is None else self.get_or_compute_value(("terms", terms), compute_mask)

    def get_scaled_image_bytes(self, image: str) -> FloatArray | None:
        """Return the size of `image` on each node times the fraction of nodes that have it, or `None` if none does."""
        if self._node_indexes_by_image is None:
            self._node_indexes_by_image = {}
            for node_index, node in enumerate(self.nodes):
                for image_name in node.image_bytes:
                    self._node_indexes_by_image.setdefault(image_name, []).append(node_index)
        image_name = image if image.rfind(":") > image.rfind("/") else f"{image}:latest"
        if (node_indexes := self._node_indexes_by_image.get(image_name)) is None:
            return None
        if (scaled_sizes := self._image_columns.get(image_name)) is None:
            sizes = np.zeros(self.node_count)
            sizes[node_indexes] = [self.nodes[node_index].image_bytes[image_name] for node_index in node_indexes]
            scaled_sizes = np.floor(sizes * (np.count_nonzero(sizes) / self.node_count))
            if len(node_indexes) >= _MIN_NODES_FOR_CACHED_IMAGE:
                self._image_columns[image_name] = scaled_sizes
        return scaled_sizes


def build_node_name_terms(node_names: tuple[str, ...]) -> NodeTerms:
    return (NodeAffinityTerm(match_fields=(SelectorRequirement(_NAME_FIELD, "In", node_names),)),)


def _match_label_values(requirement: SelectorRequirement, values: list[str]) -> NDArray[np.bool_]:
    """Evaluate `requirement` for each of the sorted `values` of its label, and then for a missing label."""
    indexes: Iterable[int] = range(len(values))
    if requirement.operator not in ("Gt", "Lt"):
        # All values that the requirement does not list have the same result, and there may be one for every node.
        indexes = [index for value in requirement.values if (index := bisect_left(values, value)) < len(values)]
    is_match = np.full(len(values) + 1, requirement.operator in ("NotIn", "Exists"))
    for index in indexes:
        is_match[index] = is_requirement_met(requirement, values[index])
    is_match[-1] = is_requirement_met(requirement, None)
    return is_match


def _sort_in_search_order(nodes: Iterable[Node]) -> list[Node]:
    """Order `nodes` round-robin by zone, as kube-scheduler does. The order determines which samples are possible."""
    node_count_by_zone: Counter[tuple[str, str]] = Counter()
    rank_by_name = {}
    sorted_nodes = sorted(nodes, key=lambda node: node.name)
    for node in sorted_nodes:
        zone = node.labels.get(REGION_LABEL, ""), node.labels.get(ZONE_LABEL, "")
        node_count_by_zone[zone] += 1
        rank_by_name[node.name] = node_count_by_zone[zone]
    return sorted(sorted_nodes, key=lambda node: rank_by_name[node.name])


def intersect_masks(masks: Sequence[NodeMask]) -> NodeMask:
    intersection = masks[0]
    for mask in masks[1:]:
        intersection = intersection & mask
    return intersection
