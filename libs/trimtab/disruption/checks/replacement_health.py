"""Refuses an eviction if the workload's newest pods indicate that the replacement would fail.

A fault that affects only new pods, such as a deleted image, Secret or ServiceAccount, should cost at most one pod.
`MaxUnavailableCheck` alone would let a large workload lose a tenth of its pods to it.
"""

from collections.abc import Hashable

from trimtab.api.objects import Pod, get_base_kind
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_startup import find_crash_loop_reason, find_waiting_reason
from trimtab.cluster.replacement import REPLACE_AFTER_DELETION_KINDS
from trimtab.cluster.resource_quotas import QuotaEvaluator
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext


class ReplacementHealthCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        return candidate.verb == "evict"

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        pod = candidate.pod
        return candidate.fixes_unready_pod, pod.owner, pod.spec, pod.ready

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        victim = candidate.pod
        if candidate.fixes_unready_pod:
            # Only a missing replacement is worse than an unready pod. Missing pods are no evidence of that in an
            # ordered StatefulSet, which creates its later pods only after this one is fixed.
            owner = context.view.get_namespace(victim.namespace).get_owner(victim)
            return None if owner and owner.is_ordered_ready else _check_missing_replicas(victim, context)
        return (
            _check_missing_replicas(victim, context)
            or _check_newest_pods(victim, context)
            or _check_first_replacement(context)
        )

    def affects_victim_selection(self, context: GateContext) -> bool:
        return not context.open_actions


def list_newest_pods(pods: list[Pod]) -> list[Pod]:
    """Return the `pods` that have the latest creation time."""
    newest_s = max((pod.created_s for pod in pods), default=0.0)
    return [pod for pod in pods if pod.created_s == newest_s]


def _check_missing_replicas(victim: Pod, context: GateContext) -> Refusal | None:
    view = context.view
    workload = view.get_workload(context.workload)
    if workload is None or workload.replicas is None:
        return None
    pod_count = sum(
        pod.is_active or (pod.terminating and get_base_kind(workload.kind) in REPLACE_AFTER_DELETION_KINDS)
        for pod in view.list_workload_pods(context.workload)
    )
    # If an exhausted quota is the cause, smaller pods fix it, and `ReplacementSizeCheck` applies that quota.
    if pod_count >= workload.replicas or QuotaEvaluator(view.get_namespace(victim.namespace)).check_spec(victim.spec):
        return None
    reason = f"{workload.kind} {workload.name} has {pod_count} of its {workload.replicas} pods"
    return Refusal(RefusalCode.NEW_PODS_FAIL, f"{reason}, so a replacement might not be created either")


def _check_newest_pods(victim: Pod, context: GateContext) -> Refusal | None:
    newest_pods = list_newest_pods(context.active_pods)
    # Evicting an unready victim costs no availability, and its current size may be why the newest pods fail too.
    if not victim.ready or any(pod.ready for pod in newest_pods):
        return None
    for pod in newest_pods:
        cause = find_waiting_reason(pod) or find_crash_loop_reason(pod)
        if cause or context.history.replacements.get_failure(pod.uid):
            reason = f"a replacement might fail like the newest pod, {pod.name}: {cause or 'it is not Ready'}"
            return Refusal(RefusalCode.NEW_PODS_FAIL, reason)
    return None


def _check_first_replacement(context: GateContext) -> Refusal | None:
    open_uids = {action.replacement_uid for action in context.open_actions}
    is_replacement = context.history.replacements.is_recent_replacement
    replacements = [pod for pod in context.active_pods if pod.uid in open_uids or is_replacement(pod.uid)]
    if not replacements or any(pod.ready for pod in replacements):
        return None
    reason = f"the first replacement, {replacements[0].name}, has yet to show that a new pod becomes Ready"
    return Refusal(RefusalCode.MAX_UNAVAILABLE, reason)
