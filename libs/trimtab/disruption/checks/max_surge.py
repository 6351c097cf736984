"""Limits the extra pods of a workload, in place of `MaxUnavailableCheck`."""

from collections.abc import Hashable

from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class MaxSurgeCheck(GateCheck):
    """Allows `maxSurge` surges at once, or one if the placement of a pod depends on that of its siblings.

    The scheduler still counts a released pod, so a second placement would rest on a pod that is about to leave.
    """

    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.is_surge

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        return candidate.purposes, candidate.pod.spec

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        deployment, spec = context.view.get_workload(context.workload), candidate.pod.spec
        if deployment is None:
            return None
        surged_uids = {pod.uid for pod in context.active_pods if pod.is_released}
        surged_uids.update(action.pod_uid for action in context.open_actions if action.is_surge)
        # After a rollback, the ReplicaSet has an extra pod until it has deleted the replacement.
        extra_count = max(len(surged_uids), len(context.active_pods) - (deployment.replicas or 0))
        is_sequential = "move" in candidate.purposes or spec.topology_spread_constraints or spec.pod_affinity_terms
        if extra_count < (limit := 1 if is_sequential else deployment.max_surge):
            return None
        reason = f"Deployment {deployment.name} already has {extra_count} of at most {limit} extra pods"
        return Refusal(RefusalCode.MAX_SURGE, reason)
