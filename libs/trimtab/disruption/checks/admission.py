"""Refuses an eviction that relies on the admission webhook, unless the webhook is known to work."""

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.admission_acks import is_admission_required
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext

_SLOW_CANARY_S = 120.0


class AdmissionCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.verb == "evict"

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        if not context.get_replacement(candidate).needs_admission:
            return None
        if not context.acks.has_live_replica(context.now_s):
            reason = "no admission replica is live, so the replacement would not get its size; run admission"
            return Refusal(RefusalCode.NO_ADMISSION, reason)
        return None if candidate.is_urgent else check_admission_canary(context.history, context.now_s)


def check_admission_canary(history: ActionHistory, now_s: float) -> Refusal | None:
    """Allow one canary eviction at a time, until a replacement shows that admission works.

    A webhook can be live and yet unreachable from the API server, and detecting that should cost only one pod. A
    StatefulSet's pod may take an hour to terminate, so a second canary may start after `_SLOW_CANARY_S`.
    """
    if history.admission.is_verified(now_s):
        return None
    open_actions = history.open_actions.values()
    canaries = [action for action, _ in open_actions if is_admission_required(action) and not action.replacement]
    if not canaries or (len(canaries) == 1 and now_s - canaries[0].started_s > _SLOW_CANARY_S):
        return None
    return Refusal(RefusalCode.AWAITING_OUTCOME, f"waiting to see that admission works for {canaries[-1].workload}")
