"""Follows a surge from the release of its pod until that pod may be evicted, or the surge must be rolled back.

A rollback is only a final phase here. The evictor undoes the release of every pod that has no open action.
"""

from msgspec.structs import replace

from trimtab.api.objects import Pod
from trimtab.api.records import Action
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.api.verification_codes import VerificationCode
from trimtab.cluster.exemption import check_exemption
from trimtab.cluster.node_autoscalers import check_do_not_disrupt
from trimtab.cluster.pause import check_pause, check_workload_pause
from trimtab.cluster.pod_startup import find_crash_loop_reason, find_waiting_reason
from trimtab.cluster.rollouts import check_rollout, compute_workload_generation
from trimtab.cluster.surge import check_deployment_strategy, check_surge_budgets
from trimtab.disruption.action_trackers import ActionEntry
from trimtab.disruption.checks.maintenance_window import check_maintenance_window
from trimtab.disruption.checks.max_unavailable import get_available_s, is_serving
from trimtab.disruption.verification import (
    CALL_VISIBILITY_TIMEOUT_S,
    PLACEMENT_TIMEOUT_S,
    ActionVerifier,
    was_size_refused,
)
from trimtab.units import format_duration

_FAILING_START_TIMEOUT_S = 60.0  # For a replacement that reports an error. A rollback costs no availability.
_TIMESTAMP_RESOLUTION_S = 1.0


