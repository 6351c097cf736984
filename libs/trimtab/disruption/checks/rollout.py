"""Refuses to disrupt a workload during a rollout, except to fix an unready pod, which may be blocking it."""

from collections.abc import Hashable

from trimtab.api.refusals import Refusal
from trimtab.cluster.rollouts import check_rollout
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class RolloutCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.is_disruptive and not candidate.fixes_unready_pod

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        return None

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        return check_rollout(context.view, context.workload)
