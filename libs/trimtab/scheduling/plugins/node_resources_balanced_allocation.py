"""NodeResourcesBalancedAllocation: prefers nodes whose requested fractions of CPU and memory would be similar."""

import numpy as np

from trimtab.api.objects import RESOURCES
from trimtab.scheduling.interface import MAX_NODE_SCORE, PodContext, ScorePlugin, ScoreState
from trimtab.scheduling.node_table import FloatArray


class NodeResourcesBalancedAllocation(ScorePlugin):
    weight = 1

    @classmethod
    def is_applicable(cls, context: PodContext) -> bool:
        return "cpu" in context.requests.requested or "memory" in context.requests.requested

    def score_nodes(self, state: ScoreState) -> FloatArray:
        """Return two rows: the balance with the pod (before Kubernetes 1.36), and its change (from 1.36)."""
        cpu_fractions, memory_fractions = (self._compute_fractions(state, resource) for resource in RESOURCES)
        # Row 0 is the balance with the pod and row 1 without it, each from 50 to 100 for equal fractions.
        balances: FloatArray = np.floor((1 - np.abs(cpu_fractions - memory_fractions) * 0.5) * MAX_NODE_SCORE)
        midpoint = MAX_NODE_SCORE // 2
        balances[1] = midpoint + np.floor((midpoint + balances[0] - balances[1]) * 0.5)
        return balances

    def _compute_fractions(self, state: ScoreState, resource: str) -> FloatArray:
        """Return the requested fraction of `resource` on each feasible node: a row with the pod, and one without."""
        fractions = np.empty((2, state.node_indexes.size))
        fractions[1] = state.node_resources.get_requested_amounts(resource).take(state.node_indexes)
        fractions[0] = fractions[1] + self.context.requests.requested.get(resource, 0)
        fractions /= self.context.node_table.get_nonzero_allocatable(resource).take(state.node_indexes)
        return np.minimum(fractions, 1, out=fractions)
