"""A bounded log of each workload's actions, refusals, violations and OOM kills."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from trimtab.api.objects import WorkloadId
from trimtab.api.records import Action, OomKill, Violation
from trimtab.api.topics import get_record_address
from trimtab_console.report_schema import PhaseTransition

_VIOLATION_MERGE_WINDOW_S = 60.0
_MAX_TRANSITIONS = 16
# Each limit applies once to actions, and once to all other entries together.
MAX_ENTRIES_PER_WORKLOAD = 60
MAX_ENTRIES = 20_000


class EventLogEntry(Struct, frozen=True, gc=False):
    """One action with all its phases, one refusal with all its repeats, or one observation."""

    kind: Literal["action", "refusal", "violation", "cured", "oom"]
    time_s: float
    updated_s: float
    body: Action | Violation | OomKill
    transitions: tuple[PhaseTransition, ...] = ()


class EventLog:
    def __init__(self) -> None:
        self._entry_ids = count()
        self._entries: dict[WorkloadId, dict[int, EventLogEntry]] = {}
        # Two queues, so that many refusals or OOM kills never displace the entry of an eviction.
        self._action_queue: OrderedDict[int, WorkloadId] = OrderedDict()
        self._other_queue: OrderedDict[int, WorkloadId] = OrderedDict()

    def list_workloads(self, namespace: str) -> list[WorkloadId]:
        return [workload for workload in self._entries if workload.namespace == namespace]

    def list_entries(self, workload: WorkloadId) -> list[EventLogEntry]:
        """Return the entries of `workload`, oldest first."""
        return sorted(self._entries.get(workload, {}).values(), key=lambda entry: entry.time_s)

    def get_last_oom_kill_s(self, workload: WorkloadId) -> float | None:
        kill_times_s = (entry.time_s for _, entry in self._iter_newest_first(workload) if entry.kind == "oom")
        return max(kill_times_s, default=None)

    def list_recent_actions(self, limit: int) -> list[EventLogEntry]:
        """Return at most `limit` actions and refusals of all workloads, newest first."""
        candidates: list[tuple[float, int, EventLogEntry]] = []
        for queue in (self._action_queue, self._other_queue):
            entries = ((entry_id, self._entries[workload][entry_id]) for entry_id, workload in reversed(queue.items()))
            actions = ((entry.time_s, entry_id, entry) for entry_id, entry in entries if isinstance(entry.body, Action))
            candidates += islice(actions, limit)
        return [entry for _, _, entry in sorted(candidates, reverse=True)[:limit]]

    def list_observations(self) -> list[EventLogEntry]:
        """Return the violations and OOM kills, oldest first. Unlike actions, no journal restores them."""
        entries = (self._entries[workload][entry_id] for entry_id, workload in self._other_queue.items())
        return [entry for entry in entries if entry.kind != "refusal"]

    def restore_entries(self, entries: Iterable[EventLogEntry]) -> None:
        for entry in entries:
            self._add_entry(entry)

    def record_action(self, action: Action, time_s: float) -> None:
        if action.phase == "refused":
            self._record_refusal(action, time_s)
            return
        transition = PhaseTransition(action.phase, time_s)
        for entry_id, entry in self._iter_newest_first(action.workload):
            if entry.kind == "action" and isinstance(entry.body, Action) and entry.body.id == action.id:
                if transition not in entry.transitions:
                    transitions = (*entry.transitions, transition)[-_MAX_TRANSITIONS:]
                    self._entries[action.workload][entry_id] = replace(
                        entry, updated_s=time_s, body=action, transitions=transitions
                    )
                return
        self._add_entry(EventLogEntry("action", time_s, time_s, action, (transition,)))

    def _record_refusal(self, action: Action, time_s: float) -> None:
        refusal_key = _get_refusal_key(action)
        for entry_id, entry in self._iter_newest_first(action.workload):
            if entry.kind == "action" and entry.time_s < time_s:
                break  # a refusal that recurs after an action gets a new entry
            body = entry.body
            if entry.kind == "refusal" and isinstance(body, Action) and _get_refusal_key(body) == refusal_key:
                if time_s > entry.updated_s:
                    self._entries[action.workload][entry_id] = replace(entry, updated_s=time_s, body=action)
                return
        self._add_entry(EventLogEntry("refusal", time_s, time_s, action))

    def record_violation(self, violation: Violation, time_s: float, previous: Violation | None) -> None:
        """Record `violation` if it is new or its skew exceeds that of `previous`.

        A skew grows one pod at a time, so updates within `_VIOLATION_MERGE_WINDOW_S` are merged into one entry.
        """
        previous = previous or self._find_open_violation(violation)
        if previous is not None and violation.skew < previous.skew:
            return
        for entry_id, entry in self._iter_newest_first(violation.workload):
            if entry.kind == "action":
                break
            is_previous = entry.kind == "violation" and entry.body is previous
            if is_previous and time_s < entry.time_s + _VIOLATION_MERGE_WINDOW_S:
                self._entries[violation.workload][entry_id] = replace(entry, updated_s=time_s, body=violation)
                return
        if previous is None or violation.skew > previous.skew:
            self._add_entry(EventLogEntry("violation", time_s, time_s, violation))

    def _find_open_violation(self, violation: Violation) -> Violation | None:
        """Return the unresolved entry for the same constraint, which a snapshot may have restored."""
        for _, entry in self._iter_newest_first(violation.workload):
            if isinstance(entry.body, Violation) and get_record_address(entry.body) == get_record_address(violation):
                return entry.body if entry.kind == "violation" else None
        return None

    def record_resolved_violation(self, violation: Violation, time_s: float) -> None:
        self._add_entry(EventLogEntry("cured", time_s, time_s, violation))

    def record_oom_kill(self, kill: OomKill) -> None:
        if all(entry.body != kill for _, entry in self._iter_newest_first(kill.workload)):
            self._add_entry(EventLogEntry("oom", kill.killed_s, kill.killed_s, kill))

    def _iter_newest_first(self, workload: WorkloadId) -> Iterator[tuple[int, EventLogEntry]]:
        return reversed(self._entries.get(workload, {}).items())

    def _add_entry(self, entry: EventLogEntry) -> None:
        new_id, workload = next(self._entry_ids), entry.body.workload
        queue = self._action_queue if entry.kind == "action" else self._other_queue
        entries = self._entries.setdefault(workload, {})
        entries[new_id], queue[new_id] = entry, workload
        queued_ids = [entry_id for entry_id in entries if entry_id in queue]
        if len(queued_ids) > MAX_ENTRIES_PER_WORKLOAD:
            self._remove_entry(queue, queued_ids[0])
        if len(queue) > MAX_ENTRIES:
            self._remove_entry(queue, next(iter(queue)))

    def _remove_entry(self, queue: dict[int, WorkloadId], entry_id: int) -> None:
        workload = queue.pop(entry_id)
        del self._entries[workload][entry_id]
        if not self._entries[workload]:
            del self._entries[workload]


def _get_refusal_key(refusal: Action) -> tuple[str, str, str]:
    return refusal.pod_uid, refusal.verb, refusal.code
