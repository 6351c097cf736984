"""The outcome for each pod, and the table that shows it."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from trimtab.api.records import Action
from trimtab.autoscaling.restore import find_restart_reason, format_changes, plan_resize
from trimtab.formatting.text import render_table
from trimtab_cli.restore.scope import PodWithOriginals


class RestoreStatus(StrEnum):
    RESTORED = "restored"
    REPLACED = "replaced"
    DELETED = "deleted"
    WOULD_RESTORE = "would restore"
    RESIZING = "resizing"
    NEEDS_RESTART = "needs restart"
    BLOCKED = "blocked"
    EVICTED = "evicted"
    FAILED = "failed"
    # The outcomes of a surge in progress.
    ROLLED_BACK = "rolled back"
    FINISHED = "finished"
    WOULD_ROLL_BACK = "would roll back"
    WOULD_FINISH = "would finish"

    @property
    def is_complete(self) -> bool:
        return self in _COMPLETE_STATUSES


_COMPLETE_STATUSES = (
    RestoreStatus.RESTORED,
    RestoreStatus.REPLACED,
    RestoreStatus.DELETED,
    RestoreStatus.ROLLED_BACK,
    RestoreStatus.FINISHED,
)


class PodOutcome(NamedTuple):
    namespace: str
    name: str
    status: RestoreStatus
    detail: str


def build_outcome(changed_pod: PodWithOriginals, status: RestoreStatus, reason: str = "") -> PodOutcome:
    changes = format_changes(*changed_pod)
    return PodOutcome(
        changed_pod.pod.namespace, changed_pod.pod.name, status, f"{changes} ({reason})" if reason else changes
    )


def build_remaining_outcome(changed_pod: PodWithOriginals, rejection: str, error: str, *, dry_run: bool) -> PodOutcome:
    """Return the outcome of a pod that still lacks its original sizes. `error` is its last failed resize call."""
    pod = changed_pod.pod
    is_resizable = not rejection and plan_resize(*changed_pod) != pod.spec
    if is_resizable and not dry_run:
        return build_outcome(changed_pod, RestoreStatus.FAILED, error or "it was changed again during the restore")
    if reason := find_restart_reason(*changed_pod, rejection):
        return build_outcome(
            changed_pod, RestoreStatus.NEEDS_RESTART, reason + "; the rest can be done in place" * is_resizable
        )
    if is_resizable:
        return build_outcome(changed_pod, RestoreStatus.WOULD_RESTORE)
    return build_outcome(
        changed_pod, RestoreStatus.RESIZING, f"the kubelet has not applied it: {pod.resize_status or 'no status'}"
    )


def build_eviction_outcome(changed_pod: PodWithOriginals, action: Action, *, is_replacement_sized: bool) -> PodOutcome:
    if is_replacement_sized:
        status, detail = RestoreStatus.FAILED, f"evicted, but admission sized its replacement {action.replacement}"
    elif action.phase == "missed":
        status, detail = RestoreStatus.FAILED, f"evicted, but {action.detail}"
    elif action.phase == "verified" and not action.code:
        status, detail = RestoreStatus.REPLACED, action.detail
    elif action.phase == "intent":
        status, detail = RestoreStatus.FAILED, "the API server did not respond to the eviction request"
    else:
        status, detail = RestoreStatus.EVICTED, action.detail if action.code else "its replacement is not Ready yet"
    return PodOutcome(changed_pod.pod.namespace, changed_pod.pod.name, status, detail)


def format_report(outcomes: Sequence[PodOutcome], summary_label: str) -> str:
    table = render_table([("NAMESPACE", "POD", "STATUS", "DETAIL"), *sorted(outcomes)], gap_width=3)
    counts = Counter(outcome.status for outcome in outcomes)
    summary = ", ".join(f"{counts[status]} {status}" for status in RestoreStatus if counts[status])
    return f"{table}\n{summary_label}: {summary}."
