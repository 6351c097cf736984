"""Refuses actions in the whole cluster while many nodes are not Ready or many evictions fail."""

from collections.abc import Hashable

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.view import ClusterView
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.action_trackers import OUTCOME_WINDOW_S
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext
from trimtab.settings import Settings
from trimtab.units import format_duration

_MIN_UNREADY_NODES = 2  # One unready node is routine, even if it is a large share of a small cluster.
_MIN_FAILED_EVICTIONS = 3


class CircuitBreakerCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return not candidate.bypasses_circuit_breaker

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        return None

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        return context.breaker_refusal


class CircuitBreaker:
    """Open while the view is stale, too many nodes are not Ready, or too many recent evictions have failed."""

    def __init__(self, view: ClusterView, settings: Settings, history: ActionHistory) -> None:
        self._view, self._settings, self._history = view, settings, history
        self._node_revision = -1
        self._unready_node_count = 0

    def check_health(self, now_s: float) -> Refusal | None:
        """Return why the breaker is open, or `None` if it is closed."""
        return self.check_cluster(now_s) or self._check_failed_evictions(now_s)

    def check_cluster(self, now_s: float) -> Refusal | None:
        """Like `check_health`, for an eviction whose replacement has already succeeded."""
        if stale_reason := self._view.get_stale_reason(now_s):
            return Refusal(RefusalCode.STALE_VIEW, stale_reason)
        return self._check_unready_nodes()

    def _check_unready_nodes(self) -> Refusal | None:
        nodes = self._view.nodes
        if self._node_revision != self._view.node_revision:
            self._node_revision = self._view.node_revision
            self._unready_node_count = sum(not node.ready for node in nodes.values())
        unready_count, max_percent = self._unready_node_count, self._settings.max_unready_nodes_percent
        if unready_count < _MIN_UNREADY_NODES or unready_count * 100 <= max_percent * len(nodes):
            return None
        reason = f"{unready_count} of {len(nodes)} nodes are not Ready, which is over {max_percent}%"
        return Refusal(RefusalCode.BREAKER, reason)

    def _check_failed_evictions(self, now_s: float) -> Refusal | None:
        failure_count, total_count = self._history.outcomes.count_recent_outcomes(now_s)
        if failure_count < _MIN_FAILED_EVICTIONS or 2 * failure_count < total_count:
            return None
        window = format_duration(OUTCOME_WINDOW_S)
        reason = f"{failure_count} of the {total_count} evictions in the last {window} did not end as predicted"
        return Refusal(RefusalCode.BREAKER, reason)
