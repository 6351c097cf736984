"""Orders the moves of different workloads, so that a suboptimal move follows those that may free a better node."""

import math
from collections.abc import Iterator

from trimtab.api.objects import WorkloadId
from trimtab.api.records import Action
from trimtab.descheduling.strategy import MoveRank
from trimtab.disruption.action_history import ActionHistory

DEFERRAL_TIMEOUT_S = 300.0  # Constant churn must not stop the suboptimal moves.
_MAX_DEFERRED_WORKLOADS = 50  # Each costs one more evaluation.


class MoveDeferrals:
    """A move waits for those of a lower rank. The state only affects order, so a successor needs none of it."""

    def __init__(self, history: ActionHistory) -> None:
        self._history = history
        self._deferred_ranks: dict[WorkloadId, MoveRank] = {}
        self._action_ranks: dict[str, MoveRank] = {}  # By action ID. Any other move counts as optimal.
        self._deadline_s = math.inf  # Of all deferrals since there was last neither one nor an open move.

    def __len__(self) -> int:
        return len(self._deferred_ranks)

    def get_max_rank(self, now_s: float) -> MoveRank:
        """Return the highest rank that need not be deferred."""
        can_defer = now_s < self._deadline_s and len(self) < _MAX_DEFERRED_WORKLOADS
        return MoveRank.OPTIMAL if can_defer else MoveRank.VIOLATING

    def defer_workload(self, workload: WorkloadId, rank: MoveRank, now_s: float) -> None:
        self._deferred_ranks[workload] = rank
        self._deadline_s = min(self._deadline_s, now_s + DEFERRAL_TIMEOUT_S)

    def record_action(self, action: Action, rank: MoveRank) -> None:
        open_actions = self._history.open_actions
        self._action_ranks = {key: value for key, value in self._action_ranks.items() if key in open_actions}
        self._action_ranks[action.id] = rank

    def iter_released_workloads(self, now_s: float) -> Iterator[tuple[WorkloadId, MoveRank]]:
        """Yield each workload that need wait no longer, with its highest allowed rank.

        A workload is removed only when the caller requests the next, unless it was deferred again with a higher rank.
        """
        if self._deadline_s == math.inf:
            return
        is_expired = now_s >= self._deadline_s
        for rank in MoveRank:
            if not is_expired and rank > min(self._iter_open_ranks(), default=rank):
                return
            for workload in [key for key, value in self._deferred_ranks.items() if value == rank]:
                yield workload, MoveRank.VIOLATING if is_expired else rank
                if self._deferred_ranks[workload] == rank:
                    del self._deferred_ranks[workload]
        if next(self._iter_open_ranks(), None) is None:
            self._deadline_s = math.inf

    def _iter_open_ranks(self) -> Iterator[MoveRank]:
        actions = (action for action, _ in self._history.open_actions.values() if "move" in action.purposes)
        return (self._action_ranks.get(action.id, MoveRank.OPTIMAL) for action in actions)
