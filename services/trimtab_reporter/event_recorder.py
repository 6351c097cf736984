"""Turns the audit log into Kubernetes Events."""

import hashlib
from collections import Counter, deque
from typing import Any, NamedTuple

from trimtab.api.objects import WorkloadId, get_base_kind
from trimtab.api.records import SPREAD_PLUGIN, Action
from trimtab.api.refusals import RefusalCode, Severity
from trimtab.api.surge_actions import describe_procedure, is_rollback
from trimtab.cluster.view import ClusterView
from trimtab.units import format_duration
from trimtab_reporter.vpa_status import convert_to_camel_case, format_timestamp

# Far below the API server's Event TTL of an hour, so a duplicate always conflicts with the Event that was written.
MAX_EVENT_AGE_S = 600.0
REPEAT_AFTER_S = 1800
MAX_EVENTS_PER_WORKLOAD = 40  # Per REPEAT_AFTER_S; warnings are not limited.
EVENTS_PER_S = 10.0
_BURST_SIZE = 50.0
_MAX_QUEUE_LENGTH = 2000
_MAX_MESSAGE_LENGTH = 1024
_WARNING_CODES = frozenset(code for code in RefusalCode if code.severity is Severity.WARNING)


class PendingEvent(NamedTuple):
    action: Action
    time_s: float
    deduplication_key: str  # Equal in every process; the Event's name derives from it.
    reason: str
    message: str
    is_warning: bool
    is_for_pod: bool = False


def build_pending_event(action: Action, time_s: float) -> PendingEvent | None:
    if action.dry_run or action.verb == "annotate":
        return None
    phase_key = f"{action.id}/{action.phase}"
    if is_rollback(action):
        message = f"Rolled back the surge of pod {action.pod}, which keeps running: {action.detail}"
        if action.paused_until_s > time_s:
            message += f". The backoff lasts {format_duration(action.paused_until_s - time_s)}"
        return PendingEvent(action, time_s, phase_key, "RolledBack", message, True)
    match action.phase:
        case "released":
            reason = "NodeRequested" if action.awaits_node else "Surging"
            message = f"Replacing pod {action.pod}: {action.reason}; {describe_procedure(action)}"
            return PendingEvent(action, time_s, phase_key, reason, message, False)
        case "done":
            verb = "Resized" if action.verb == "resize" else "Evicted"
            cause = "" if action.strategy in ("", SPREAD_PLUGIN) else f" for {action.strategy}"
            procedure = action.detail if action.is_surge else describe_procedure(action)
            message = "; ".join(filter(None, (f"{verb} pod {action.pod}{cause}: {action.reason}", procedure)))
            return PendingEvent(action, time_s, phase_key, verb, message, False)
        case "verified" if action.verb == "evict" and not action.code:
            return PendingEvent(
                action, time_s, phase_key, "Replaced", f"Pod {action.pod} was replaced: {action.detail}", False
            )
        case "missed" if action.paused_until_s > time_s:
            pause = format_duration(action.paused_until_s - time_s)
            message = f"Paused for {pause}, since {action.detail}"
            return PendingEvent(action, time_s, phase_key, "Paused", message, True)
        case "missed":
            return PendingEvent(action, time_s, phase_key, "NotAsPredicted", f"Pod {action.pod}: {action.detail}", True)
        case "refused" | "abandoned":
            # One Event per refusal code and period, whichever pod is refused.
            deduplication_key = "/".join((*action.workload, action.code, str(int(time_s // REPEAT_AFTER_S))))
            message = f"Did not {action.verb} pod {action.pod}: {action.detail}"
            if action.reason != action.detail:  # A proposal that sizing itself refuses has that refusal as its reason.
                message += f". It is due because {action.reason}"
            is_warning = action.phase == "abandoned" or action.code in _WARNING_CODES
            return PendingEvent(
                action, time_s, deduplication_key, f"HeldBack{convert_to_camel_case(action.code)}", message, is_warning
            )
    return None


def build_event_object(view: ClusterView, event: PendingEvent) -> dict[str, Any] | None:
    """Return the API object, or `None` if the workload is deleted or its kind is not watched."""
    action = event.action
    namespace, kind, name = action.workload
    if event.is_for_pod:
        involved_object = {"apiVersion": "v1", "kind": "Pod", "name": action.pod, "uid": action.pod_uid}
    elif workload := view.get_workload(action.workload):
        involved_object = {
            "apiVersion": workload.api_version,
            "kind": get_base_kind(kind),
            "name": name,
            "uid": workload.uid,
        }
    else:
        return None
    digest = hashlib.sha256(f"{involved_object['uid']}/{event.deduplication_key}".encode()).hexdigest()[:16]
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": namespace, "name": f"{involved_object['name'][:200].rstrip('.-')}.{digest}"},
        "involvedObject": {**involved_object, "namespace": namespace},
        "type": "Warning" if event.is_warning else "Normal",
        "reason": event.reason,
        "message": event.message[:_MAX_MESSAGE_LENGTH],
        "source": {"component": "trimtab"},
        "firstTimestamp": format_timestamp(event.time_s),
        "lastTimestamp": format_timestamp(event.time_s),
        "count": 1,
    }


class EventQueue:
    """A rate-limited queue of Events. Refusals have low priority, so they cannot displace executed actions."""

    def __init__(self) -> None:
        self._high_priority: deque[PendingEvent] = deque(maxlen=_MAX_QUEUE_LENGTH)
        self._low_priority: deque[PendingEvent] = deque(maxlen=_MAX_QUEUE_LENGTH)
        self._period = 0
        self._seen_keys: set[str] = set()
        self._event_counts: Counter[WorkloadId] = Counter()
        self._tokens, self._refilled_s = _BURST_SIZE, 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._high_priority or self._low_priority)

    def record_action(self, action: Action, time_s: float) -> None:
        if (period := int(time_s // REPEAT_AFTER_S)) > self._period:
            self._period, self._seen_keys, self._event_counts = period, set(), Counter()
        event = build_pending_event(action, time_s)
        if event is None or event.deduplication_key in self._seen_keys:
            return
        self._seen_keys.add(event.deduplication_key)
        self._event_counts[action.workload] += 1
        if event.is_warning or self._event_counts[action.workload] <= MAX_EVENTS_PER_WORKLOAD:
            self.enqueue_event(event)
        if action.phase in ("released", "done", "refused") or is_rollback(action):  # Otherwise the pod may be gone.
            self.enqueue_event(event._replace(is_for_pod=True))

    def enqueue_event(self, event: PendingEvent) -> None:
        is_high_priority = not event.is_for_pod and (event.is_warning or event.action.phase != "refused")
        (self._high_priority if is_high_priority else self._low_priority).append(event)

    def pop_due_events(self, now_s: float) -> list[PendingEvent]:
        self._tokens = min(_BURST_SIZE, self._tokens + max(now_s - self._refilled_s, 0) * EVENTS_PER_S)
        self._refilled_s = now_s
        due_events = []
        while self._tokens >= 1 and (queue := self._high_priority or self._low_priority):
            if now_s - (event := queue.popleft()).time_s < MAX_EVENT_AGE_S:
                due_events.append(event)
                self._tokens -= 1
        return due_events
