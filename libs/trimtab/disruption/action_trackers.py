"""The state that the gate's checks derive from past actions. `ActionHistory` passes each new phase to each tracker."""

from collections.abc import Mapping
from typing import NamedTuple

from trimtab.api.objects import WorkloadId
from trimtab.api.records import Action, ContainerResources
from trimtab.api.refusals import RefusalCode
from trimtab.api.verification_codes import VerificationCode
from trimtab.cluster.namespace_view import update_dict_index
from trimtab.cluster.pod_startup import DEFAULT_STARTUP_S
from trimtab.disruption.admission_acks import is_admission_required
from trimtab.units import DAY_S, HOUR_S

# Also the retention of a closed action, so it must exceed the window of every rate limit.
OUTCOME_WINDOW_S = 600.0
INITIAL_BACKOFF_S = 900.0
ADMISSION_DOWN_BACKOFF_S = 60.0
MAX_BACKOFF_S = float(DAY_S)
_INITIAL_REJECTION_BACKOFF_S = 60.0
_MAX_REJECTION_BACKOFF_S = float(HOUR_S)
_BACKOFF_MULTIPLIER = 4
_MAX_BACKOFF_EXPONENT = 8


class ActionEntry(NamedTuple):
    action: Action
    time_s: float  # When the action entered its current phase.


def is_pending_as_predicted(action: Action) -> bool:
    """Return whether `action` failed only because no node was added for its replacement.

    Such a failure is no evidence against admission or the scheduler model.
    """
    return action.awaits_node and action.code == VerificationCode.PENDING


def is_before_surge_eviction(action: Action) -> bool:
    """Return whether `action` is a surge that has not evicted its pod, or that was rolled back."""
    return action.is_surge and action.phase not in ("done", "verified")


def select_unexpired_entries(entries: Mapping[str, ActionEntry], now_s: float) -> dict[str, ActionEntry]:
    """Return the `entries` that are at most `OUTCOME_WINDOW_S` old."""
    return {key: entry for key, entry in entries.items() if entry.time_s >= now_s - OUTCOME_WINDOW_S}


def _compute_backoff_s(
    prior_backoff_count: int, initial_s: float = INITIAL_BACKOFF_S, max_s: float = MAX_BACKOFF_S
) -> float:
    exponent = min(prior_backoff_count, _MAX_BACKOFF_EXPONENT)
    return float(min(initial_s * _BACKOFF_MULTIPLIER**exponent, max_s))


class DisruptionTracker:
    """The disruptive actions and removals that count toward rate limits and `maxUnavailable`."""

    def __init__(self) -> None:
        self._disruptions: dict[str, ActionEntry] = {}  # By action ID, with the time of the API call.
        self._unconfirmed_calls: dict[str, ActionEntry] = {}  # By pod UID.

    def record_action(self, entry: ActionEntry, previous_entry: ActionEntry | None) -> None:
        action = entry.action
        if not action.is_disruptive and action.verb != "remove":
            return
        if action.phase == "abandoned":
            self.discard_action(action.id)
        elif previous_entry is None or previous_entry.action.phase in ("prepared", "intent"):
            self._disruptions[action.id] = entry
        elif action.is_surge:
            is_eviction = action.phase == "done"
            time_s = entry.time_s if is_eviction else self._disruptions.get(action.id, entry).time_s
            self._disruptions[action.id] = ActionEntry(action, time_s)
        if action.code == VerificationCode.LOST_CALL and not action.is_surge:
            self._unconfirmed_calls[action.pod_uid] = entry
        elif action.phase == "done":
            self._unconfirmed_calls.pop(action.pod_uid, None)

    def discard_action(self, action_id: str) -> None:
        self._disruptions.pop(action_id, None)

    def prune_expired(self, now_s: float) -> None:
        self._disruptions = select_unexpired_entries(self._disruptions, now_s)
        self._unconfirmed_calls = select_unexpired_entries(self._unconfirmed_calls, now_s)

    def list_entries_since(self, start_s: float) -> list[ActionEntry]:
        """Return the disruptions after `start_s`, and the prepared ones of any age, which may still happen."""
        return [
            entry for entry in self._disruptions.values() if entry.time_s > start_s or entry.action.phase == "prepared"
        ]

    def has_unconfirmed_call(self, pod_uid: str) -> bool:
        """Return whether a disruptive call for `pod_uid` was lost, and so may still reach the API server."""
        return pod_uid in self._unconfirmed_calls


