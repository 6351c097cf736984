"""Applies the `minReplicas` that planning lifted for a surge, if the pod must be evicted first after all."""

from trimtab.api.refusals import Refusal
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class MinReplicasCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.surge_refusal is not None

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        return context.candidate_builder.check_without_surge(candidate, context.now_s)
