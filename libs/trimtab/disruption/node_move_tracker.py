"""The moves of the last hour by node, from which the node strategies know what is in progress and what has moved."""

from collections import Counter
from collections.abc import Mapping

from trimtab.disruption.action_trackers import ActionEntry
from trimtab.units import HOUR_S


class NodeMoveTracker:
    def __init__(self) -> None:
        self._moves: dict[str, ActionEntry] = {}  # By action ID: the latest phase of each move that may have happened.
        self._source_periods: dict[str, dict[str, tuple[float, float]]] | None = None
        self._replacement_uids: set[str] = set()

    def record_eviction(self, entry: ActionEntry) -> None:
        action = entry.action
        if "move" in action.purposes and action.phase != "prepared":
            self._moves[action.id], self._source_periods = entry, None
            self._replacement_uids.add(action.replacement_uid)
            if action.phase in ("abandoned", "simulated"):
                del self._moves[action.id]

    def prune_expired(self, now_s: float) -> None:
        self._moves = {key: entry for key, entry in self._moves.items() if entry.time_s >= now_s - HOUR_S}
        self._replacement_uids = {action.replacement_uid for action, _ in self._moves.values()}
        self._source_periods = None

    def get_source_periods(self, strategy: str) -> Mapping[str, tuple[float, float]]:
        """Return, by node, when the first move of `strategy` off it started and when the last one last progressed."""
        if self._source_periods is None:
            self._source_periods = {}
            for action, time_s in self._moves.values():
                periods = self._source_periods.setdefault(action.strategy, {})
                first_s, last_s = periods.get(action.source_node, (action.started_s, time_s))
                periods[action.source_node] = min(first_s, action.started_s), max(last_s, time_s)
        return self._source_periods.get(strategy, {})

    def get_origin_nodes(self) -> dict[str, str]:
        """Return, by the UID of each replacement, the node of the pod that it replaced."""
        return {
            action.replacement_uid: action.source_node for action, _ in self._moves.values() if action.replacement_uid
        }

    def is_replacement(self, pod_uid: str) -> bool:
        return pod_uid in self._replacement_uids

    def count_moves_by_node(self, start_s: float) -> Counter[str]:
        """Count the moves after `start_s`, for their source and for their destination."""
        actions = (action for action, time_s in self._moves.values() if time_s > start_s)
        return Counter(node for action in actions for node in (action.source_node, action.target_node) if node)
