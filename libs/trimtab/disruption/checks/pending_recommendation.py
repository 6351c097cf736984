"""Delays a move until the pod's first recommendation, so that one eviction both moves and resizes it."""

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class PendingRecommendationCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return "move" in candidate.purposes and candidate.resize is None

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        if not context.sizer.is_awaiting_recommendation(candidate.pod, context.now_s):
            return None
        reason = "its first recommendation is pending, and one eviction should both move and resize it"
        return Refusal(RefusalCode.AWAITING_SIZE, reason)
