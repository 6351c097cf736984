"""Refuses an eviction if the API server would reject a replacement of the predicted size."""

from trimtab.api.refusals import Refusal
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class ReplacementSizeCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.verb == "evict"

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        return context.sizer.check_replacement(candidate.pod, context.get_replacement(candidate).pod)
