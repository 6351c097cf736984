"""The requests of the pods on each node: in the cluster, and in a simulation."""

from collections.abc import Iterable

import numpy as np

from trimtab.api.cluster_scoped import NodeLoad
from trimtab.api.objects import HostPort, PodAffinityTerm
from trimtab.cluster.namespace_view import update_dict_index
from trimtab.cluster.pod_requests import PodRequests
from trimtab.cluster.selectors import SelectorIndex
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeTable

# Pseudo-resources for kube-scheduler's NonZeroRequested, which counts a default amount for a missing request.
NON_ZERO_CPU, NON_ZERO_MEMORY = "non-zero cpu", "non-zero memory"
_EMPTY_LOAD = NodeLoad(name="")

NamespacedPodTerm = tuple[str, PodAffinityTerm]  # A term, with the namespace of the pods that declare it.


class NodeRequestTable:
    """The node loads of a view, as columns. A sync visits only the nodes whose load changed."""

    def __init__(self, view: ClusterView, node_table: NodeTable) -> None:
        self.view, self.node_table = view, node_table
        self.requested: dict[str, FloatArray] = {}
        self.workload_pod_counts: IntArray = np.zeros(node_table.node_count, dtype=np.int64)
        # The inner dicts map a node index to a pod count.
        self.host_port_counts: dict[HostPort, dict[int, int]] = {}
        self.existing_term_counts: dict[NamespacedPodTerm, dict[int, int]] = {}
        self.existing_term_index: SelectorIndex[NamespacedPodTerm] = SelectorIndex()
        self._load_by_node: dict[int, NodeLoad] = {}
        self._load_revision = view.load_revision
        self._update_nodes(node_table.names)

    def sync_with_view(self) -> None:
        if self._load_revision != self.view.load_revision:
            self._update_nodes(self.view.iter_nodes_with_changed_load(self._load_revision))
            self._load_revision = self.view.load_revision

    def _update_nodes(self, node_names: Iterable[str]) -> None:
        for node_name in node_names:
            if (node_index := self.node_table.index_by_name.get(node_name)) is not None:
                previous_load = self._load_by_node.get(node_index, _EMPTY_LOAD)
                load = self._load_by_node[node_index] = self.view.get_node_load(node_name)
                self.workload_pod_counts[node_index] = load.workload_pod_count
                self._update_amounts(node_index, previous_load, load)
                if load.host_ports != previous_load.host_ports:
                    self._update_host_ports(node_index, previous_load, load)
                if load.existing_pod_terms != previous_load.existing_pod_terms:
                    self._update_terms(node_index, previous_load, load)

    def _update_amounts(self, node_index: int, previous_load: NodeLoad, load: NodeLoad) -> None:
        for resource in previous_load.requested.keys() - load.requested.keys():
            self.requested[resource][node_index] = 0
        for resource, amount in _list_amounts(load):
            if resource not in self.requested:
                self.requested[resource] = np.zeros(self.node_table.node_count)
            self.requested[resource][node_index] = amount

    def _update_host_ports(self, node_index: int, previous_load: NodeLoad, load: NodeLoad) -> None:
        for port in (*previous_load.host_ports, *load.host_ports):
            update_dict_index(self.host_port_counts, port, node_index, load.host_ports.count(port) or None)

    def _update_terms(self, node_index: int, previous_load: NodeLoad, load: NodeLoad) -> None:
        previous_terms = set(previous_load.existing_pod_terms)
        for removed_term in previous_terms.difference(load.existing_pod_terms):
            key = removed_term.namespace, removed_term.term
            update_dict_index(self.existing_term_counts, key, node_index, None)
            if key not in self.existing_term_counts:
                self.existing_term_index.discard_key(key)
        for existing_term in load.existing_pod_terms:
            if existing_term not in previous_terms:
                key = existing_term.namespace, existing_term.term
                if (pod_counts := self.existing_term_counts.get(key)) is None:
                    pod_counts = self.existing_term_counts[key] = {}
                    self.existing_term_index.set_selector(key, existing_term.term.selector)
                pod_counts[node_index] = existing_term.pod_count


class NodeResources:
    """A mutable copy of the requested amounts by node, for one simulation."""

    def __init__(self, node_table: NodeTable, requested: dict[str, FloatArray]) -> None:
        self._node_table = node_table
        self._requested = {resource: amounts.copy() for resource, amounts in requested.items()}
        self.reserved: dict[str, FloatArray] = {}

    def update_pod_count(self, requests: PodRequests, node_index: int, delta: int) -> None:
        for resource, amount in _list_amounts(requests):
            self.get_requested_amounts(resource)[node_index] += delta * amount

    def reserve_resources(self, requests: PodRequests, node_indexes: IntArray, pod_count: int = 1) -> None:
        """Reserve `requests` for `pod_count` unbound pods on each of `node_indexes`. This affects no score."""
        for resource, amount in requests.requested.items():
            if resource not in self.reserved:
                self.reserved[resource] = np.zeros(self._node_table.node_count)
            self.reserved[resource][node_indexes] += pod_count * amount

    def copy_without_reservations(self) -> "NodeResources":
        return NodeResources(self._node_table, self._requested)

    def get_requested_amounts(self, resource: str) -> FloatArray:
        if resource not in self._requested:
            self._requested[resource] = np.zeros(self._node_table.node_count)
        return self._requested[resource]

    def get_free_amounts(self, resource: str) -> FloatArray:
        free_amounts = self._node_table.get_allocatable(resource) - self.get_requested_amounts(resource)
        return free_amounts - self.reserved[resource] if resource in self.reserved else free_amounts

    def count_fitting_pods(self, requests: PodRequests) -> FloatArray:
        """Return how many more pods with `requests` fit on each node."""
        counts = [self.get_free_amounts(resource) // amount for resource, amount in requests.requested.items()]
        pod_counts: FloatArray = np.maximum(np.minimum.reduce(counts), 0)
        return pod_counts


def _list_amounts(requests: PodRequests | NodeLoad) -> list[tuple[str, int]]:
    return [
        *requests.requested.items(),
        (NON_ZERO_CPU, requests.non_zero_requested.cpu_millicores or 0),
        (NON_ZERO_MEMORY, requests.non_zero_requested.memory_bytes or 0),
    ]
