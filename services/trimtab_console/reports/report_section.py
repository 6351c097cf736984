"""What the sizing and spread sections of a workload report share: blockers and the evictor's progress."""

from typing import NamedTuple

from msgspec.structs import replace

from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import Action, ActionPurpose
from trimtab.api.refusals import Refusal
from trimtab.cluster.pause import check_workload_pause
from trimtab.disruption.checks.backoff import check_backoff
from trimtab.disruption.checks.circuit_breaker import CircuitBreaker
from trimtab_console.formatters import format_age, format_sentence
from trimtab_console.report_schema import PlanStep, ReportStatus
from trimtab_console.reports.timeline import format_action_title
from trimtab_console.store.state import ConsoleState

_PROPOSAL_RESPONSE_TIMEOUT_S = 30.0
# The gate checks these before it plans, so no candidate passes. The breaker and a backoff allow some actions.
_UNCONDITIONAL_CODES = ("paused", "stale-view")
_BREAKER_EXCEPTIONS = "Fixes of OOM loops, and in-place resizes that lower nothing and restart nothing, still proceed."
_BLOCKER_HEADLINES = {
    "stale-view": "No action is taken while the view is stale",
    "paused": "Trimtab is paused",
    "breaker": "The circuit breaker is open",
    "back-off": "This workload is in backoff",
}


class ReportSection(NamedTuple):
    status: ReportStatus
    plan: tuple[PlanStep, ...] = ()


def find_cluster_blocker(state: ConsoleState, now_s: float) -> ReportStatus | None:
    """Return what blocks actions in the whole cluster, or `None`."""
    return _build_blocker_status(
        check_workload_pause(state.view, state.settings, None)
        or CircuitBreaker(state.view, state.settings, state.activity.action_history).check_health(now_s)
    )


def find_workload_blocker(state: ConsoleState, workload: WorkloadId, now_s: float) -> ReportStatus | None:
    """Return what blocks actions on all pods of `workload`, or `None`."""
    return (
        _build_blocker_status(check_workload_pause(state.view, state.settings, workload))
        or find_cluster_blocker(state, now_s)
        or _build_blocker_status(check_backoff(state.activity.action_history, workload, now_s))
    )


def _build_blocker_status(refusal: Refusal | None) -> ReportStatus | None:
    if refusal is None:
        return None
    headline = _BLOCKER_HEADLINES.get(refusal.code, "All actions are blocked")
    exceptions = (_BREAKER_EXCEPTIONS,) if refusal.code == "breaker" else ()
    return ReportStatus(refusal.code, "bad", headline, (format_sentence(refusal.reason), *exceptions))


def add_evictor_progress(
    state: ConsoleState,
    workload: WorkloadId,
    pods: list[Pod],
    purpose: ActionPurpose,
    due_status: ReportStatus,
    now_s: float,
) -> ReportStatus:
    """Return `due_status`, extended with whether the evictor has started or blocked an action for `purpose`."""

    def extend_status(code: str, detail: str, *, is_blocked: bool = True) -> ReportStatus:
        headline = f"{due_status.headline}, {'but blocked' if is_blocked else 'and in progress'}"
        return ReportStatus(code, "held" if is_blocked else "busy", headline, (detail, *due_status.details))

    blocker = find_workload_blocker(state, workload, now_s)
    if blocker and blocker.code in _UNCONDITIONAL_CODES:
        return extend_status(blocker.code, f"{blocker.headline}.")
    activity, active_uids = state.activity, {pod.uid for pod in pods}
    if refusal := activity.get_gate_refusal(workload, purpose, now_s):
        return extend_status(refusal.code, format_sentence(refusal.reason))
    open_actions = activity.action_history.list_open_actions(workload)
    if action := next((action for action in open_actions if purpose in action.purposes), None):
        detail = f"{format_action_title(action)}; the outcome is being verified."
        return extend_status("under-way", detail, is_blocked=False)
    if open_actions:
        detail = f"It follows another action, whose outcome is being verified: {format_action_title(open_actions[0])}."
        return replace(due_status, details=(detail, *due_status.details))
    for entry in reversed(activity.event_log.list_entries(workload)):
        if entry.kind == "action" and isinstance(body := entry.body, Action) and purpose in body.purposes:
            if body.phase != "simulated" or body.pod_uid not in active_uids:
                break
            subject = (
                "--dry-run changes nothing" if body.dry_run else "A replay changes nothing in the recorded cluster"
            )
            return extend_status("simulated", f"{subject}.")
    proposal = activity.unanswered_proposals.get((workload, purpose))
    if proposal and proposal.first_proposed_s + _PROPOSAL_RESPONSE_TIMEOUT_S < now_s < proposal.expires_s:
        age = format_age(proposal.first_proposed_s, now_s)
        return extend_status("unanswered", f"It was proposed {age}, and the evictor has not responded. Is it running?")
    return due_status
