"""Refuses to evict for a resize while another webhook or policy overrides the sizes that admission sets."""

from collections.abc import Hashable

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.api.verification_codes import VerificationCode
from trimtab.cluster.pod_resources import get_pod_sizes
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.checks.replacement_health import list_newest_pods
from trimtab.disruption.gate_context import GateContext


class SizeOverrideCheck(GateCheck):
    """Refuses until the pod that showed the override is deleted, or a newer pod has a different size."""

    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.verb == "evict" and "move" not in candidate.purposes

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        return None

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        for pod in context.active_pods:
            failure = context.history.replacements.get_failure(pod.uid)
            if failure and failure.code == VerificationCode.OVERRIDDEN:
                newest_sizes = map(get_pod_sizes, list_newest_pods(context.active_pods))
                if failure.old_sizes in newest_sizes:
                    return Refusal(RefusalCode.OVERRIDDEN, f"{failure.detail}; to try again, delete that pod")
        return None
