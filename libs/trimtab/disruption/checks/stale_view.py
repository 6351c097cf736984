"""Refuses every action while the cluster view is stale. Unlike the rest of the circuit breaker, it has no exemption."""

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class StaleViewCheck(GateCheck):
    runs_before_planning = True

    def applies_to(self, candidate: Candidate) -> bool:
        return True

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        refusal = context.breaker_refusal
        return refusal if refusal and refusal.code is RefusalCode.STALE_VIEW else None