class SurgeVerifier(ActionVerifier):
    """Verifies the actions with `is_surge`. Phase `released` repeats when the replacement exists and has a node."""

    def compute_next_phase(self, entry: ActionEntry, now_s: float) -> Action | None:
        action, age_s = entry.action, now_s - entry.time_s
        pod = self._get_pod(action, action.pod, action.pod_uid)
        if pod is None or pod.terminating:
            return self._close_after_deletion(action, now_s)
        if action.phase == "done" or not (pod.is_released or action.replacement):
            if age_s < CALL_VISIBILITY_TIMEOUT_S:
                return None
            action = self._close_invisible_call(action)
            is_reverted = action.code == VerificationCode.NO_EFFECT
            return (
                self._mark_failed(action, VerificationCode.NO_EFFECT, action.detail, now_s) if is_reverted else action
            )
        if action.phase == "intent":
            return replace(action, phase="released", detail="the response was lost, but the cluster shows the change")
        if refusal := self._check_interruption(action, pod, now_s):
            return replace(action, phase="abandoned", code=refusal.code, detail=refusal.reason)
        if not pod.is_released:  # A controller that restores the label would do so in every further surge.
            return self._mark_failed(action, VerificationCode.NO_EFFECT, "its label was restored meanwhile", now_s)
        return self._verify_replacement(action, age_s, now_s)

    def get_available_replacement(self, action: Action, now_s: float) -> Pod | None:
        """Return the verified replacement of `action` if it has been Ready for `minReadySeconds` on a Ready node."""
        pod = self._get_pod(action, action.replacement, action.replacement_uid)
        if not (action.target_node and pod and pod.is_active and is_serving(self._view, pod)):
            return None
        available_s = get_available_s(self._view.get_workload(action.workload), pod)
        return pod if not available_s or now_s >= available_s + _TIMESTAMP_RESOLUTION_S else None

    def has_other_starting_pod(self, action: Action, now_s: float) -> bool:
        """Return whether a sibling was replaced during `action`, and the released pod still compensates for it."""
        view, workload = self._view, action.workload
        if compute_workload_generation(view, workload) != action.generation:
            return False
        replacement_uids = {other.replacement_uid for other in self._history.list_open_actions(workload)}
        deployment = view.get_workload(workload)
        return any(
            pod.uid not in replacement_uids and not (pod.ready and get_available_s(deployment, pod) <= now_s)
            for pod in self._list_new_pods(action)
        )

    def _close_after_deletion(self, action: Action, now_s: float) -> Action:
        detail = f"replacement {action.replacement} was available on {action.target_node} before the eviction"
        if action.phase == "done":
            return replace(action, phase="verified", detail=detail if action.replacement else action.detail)
        if self.get_available_replacement(action, now_s):  # The response to the eviction may have been lost.
            return replace(action, phase="done", detail=detail)
        return replace(action, phase="abandoned", code=RefusalCode.POD_CHANGED, detail="the pod was removed meanwhile")

    def _check_interruption(self, action: Action, pod: Pod, now_s: float) -> Refusal | None:
        """Return what has ended the permission to evict `pod`, or has invalidated the prediction."""
        view, workload = self._view, action.workload
        if pod.is_terminal:
            return Refusal(RefusalCode.POD_CHANGED, f"the pod has ended in phase {pod.phase}")
        if action.steering_hint and action.steering_hint.is_required and not (pod.ready or action.target_node):
            return Refusal(RefusalCode.POD_CHANGED, "the pod is no longer Ready, so it cannot wait for a new node")
        if not pod.is_released:  # It has no owner until its ReplicaSet has adopted it.
            return check_workload_pause(view, self._settings, workload)
        owner, deployment = view.get_namespace(pod.namespace).get_owner(pod), view.get_workload(workload)
        if owner is None or owner.terminating or deployment is None:
            return Refusal(RefusalCode.NO_OWNER, "its owner was deleted meanwhile")
        # `is_rolling_out` is also set briefly after scaling, so the ReplicaSets decide.
        owners = view.get_namespace(workload.namespace).list_workload_objects(workload)
        if not owner.replicas or any(
            other.owner == owner.owner and other is not owner and other.replicas for other in owners
        ):
            return check_rollout(view, workload) or Refusal(RefusalCode.SCALING, "it was scaled to zero meanwhile")
        # Scaling may resolve a violation, and it cancels a steering hint. A new size is needed regardless.
        depends_on_placement = "move" in action.purposes or (action.steering_hint and not action.target_node)
        if depends_on_placement and compute_workload_generation(view, workload) != action.generation:
            return Refusal(RefusalCode.SCALING, "the workload was scaled meanwhile")
        return (
            check_pause(view, self._settings, pod)
            or check_exemption(view, pod)
            or check_do_not_disrupt(view, pod, now_s)
            or check_deployment_strategy(deployment)
            or check_surge_budgets(view, pod)
            or (None if action.is_urgent else check_maintenance_window(view, self._settings, workload, now_s))
        )

    def _verify_replacement(self, action: Action, age_s: float, now_s: float) -> Action | None:
        """Follow the replacement through its creation, admission, scheduling and startup."""
        pod = (
            self._get_pod(action, action.replacement, action.replacement_uid)
            if action.replacement
            else self._find_replacement(action)
        )
        if pod is not None and pod.is_terminal and not pod.terminating:
            detail = f"replacement {pod.name} failed on {pod.node}"
            return self._mark_failed(action, VerificationCode.REPLACEMENT_FAILED, detail, now_s)
        if action.replacement and (pod is None or not pod.is_active):
            detail = f"its replacement {action.replacement} was removed"
            if compute_workload_generation(self._view, action.workload) != action.generation:
                return replace(action, phase="abandoned", code=RefusalCode.SCALING, detail=f"{detail} by scaling")
            return self._mark_failed(action, VerificationCode.REPLACEMENT_REMOVED, detail, now_s)
        if pod is None:
            return self._check_creation_timeout(action, age_s, now_s)
        if not action.replacement:
            action = replace(action, replacement=pod.name, replacement_uid=pod.uid)
            if was_size_refused(action, pod) or self._has_wrong_size(action, pod, now_s):
                return self._mark_wrong_size(action, pod, now_s)
            if not pod.node:
                return replace(action, detail=f"replacement {pod.name} was created")
        if not pod.node:
            return self._check_scheduling_timeout(action, pod, age_s, now_s)
        if not action.target_node:
            action = self._verify_placement(action, pod, now_s)
            return replace(action, phase="released") if action.phase == "placed" else action
        return self._check_startup_timeout(action, pod, age_s, now_s)

    def _check_creation_timeout(self, action: Action, age_s: float, now_s: float) -> Action | None:
        if age_s < min(PLACEMENT_TIMEOUT_S, self._settings.surge_timeout_s):
            return None
        owners = self._view.get_namespace(action.workload.namespace).list_workload_objects(action.workload)
        cause = next((f": {owner.creation_failure}" for owner in owners if owner.creation_failure), "")
        detail = f"no pod was created in place of {action.pod}{cause}"
        return self._mark_failed(action, VerificationCode.NOT_REPLACED, detail, now_s)

    def _check_scheduling_timeout(self, action: Action, pod: Pod, age_s: float, now_s: float) -> Action | None:
        timeout_s = self._settings.surge_timeout_s
        if age_s < (timeout_s if action.awaits_node else min(PLACEMENT_TIMEOUT_S, timeout_s)):
            return None
        detail = f"replacement {pod.name} stayed Pending: {pod.unschedulable_message or 'it was not scheduled'}"
        return self._mark_failed(action, VerificationCode.PENDING, detail, now_s)

    def _check_startup_timeout(self, action: Action, pod: Pod, age_s: float, now_s: float) -> Action | None:
        deployment = self._view.get_workload(action.workload)
        assert deployment is not None, f"{action.workload} was deleted, which interrupts its surge"
        timeout_s = max(self._settings.surge_timeout_s, action.expected_startup_s)
        if error := None if pod.ready else find_waiting_reason(pod) or find_crash_loop_reason(pod):
            timeout_s = min(timeout_s, _FAILING_START_TIMEOUT_S)
        elif not pod.ready and not action.expected_startup_s:
            timeout_s = min(timeout_s, deployment.progress_deadline_s or timeout_s)
        else:
            timeout_s += deployment.min_ready_s
        if age_s <= timeout_s:
            return None
        duration = format_duration(timeout_s)
        if self.get_available_replacement(action, now_s):
            detail = f"the eviction of {action.pod} was still blocked after {duration}"
            return self._mark_failed(action, VerificationCode.EVICTION_BLOCKED, detail, now_s)
        detail = f"replacement {pod.name} was not available after {duration}"
        return self._mark_failed(action, VerificationCode.NOT_READY, f"{detail}: {error}" if error else detail, now_s)
