"""Refuses to disrupt a workload during the back-off that follows a failed eviction."""

from collections.abc import Hashable

from trimtab.api.objects import WorkloadId
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.api.verification_codes import VerificationCode
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.action_trackers import is_pending_as_predicted
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext
from trimtab.units import format_duration


class BackoffCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.is_disruptive

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        return candidate.fixes_oom_loop

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        return check_backoff(context.history, context.workload, context.now_s, fixes_oom_loop=candidate.fixes_oom_loop)

    def affects_victim_selection(self, context: GateContext) -> bool:
        return True


def check_backoff(
    history: ActionHistory,
    workload: WorkloadId,
    now_s: float,
    *,
    fixes_oom_loop: bool = False,
    requests_node: bool = False,
) -> Refusal | None:
    """Return a refusal while `workload` is in back-off.

    With `fixes_oom_loop`, only an earlier such fix counts, and only if it failed to create or schedule a pod of the
    new size. A surge that got no new node delays only the next that `requests_node`, since a stock-out can last days.
    """
    failure = history.backoffs.get_last_failure(workload)
    if failure is None or now_s >= failure.paused_until_s:
        return None
    if failure.is_surge and is_pending_as_predicted(failure) and not requests_node:
        return None
    if fixes_oom_loop and (
        not failure.fixes_oom_loop or failure.code == VerificationCode.NOT_READY or is_pending_as_predicted(failure)
    ):
        return None
    reason = f"paused for another {format_duration(failure.paused_until_s - now_s)}, since {failure.detail}"
    return Refusal(RefusalCode.BACKOFF, reason, until_s=failure.paused_until_s)
