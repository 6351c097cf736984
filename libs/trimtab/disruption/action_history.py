"""The evictor's past and open actions. They are rebuilt from the `actions` topic, so every limit survives a restart."""

from collections.abc import Iterator
from contextlib import contextmanager

from trimtab.api.objects import WorkloadId
from trimtab.api.records import IN_PROGRESS_PHASES, Action, ContainerResources
from trimtab.cluster.namespace_view import update_dict_index
from trimtab.disruption.action_trackers import (
    OUTCOME_WINDOW_S,
    ActionEntry,
    AdmissionTracker,
    BackoffTracker,
    DisruptionTracker,
    MoveTracker,
    OutcomeTracker,
    RejectionTracker,
    RenewalTracker,
    ReplacementTracker,
    SimulationTracker,
    select_unexpired_entries,
)
from trimtab.disruption.node_move_tracker import NodeMoveTracker
from trimtab.units import DAY_S


class ActionHistory:
    """Orders and deduplicates the phases of actions, and passes each new one to the trackers.

    Read a tracker through its attribute; write only through this class.
    """

    def __init__(self) -> None:
        self.open_actions: dict[str, ActionEntry] = {}  # By action ID.
        self._open_actions_by_workload: dict[WorkloadId, dict[str, Action]] = {}
        self._closed_actions: dict[str, ActionEntry] = {}
        # The latest `started_s` among the pruned actions, so that a redelivered phase cannot reopen one of them.
        self._pruned_until_s: dict[WorkloadId, float] = {}

        self.admission = AdmissionTracker()
        self.backoffs = BackoffTracker()
        self.disruptions = DisruptionTracker()
        self.moves = MoveTracker()
        self.node_moves = NodeMoveTracker()
        self.outcomes = OutcomeTracker()
        self.rejections = RejectionTracker()
        self.renewals = RenewalTracker()
        self.replacements = ReplacementTracker()
        self._simulations = SimulationTracker()
        self._eviction_trackers = (
            self.backoffs,
            self.moves,
            self.node_moves,
            self.outcomes,
            self.renewals,
            self.replacements,
        )

    def record_action(self, action: Action, time_s: float) -> None:
        """Record a phase of `action`. Ignore a refusal, a duplicate, and a phase that precedes the recorded one."""
        previous_entry = self.open_actions.get(action.id) or self._closed_actions.get(action.id)
        if action.phase == "refused" or self._is_outdated(action, previous_entry):
            return
        entry, is_open = ActionEntry(action, time_s), action.phase in IN_PROGRESS_PHASES
        self.open_actions.pop(action.id, None)
        (self.open_actions if is_open else self._closed_actions)[action.id] = entry
        update_dict_index(self._open_actions_by_workload, action.workload, action.id, action if is_open else None)

        self.disruptions.record_action(entry, previous_entry)
        self.rejections.record_action(entry)
        self._simulations.record_action(action)
        if action.verb == "evict":
            for tracker in (self.admission, *self._eviction_trackers):
                tracker.record_eviction(entry)

    def _is_outdated(self, action: Action, previous_entry: ActionEntry | None) -> bool:
        if previous_entry is None:
            return action.started_s <= self._pruned_until_s.get(action.workload, -1.0)
        return _get_progress_key(action) <= _get_progress_key(previous_entry.action)

    def prune_expired(self, now_s: float) -> None:
        """Delete the state that can no longer affect a decision at `now_s` or later."""
        for action, time_s in self._closed_actions.values():
            if time_s < now_s - OUTCOME_WINDOW_S:
                pruned_until_s = self._pruned_until_s.get(action.workload, 0.0)
                self._pruned_until_s[action.workload] = max(action.started_s, pruned_until_s)
        self._pruned_until_s = {
            workload: time_s for workload, time_s in self._pruned_until_s.items() if time_s >= now_s - DAY_S
        }
        self._closed_actions = select_unexpired_entries(self._closed_actions, now_s)
        for tracker in (self.disruptions, *self._eviction_trackers):
            tracker.prune_expired(now_s)

    def delete_pod_entries(self, pod_uid: str) -> None:
        for tracker in (self.rejections, self.replacements, self._simulations):
            tracker.delete_pod(pod_uid)

    @contextmanager
    def exclude_action(self, action: Action) -> Iterator[None]:
        """Hide the prepared `action` within the block, so that it does not count against its own revalidation."""
        entry = self.open_actions.pop(action.id)
        self.disruptions.discard_action(action.id)
        update_dict_index(self._open_actions_by_workload, action.workload, action.id, None)
        try:
            yield
        finally:
            self.record_action(*entry)

    def list_open_actions(self, workload: WorkloadId) -> list[Action]:
        return list(self._open_actions_by_workload.get(workload, {}).values())

    def is_awaiting_placement(self, workload: WorkloadId) -> bool:
        """Return whether `workload` has an open disruptive action whose replacement has no node yet."""
        return any(
            action.is_disruptive and action.phase != "placed" and not action.target_node
            for action in self.list_open_actions(workload)
        )

    def is_simulated(self, pod_uid: str, sizes: tuple[ContainerResources, ...] | None = None) -> bool:
        """Return whether a dry run has already evicted `pod_uid`, or resized it to `sizes`."""
        return self._simulations.is_simulated(pod_uid, sizes)


def _get_progress_key(action: Action) -> tuple[int, bool, bool]:
    """Return a key that orders the records of one action. Every final phase ranks last."""
    is_open = action.phase in IN_PROGRESS_PHASES
    phase_index = IN_PROGRESS_PHASES.index(action.phase) if is_open else len(IN_PROGRESS_PHASES)
    return phase_index, bool(action.replacement), bool(action.target_node)
