"""Refuses an eviction whose replacement the scheduler model cannot place."""

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.backoff import check_backoff
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class PlacementCheck(GateCheck):
    """Allows a node request or an OOM loop's fix to wait for a new node, with at most one Pending pod per workload.

    That limit reads only the view, so it applies across restarts and after a back-off has ended.
    """

    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.verb == "evict"

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        replacement = context.predict_replacement(candidate)
        if isinstance(replacement, Refusal):
            return replacement
        if replacement.placement is not None:
            return None
        if candidate.is_surge and (
            refusal := check_backoff(context.history, context.workload, context.now_s, requests_node=True)
        ):
            return refusal
        pending_pod = next((pod for pod in context.active_pods if not pod.node), None)
        if pending_pod is None:
            return None
        reason = f"no node has capacity for the new size, and pod {pending_pod.name} is already Pending; add a node"
        return Refusal(RefusalCode.AWAITING_NODE, reason)
