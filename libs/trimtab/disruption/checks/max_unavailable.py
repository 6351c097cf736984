"""Limits the number of unavailable pods of a workload, whether or not it has a PodDisruptionBudget."""

from collections.abc import Hashable

from trimtab.api.objects import Pod, Workload
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.view import ClusterView
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.base import GateCheck
from trimtab.disruption.gate_context import GateContext
from trimtab.settings import Settings


class MaxUnavailableCheck(GateCheck):
    def applies_to(self, candidate: Candidate) -> bool:
        if candidate.is_pod_failing and not candidate.pod.ready:  # Its eviction costs no availability.
            return False
        return candidate.is_disruptive and not candidate.fixes_unready_pod and not candidate.is_surge

    def get_cache_key(self, candidate: Candidate, context: GateContext) -> Hashable:
        """Return the pod's owner, and whether the pod counts as available before it is disrupted."""
        pod = candidate.pod
        return pod.owner, (
            is_serving(context.view, pod)
            and get_available_s(_get_controller(context, pod), pod) <= context.now_s
            and not context.history.disruptions.has_unconfirmed_call(pod.uid)
            and pod.uid not in _get_disrupted_uids(context)
        )

    def check_candidate(self, candidate: Candidate, context: GateContext) -> Refusal | None:
        pods, controller = context.active_pods, _get_controller(context, candidate.pod)
        replicas = controller.replicas if controller and controller.replicas is not None else len(pods)
        disrupted_uids = {candidate.pod.uid, *_get_disrupted_uids(context)}
        has_unconfirmed_call = context.history.disruptions.has_unconfirmed_call
        unconfirmed_pods = [pod for pod in pods if pod.uid not in disrupted_uids and has_unconfirmed_call(pod.uid)]
        disrupted_uids.update(pod.uid for pod in unconfirmed_pods)
        serving_pods = [pod for pod in pods if pod.uid not in disrupted_uids and is_serving(context.view, pod)]
        available_times_s = (get_available_s(controller, pod) for pod in serving_pods)
        future_times_s = [time_s for time_s in available_times_s if time_s > context.now_s]
        unavailable_count = max(replicas, len(pods)) - len(serving_pods) + len(future_times_s)
        limit = compute_max_unavailable(replicas, context.settings)
        if unavailable_count <= limit:
            return None
        reason = f"that would leave {unavailable_count} of {replicas} replicas unavailable, and the limit is {limit}"
        if unconfirmed_pods:
            reason += f"; {unconfirmed_pods[0].name} counts, since a call about it was lost and may still arrive"
        return Refusal(RefusalCode.MAX_UNAVAILABLE, reason, until_s=min(future_times_s, default=None))

    def affects_victim_selection(self, context: GateContext) -> bool:
        return not context.open_actions


def compute_max_unavailable(replicas: int, settings: Settings) -> int:
    return max(1, replicas * settings.max_unavailable_percent // 100)


def get_available_s(controller: Workload | None, pod: Pod) -> float:
    """Return the time at which the Ready `pod` has been Ready for the `minReadySeconds` of `controller`."""
    return (pod.ready_since_s or 0) + controller.min_ready_s if controller and controller.min_ready_s else 0.0


def _get_controller(context: GateContext, pod: Pod) -> Workload | None:
    return context.view.get_workload(context.workload) or context.view.get_namespace(pod.namespace).get_owner(pod)


def _get_disrupted_uids(context: GateContext) -> list[str]:
    """Return the pods of the open disruptive actions, whose effect the view may not show yet."""
    return [action.pod_uid for action in context.open_actions if action.is_disruptive]


def is_serving(view: ClusterView, pod: Pod) -> bool:
    """Return whether `pod` and its node are Ready. A pod on a failed node stays Ready until a controller updates it."""
    node = view.nodes.get(pod.node)
    return pod.ready and node is not None and node.ready
