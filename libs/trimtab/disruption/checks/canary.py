"""Refuses to create a second canary while the view may not show the first."""

from collections.abc import Hashable

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class CanaryCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.resize is not None and not candidate.is_urgent

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        return candidate.resize and candidate.resize.sizes, context.sizer.get_canary_key(candidate.pod)

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        open_action = next((action for action in context.open_actions if action.sizes), None)
        if open_action and candidate.resize and context.sizer.is_canary_size(candidate.pod, candidate.resize.sizes):
            return Refusal(RefusalCode.CANARY, f"only one pod is lowered first, and {open_action.pod} is being resized")
        return None
