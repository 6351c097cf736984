"""Paces the evictions of failing pods, and backs off where the fault follows a pod to its replacement."""

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_startup import find_crash_loop_reason, find_waiting_reason
from trimtab.disruption.action_trackers import Renewal
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext
from trimtab.units import format_duration


class RepeatedFailureCheck(GateCheck):
    """Allows one such eviction at a time, since `MaxUnavailableCheck` does not limit those of unready pods."""

    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.is_pod_failing

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        if disruption := next((action for action in context.open_actions if action.is_disruptive), None):
            reason = f"the replacement of {disruption.pod} has yet to show that a new pod becomes Ready"
            return Refusal(RefusalCode.MAX_UNAVAILABLE, reason)
        renewal = _find_failed_renewal(candidate, context)
        if renewal is None or context.now_s >= renewal.retry_s:
            return None
        reason = (
            f"replacement {renewal.pod_name} fails like the pod that it replaced, so an eviction may not help; "
            f"the next waits {format_duration(renewal.retry_s - context.now_s)}"
        )
        return Refusal(RefusalCode.BACKOFF, reason, until_s=renewal.retry_s)


def count_failed_replacements(candidate: Candidate, context: GateContext) -> int:
    renewal = _find_failed_renewal(candidate, context) if candidate.is_pod_failing else None
    return renewal.prior_failure_count + 1 if renewal else 0


def _find_failed_renewal(candidate: Candidate, context: GateContext) -> Renewal | None:
    """Return the renewal with the longest back-off whose replacement is `candidate`, or is failing too."""
    get_renewal = context.history.renewals.get_renewal
    renewals = [
        renewal
        for pod in context.active_pods
        if (renewal := get_renewal(pod.uid))
        and (pod.uid == candidate.pod.uid or find_waiting_reason(pod) or find_crash_loop_reason(pod))
    ]
    return max(renewals, key=lambda renewal: renewal.retry_s, default=None)
