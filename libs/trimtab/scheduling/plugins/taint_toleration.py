"""TaintToleration: an intolerable PreferNoSchedule taint lowers the score of a node, and any other rejects it."""

from functools import cached_property

import numpy as np

from trimtab.api.objects import PodSpec, Taint, Toleration
from trimtab.api.refusals import RefusalCode
from trimtab.scheduling.interface import (
    MAX_NODE_SCORE,
    FailureReason,
    ScorePlugin,
    ScoreState,
    StaticFilterPlugin,
    normalize_scores,
)
from trimtab.scheduling.node_table import FloatArray, IntArray, NodeMask, NodeTable


class TaintToleration(StaticFilterPlugin, ScorePlugin):
    failure_reason = FailureReason(RefusalCode.TAINT, "with a taint that it does not tolerate")
    weight = 3

    def match_nodes(self) -> NodeMask:
        return match_tolerations(self.context.node_table, self.context.pod.spec)

    def score_nodes(self, state: ScoreState) -> FloatArray | None:
        counts = self._soft_taint_counts
        return None if counts is None else MAX_NODE_SCORE - normalize_scores(counts.take(state.node_indexes))

    def get_preferences(self) -> IntArray | None:
        return None if self._soft_taint_counts is None else -self._soft_taint_counts

    @cached_property
    def _soft_taint_counts(self) -> IntArray | None:
        """The number of intolerable PreferNoSchedule taints on each node, or `None` if no node has one."""
        node_table, spec = self.context.node_table, self.context.pod.spec
        counts = node_table.get_or_compute_value(
            ("soft taint counts", spec.tolerations), lambda: _count_intolerable_taints(node_table, spec, is_soft=True)
        )
        return counts if counts.any() else None


def match_tolerations(node_table: NodeTable, spec: PodSpec) -> NodeMask:
    """Return the nodes whose NoSchedule and NoExecute taints `spec` tolerates."""
    return node_table.get_or_compute_value(
        ("tolerated", spec.tolerations),
        lambda: ~_count_intolerable_taints(node_table, spec, is_soft=False).astype(bool),
    )


def is_taint_tolerated(spec: PodSpec, taint: Taint) -> bool:
    return any(_match_toleration(toleration, taint) for toleration in spec.tolerations)


def _count_intolerable_taints(node_table: NodeTable, spec: PodSpec, *, is_soft: bool) -> IntArray:
    counts = np.zeros(node_table.node_count, dtype=np.int64)
    for taint, node_indexes in node_table.node_indexes_by_taint.items():
        if (taint.effect == "PreferNoSchedule") == is_soft and not is_taint_tolerated(spec, taint):
            counts[node_indexes] += 1
    return counts


def _match_toleration(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    return toleration.operator == "Exists" or (toleration.operator in ("", "Equal") and toleration.value == taint.value)
