"""InterPodAffinity: the pod affinity and anti-affinity of the incoming pod and of existing pods."""

from collections.abc import Iterator

import numpy as np

from trimtab.api.objects import Pod, PodAffinityTerm
from trimtab.api.refusals import RefusalCode
from trimtab.cluster.selectors import match_selector
from trimtab.cluster.view import ClusterView, get_namespace_labels
from trimtab.scheduling.interface import (
    MAX_NODE_SCORE,
    CycleState,
    FailureReason,
    FilterPlugin,
    FilterResults,
    PodContext,
    ScorePlugin,
    ScoreState,
    StatefulPlugin,
)
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask

_AFFINITY_MISMATCH = FailureReason(RefusalCode.POD_AFFINITY, "ruled out by pod affinity")
_ANTI_AFFINITY_MISMATCH = FailureReason(RefusalCode.ANTI_AFFINITY, "ruled out by pod anti-affinity")
_HARD_POD_AFFINITY_WEIGHT = 1  # The score weight of a required affinity term of an existing pod.

# By topology key, then by domain index. The last entry is the sentinel for nodes that lack the key, and stays 0.
_DomainSums = dict[str, IntArray]


class InterPodAffinity(FilterPlugin, ScorePlugin, StatefulPlugin):
    """A view of only some namespaces cannot evaluate terms that select other namespaces, so it omits them.

    The evictor has a view of every namespace, and makes the final decision.
    """

    weight = 2

    def __init__(self, context: PodContext) -> None:
        super().__init__(context)
        self._view, self._node_table, self._pod = context.request_table.view, context.node_table, context.pod
        terms = [
            term
            for term in self._pod.spec.pod_affinity_terms
            if self._view.has_all_namespaces or _is_namespace_local(term, self._pod.namespace)
        ]
        # An existing pod must match all required affinity terms together. Every other term applies by itself.
        self._required_affinity_terms = [term for term in terms if not term.weight and not term.is_anti_affinity]
        self._independent_terms = [term for term in terms if term.weight or term.is_anti_affinity]
        self._affinity_counts: _DomainSums = {}
        self._anti_affinity_counts: _DomainSums = {}  # Required terms of the incoming pod and of existing pods.
        self._incoming_term_weights: _DomainSums = {}
        self._existing_term_weights: _DomainSums = {}
        self._count_existing_pods()

    def filter_nodes(self, state: CycleState) -> FilterResults:
        filters: FilterResults = {}
        if self._required_affinity_terms:
            filters[_AFFINITY_MISMATCH] = self._match_required_affinity()
        if self._anti_affinity_counts:
            filters[_ANTI_AFFINITY_MISMATCH] = self._sum_by_node(self._anti_affinity_counts) == 0
        return filters

    def score_nodes(self, state: ScoreState) -> FloatArray | None:
        if not self._incoming_term_weights and not self._existing_term_weights:
            return None
        weights = self._sum_by_node(self._incoming_term_weights) + self._sum_by_node(self._existing_term_weights)
        weights = weights.take(state.node_indexes)
        min_weight = weights.min()
        scores: FloatArray = np.floor(MAX_NODE_SCORE * ((weights - min_weight) / max(weights.max() - min_weight, 1)))
        return scores

    def get_preferences(self) -> IntArray | None:
        return self._sum_by_node(self._incoming_term_weights) if self._incoming_term_weights else None

    def update_pod_count(self, pod: Pod, node_index: int, delta: int) -> bool:
        is_affected = self._update_affinity_counts(pod, node_index, delta)
        for term in self._independent_terms:
            is_affected |= self._apply_incoming_term(term, pod, node_index, delta)
        for term in pod.spec.pod_affinity_terms:
            if self._match_term(term, pod.namespace, self._pod):
                self._apply_existing_term(term, node_index, delta)
                is_affected = True
        return is_affected

    def add_nominated_pod(self, pod: Pod, node_indexes: IntArray) -> None:
        for declaring_pod, target_pod in ((self._pod, pod), (pod, self._pod)):
            for term in declaring_pod.spec.pod_affinity_terms:
                if is_required_anti_affinity(term) and self._match_term(term, declaring_pod.namespace, target_pod):
                    self._add_to_domains(self._anti_affinity_counts, term.topology_key, node_indexes, 1)

    def _count_existing_pods(self) -> None:
        request_table = self.context.request_table
        for namespace, term in request_table.existing_term_index.find_matching_keys(self._pod.labels):
            if self._match_term(term, namespace, self._pod):
                for node_index, pod_count in request_table.existing_term_counts[namespace, term].items():
                    self._apply_existing_term(term, node_index, pod_count)
        for term in self._required_affinity_terms[:1]:
            for pod, node_index in self._iter_selected_pods(term):
                self._update_affinity_counts(pod, node_index, 1)
        for term in self._independent_terms:
            for pod, node_index in self._iter_selected_pods(term):
                self._apply_incoming_term(term, pod, node_index, 1)

    def _iter_selected_pods(self, term: PodAffinityTerm) -> Iterator[tuple[Pod, int]]:
        """Yield each scheduled pod that `term` selects, with its node index. Terminating pods are included."""
        for pod in iter_term_pods(self._view, term, self._pod.namespace):
            if not pod.is_terminal and (node_index := self._node_table.index_by_name.get(pod.node)) is not None:
                yield pod, node_index

    def _match_term(self, term: PodAffinityTerm, declaring_namespace: str, pod: Pod) -> bool:
        return match_selector(term.selector, pod.labels) and match_namespace(
            self._view, term, declaring_namespace, pod.namespace
        )

    def _match_all_affinity_terms(self, pod: Pod) -> bool:
        return all(self._match_term(term, self._pod.namespace, pod) for term in self._required_affinity_terms)

    def _update_affinity_counts(self, pod: Pod, node_index: int, delta: int) -> bool:
        if not self._required_affinity_terms or not self._match_all_affinity_terms(pod):
            return False
        for term in self._required_affinity_terms:
            self._add_to_domains(self._affinity_counts, term.topology_key, node_index, delta)
        return True

    def _apply_incoming_term(self, term: PodAffinityTerm, pod: Pod, node_index: int, delta: int) -> bool:
        """Count `pod` if it matches `term`, a term of the incoming pod. Return whether it does."""
        if not self._match_term(term, self._pod.namespace, pod):
            return False
        if term.weight:
            amount = delta * _get_signed_weight(term)
            self._add_to_domains(self._incoming_term_weights, term.topology_key, node_index, amount)
        else:
            self._add_to_domains(self._anti_affinity_counts, term.topology_key, node_index, delta)
        return True

    def _apply_existing_term(self, term: PodAffinityTerm, node_index: int, delta: int) -> None:
        """Count `term`, a term of an existing pod that matches the incoming pod."""
        if is_required_anti_affinity(term):
            self._add_to_domains(self._anti_affinity_counts, term.topology_key, node_index, delta)
        else:
            amount = delta * _get_signed_weight(term)
            self._add_to_domains(self._existing_term_weights, term.topology_key, node_index, amount)

    def _add_to_domains(self, sums: _DomainSums, topology_key: str, node_indexes: int | IntArray, amount: int) -> None:
        domains = self._node_table.get_domains(topology_key)
        if topology_key not in sums:
            sums[topology_key] = np.zeros(len(domains.names) + 1, dtype=np.int64)
        sums[topology_key][domains.index_by_node[node_indexes]] += amount
        sums[topology_key][-1] = 0

    def _sum_by_node(self, sums: _DomainSums) -> IntArray:
        totals = np.zeros(self._node_table.node_count, dtype=np.int64)
        for topology_key, sum_by_domain in sums.items():
            totals += sum_by_domain.take(self._node_table.get_domains(topology_key).index_by_node)
        return totals

    def _match_required_affinity(self) -> NodeMask:
        # The first pod of a group with affinity to itself needs only a node with the topology keys.
        has_matching_pod = any(counts.any() for counts in self._affinity_counts.values())
        is_first_pod = not has_matching_pod and self._match_all_affinity_terms(self._pod)
        matching_nodes = self._node_table.all_nodes
        for term in self._required_affinity_terms:
            domains = self._node_table.get_domains(term.topology_key)
            if is_first_pod:
                matching_nodes = matching_nodes & domains.covered_nodes
            elif (counts := self._affinity_counts.get(term.topology_key)) is None:
                return ~self._node_table.all_nodes
            else:
                matching_nodes = matching_nodes & (counts.take(domains.index_by_node) > 0)
        return matching_nodes