class OutcomeTracker:
    """How recent evictions ended, for the circuit breaker."""

    def __init__(self) -> None:
        self._outcomes: dict[str, ActionEntry] = {}  # By action ID.
        self._starting: dict[str, ActionEntry] = {}  # By action ID: the replacement has a node and is not Ready yet.

    def record_eviction(self, entry: ActionEntry) -> None:
        action = entry.action
        if action.replaces_failing_pod:  # If its replacement fails too, that is no evidence of a cluster-wide fault.
            return
        if action.phase == "placed":
            self._starting[action.id] = entry
        else:
            self._starting.pop(action.id, None)
        if action.phase in ("verified", "missed") and not is_pending_as_predicted(action):
            self._outcomes[action.id] = entry

    def prune_expired(self, now_s: float) -> None:
        self._outcomes = select_unexpired_entries(self._outcomes, now_s)

    def count_recent_outcomes(self, now_s: float) -> tuple[int, int]:
        """Return the number of failed evictions and of all finished evictions within `OUTCOME_WINDOW_S`.

        A workload whose replacement has just exceeded its expected startup time adds one to both, until it is Ready.
        """
        actions = [entry.action for entry in select_unexpired_entries(self._outcomes, now_s).values()]
        overdue_workloads = {
            action.workload
            for action, placed_s in self._starting.values()
            if 0 < now_s - placed_s - (action.expected_startup_s or DEFAULT_STARTUP_S) <= OUTCOME_WINDOW_S
        }
        failure_count = sum(action.phase == "missed" for action in actions)
        return failure_count + len(overdue_workloads), len(actions) + len(overdue_workloads)

    def get_last_outcome(self, workload: WorkloadId) -> Action | None:
        return next((action for action, _ in reversed(self._outcomes.values()) if action.workload == workload), None)


class _FailureSeries(NamedTuple):
    last_action: Action
    failure_count: int


class BackoffTracker:
    """Each workload's consecutive failed evictions, which determine its exponential back-off."""

    def __init__(self) -> None:
        self._series_by_workload: dict[WorkloadId, _FailureSeries] = {}

    def record_eviction(self, entry: ActionEntry) -> None:
        action = entry.action
        if action.phase != "missed":
            return
        series = self._series_by_workload.get(action.workload)
        if series is None or action.paused_until_s > series.last_action.paused_until_s:
            self._series_by_workload[action.workload] = _FailureSeries(
                action, series.failure_count + 1 if series else 1
            )

    def prune_expired(self, now_s: float) -> None:
        self._series_by_workload = {
            workload: series
            for workload, series in self._series_by_workload.items()
            if now_s < series.last_action.paused_until_s + DAY_S
        }

    def get_last_failure(self, workload: WorkloadId) -> Action | None:
        series = self._series_by_workload.get(workload)
        return series.last_action if series else None

    def compute_next_backoff_s(self, workload: WorkloadId, *, admission_was_down: bool) -> float:
        """Return the back-off that a failure of `workload` would start now.

        `admission_was_down` shortens only the first one. Otherwise a Trimtab that crashed after each eviction would
        evict indefinitely.
        """
        if series := self._series_by_workload.get(workload):
            return _compute_backoff_s(series.failure_count)
        return ADMISSION_DOWN_BACKOFF_S if admission_was_down else _compute_backoff_s(0)


class ReplacementTracker:
    """The pods that replaced evicted ones."""

    def __init__(self) -> None:
        self._last_recorded_s: dict[str, float] = {}  # By replacement UID.
        self._failures: dict[str, Action] = {}  # By replacement UID, until that pod is deleted.

    def record_eviction(self, entry: ActionEntry) -> None:
        action = entry.action
        if action.replacement_uid:
            self._last_recorded_s[action.replacement_uid] = entry.time_s
            if action.phase == "missed":
                self._failures[action.replacement_uid] = action

    def prune_expired(self, now_s: float) -> None:
        self._last_recorded_s = {
            uid: time_s for uid, time_s in self._last_recorded_s.items() if time_s >= now_s - OUTCOME_WINDOW_S
        }

    def delete_pod(self, pod_uid: str) -> None:
        self._failures.pop(pod_uid, None)

    def is_recent_replacement(self, pod_uid: str) -> bool:
        return pod_uid in self._last_recorded_s

    def get_failure(self, replacement_uid: str) -> Action | None:
        """Return the failed eviction that created the pod `replacement_uid`, if any."""
        return self._failures.get(replacement_uid)


class CompletedMove(NamedTuple):
    """A move whose replacement became Ready."""

    pod_name: str
    node_name: str
    generation: int
    prior_revert_count: int
    time_s: float

    @property
    def retry_s(self) -> float:
        """When the next move may start if this one is reverted. A first revert may be coincidence, so has no delay."""
        return self.time_s + (_compute_backoff_s(self.prior_revert_count - 1) if self.prior_revert_count else 0.0)


