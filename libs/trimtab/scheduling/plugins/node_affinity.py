"""NodeAffinity: the node selector, and the required and preferred node affinity of a pod."""

import numpy as np

from trimtab.api.objects import PodSpec
from trimtab.api.refusals import RefusalCode
from trimtab.cluster.replacement import STEER_WEIGHT
from trimtab.scheduling.interface import FailureReason, ScorePlugin, ScoreState, StaticFilterPlugin, normalize_scores
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask, NodeTable, NodeTerms


class NodeAffinity(StaticFilterPlugin, ScorePlugin):
    failure_reason = FailureReason(RefusalCode.NODE_AFFINITY, "outside its node selector or affinity")
    weight = 2
    reads_steered_nodes = True

    def match_nodes(self) -> NodeMask:
        return match_node_affinity(self.context.node_table, self.context.pod.spec)

    def score_nodes(self, state: ScoreState) -> FloatArray | None:
        weights = self.get_preferences()
        if state.steered_nodes is not None:
            weights = STEER_WEIGHT * state.steered_nodes + (0 if weights is None else weights)
        return None if weights is None else normalize_scores(weights.take(state.node_indexes))

    def get_preferences(self) -> IntArray | None:
        """Return, by node, the sum of the weights of the preferred terms that match."""
        terms = self.context.pod.spec.preferred_node_affinity
        return sum_preferred_weights(self.context.node_table, terms) if terms else None


def sum_preferred_weights(node_table: NodeTable, terms: NodeTerms) -> IntArray:
    weights = (term.weight * node_table.match_node_terms((term,)) for term in terms)
    return node_table.get_or_compute_value(
        ("preferred node affinity", terms), lambda: sum(weights, np.zeros(node_table.node_count, np.int64))
    )


def match_node_affinity(node_table: NodeTable, spec: PodSpec) -> NodeMask:
    """Return the nodes that match both the node selector and the required node affinity of `spec`."""
    selector, terms = spec.node_selector, spec.required_node_affinity
    return node_table.get_or_compute_value(
        ("required node affinity", selector, terms),
        lambda: node_table.match_selector(selector) & node_table.match_node_terms(terms),
    )