def iter_term_pods(view: ClusterView, term: PodAffinityTerm, declaring_namespace: str) -> Iterator[Pod]:
    """Yield the pods in `view` that `term` selects, in any phase."""
    namespaces = view.namespaces if term.namespace_selector is not None else term.namespaces
    for namespace in dict.fromkeys(namespaces) or (declaring_namespace,):
        if match_namespace(view, term, declaring_namespace, namespace):
            yield from view.get_namespace(namespace).select_pods(term.selector)


def _get_signed_weight(term: PodAffinityTerm) -> int:
    return -term.weight if term.is_anti_affinity else term.weight or _HARD_POD_AFFINITY_WEIGHT


def is_required_anti_affinity(term: PodAffinityTerm) -> bool:
    return term.is_anti_affinity and not term.weight


def _is_namespace_local(term: PodAffinityTerm, namespace: str) -> bool:
    return term.namespace_selector is None and set(term.namespaces) <= {namespace}


def match_namespace(view: ClusterView, term: PodAffinityTerm, declaring_namespace: str, namespace: str) -> bool:
    if term.namespace_selector is None:
        return namespace in (term.namespaces or (declaring_namespace,))
    return namespace in term.namespaces or match_selector(
        term.namespace_selector, get_namespace_labels(view, namespace)
    )