class MoveTracker:
    """Completed moves, from which the gate detects that another controller reverts them."""

    def __init__(self) -> None:
        self._moves: dict[WorkloadId, dict[str, CompletedMove]] = {}

    def record_eviction(self, entry: ActionEntry) -> None:
        action = entry.action
        if action.phase == "done":
            update_dict_index(self._moves, action.workload, action.pod_uid, None)
        elif action.phase == "verified" and "move" in action.purposes and not action.code:
            move = CompletedMove(
                action.replacement, action.target_node, action.generation, action.reverted_move_count, entry.time_s
            )
            update_dict_index(self._moves, action.workload, action.replacement_uid, move)

    def prune_expired(self, now_s: float) -> None:
        for workload, moves in list(self._moves.items()):
            for uid in [uid for uid, move in moves.items() if now_s >= move.retry_s + DAY_S]:
                update_dict_index(self._moves, workload, uid, None)

    def get_completed_moves(self, workload: WorkloadId) -> Mapping[str, CompletedMove]:
        """Return the moves by replacement UID, except those whose replacement Trimtab has since evicted."""
        return self._moves.get(workload, {})


class Renewal(NamedTuple):
    """The replacement of a pod that was evicted because it was failing."""

    pod_name: str
    prior_failure_count: int
    time_s: float

    @property
    def retry_s(self) -> float:
        """When the next failing pod may be evicted, if this replacement fails too."""
        return self.time_s + _compute_backoff_s(self.prior_failure_count)


class RenewalTracker:
    def __init__(self) -> None:
        self._renewals: dict[str, Renewal] = {}  # By replacement UID.

    def record_eviction(self, entry: ActionEntry) -> None:
        action = entry.action
        if action.replaces_failing_pod and action.replacement_uid:
            renewal = Renewal(action.replacement, action.failed_replacement_count, entry.time_s)
            self._renewals[action.replacement_uid] = renewal

    def prune_expired(self, now_s: float) -> None:
        self._renewals = {uid: renewal for uid, renewal in self._renewals.items() if now_s < renewal.retry_s + DAY_S}

    def get_renewal(self, replacement_uid: str) -> Renewal | None:
        return self._renewals.get(replacement_uid)


class AdmissionTracker:
    """The result of the last eviction that showed whether admission works."""

    def __init__(self) -> None:
        self._last_result_s = 0.0
        self._has_succeeded = False

    def record_eviction(self, entry: ActionEntry) -> None:
        action = entry.action
        if (
            is_admission_required(action)
            and action.replacement
            and action.phase in ("released", "done", "placed", "missed")
            and action.code != VerificationCode.SIZE_REFUSED
            and not is_pending_as_predicted(action)
        ):
            self._last_result_s, self._has_succeeded = entry.time_s, action.phase != "missed"

    def is_verified(self, now_s: float) -> bool:
        return self._has_succeeded and self._last_result_s >= now_s - OUTCOME_WINDOW_S


class _Rejection(NamedTuple):
    sizes: tuple[ContainerResources, ...]
    rejection_count: int
    retry_s: float


class RejectionTracker:
    """Each pod's last in-place resize that the API server rejected. The cause may end, so a rejection expires."""

    def __init__(self) -> None:
        self._rejections_by_pod_uid: dict[str, _Rejection] = {}

    def record_action(self, entry: ActionEntry) -> None:
        action = entry.action
        if action.code == RefusalCode.RESIZE_REJECTED:
            previous = self._rejections_by_pod_uid.get(action.pod_uid)
            prior_count = previous.rejection_count if previous else 0
            delay_s = _compute_backoff_s(prior_count, _INITIAL_REJECTION_BACKOFF_S, _MAX_REJECTION_BACKOFF_S)
            self._rejections_by_pod_uid[action.pod_uid] = _Rejection(
                action.sizes, prior_count + 1, entry.time_s + delay_s
            )
        elif action.verb == "resize" and action.phase == "done":
            self.delete_pod(action.pod_uid)

    def delete_pod(self, pod_uid: str) -> None:
        self._rejections_by_pod_uid.pop(pod_uid, None)

    def get_rejected_sizes(self, pod_uid: str, now_s: float) -> tuple[ContainerResources, ...]:
        """Return the sizes that may not be requested for `pod_uid` at `now_s`, if any."""
        rejection = self._rejections_by_pod_uid.get(pod_uid)
        return rejection.sizes if rejection and now_s < rejection.retry_s else ()


class SimulationTracker:
    """The actions that a dry run has simulated, and must not repeat on a pod."""

    def __init__(self) -> None:
        self._actions_by_pod_uid: dict[str, Action] = {}

    def record_action(self, action: Action) -> None:
        if action.phase == "simulated":
            self._actions_by_pod_uid[action.pod_uid] = action

    def delete_pod(self, pod_uid: str) -> None:
        self._actions_by_pod_uid.pop(pod_uid, None)

    def is_simulated(self, pod_uid: str, sizes: tuple[ContainerResources, ...] | None) -> bool:
        action = self._actions_by_pod_uid.get(pod_uid)
        return action is not None and (action.verb == "evict" or action.sizes == sizes)
