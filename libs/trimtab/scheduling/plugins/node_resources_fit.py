"""NodeResourcesFit: the requests of a pod must fit on the node. The score is LeastAllocated or MostAllocated."""

from functools import cache

import numpy as np

from trimtab.api.refusals import RefusalCode
from trimtab.scheduling.interface import (
    MAX_NODE_SCORE,
    CycleState,
    FailureReason,
    FilterPlugin,
    FilterResults,
    ScorePlugin,
    ScoreState,
)
from trimtab.scheduling.node_resources import NON_ZERO_CPU, NON_ZERO_MEMORY
from trimtab.scheduling.node_table import FloatArray
from trimtab.scheduling.profiles import ScoringStrategy


class NodeResourcesFit(FilterPlugin, ScorePlugin):
    weight = 1

    def filter_nodes(self, state: CycleState) -> FilterResults:
        return {
            _get_failure_reason(resource): state.node_resources.get_free_amounts(resource) >= amount
            for resource, amount in self.context.requests.requested.items()
        }

    def score_nodes(self, state: ScoreState) -> FloatArray:
        requests = self.context.requests.non_zero_requested
        cpu_scores = self._score_resource(state, "cpu", NON_ZERO_CPU, requests.cpu_millicores or 0)
        memory_scores = self._score_resource(state, "memory", NON_ZERO_MEMORY, requests.memory_bytes or 0)
        scores: FloatArray = np.floor((cpu_scores + memory_scores) * 0.5)
        return scores

    def _score_resource(self, state: ScoreState, resource: str, non_zero_resource: str, amount: int) -> FloatArray:
        """Return, by feasible node, the free or the requested percentage of `resource` after adding `amount`."""
        allocatable = self.context.node_table.get_nonzero_allocatable(resource).take(state.node_indexes)
        requested = state.node_resources.get_requested_amounts(non_zero_resource).take(state.node_indexes)
        requested = np.minimum(requested + amount, allocatable)
        is_most_allocated = self.context.scoring_strategy is ScoringStrategy.MOST_ALLOCATED
        scored_amounts = requested if is_most_allocated else allocatable - requested
        scores: FloatArray = np.floor(scored_amounts * MAX_NODE_SCORE / allocatable)
        return scores


@cache
def _get_failure_reason(resource: str) -> FailureReason:
    description = "with no free pod slot" if resource == "pods" else f"without enough free {resource}"
    return FailureReason(RefusalCode.NO_CAPACITY, description, resource)
