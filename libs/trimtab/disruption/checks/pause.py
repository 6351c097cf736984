"""Refuses every action on a pod in the scope of a `trimtab.io/paused` annotation."""

from trimtab.api.refusals import Refusal
from trimtab.cluster.pause import check_pause
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class PauseCheck(GateCheck):
    runs_before_planning = True

    def applies_to(self, candidate: Candidate) -> bool:
        return True

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        return check_pause(context.view, context.settings, candidate.pod)
