"""Refuses to evict a pod that an `OrderedReady` StatefulSet would not replace while a lower ordinal is unavailable."""

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.checks.max_unavailable import get_available_s
from trimtab.disruption.gate_context import GateContext


class OrderedReadyCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.verb == "evict"

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        victim = candidate.pod
        owner = context.view.get_namespace(victim.namespace).get_owner(victim)
        if owner is None or not owner.is_ordered_ready:
            return None
        for pod in context.view.list_workload_pods(context.workload):
            # The names share a prefix, so this compares their ordinals.
            if (len(pod.name), pod.name) >= (len(victim.name), victim.name):
                continue
            reason = f"StatefulSet {owner.name} would not replace it until {pod.name} is available"
            if not (pod.is_active and pod.ready):
                return Refusal(RefusalCode.MAX_UNAVAILABLE, reason)
            if (available_s := get_available_s(owner, pod)) > context.now_s:
                return Refusal(RefusalCode.MAX_UNAVAILABLE, reason, until_s=available_s)
        return None
