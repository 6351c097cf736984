"""Compares each open action with the cluster view, until the view shows how it ended."""

from msgspec.structs import replace

from trimtab.api.annotations import DELETION_COST, ORIGINAL_SIZES, SIZE_REFUSED
from trimtab.api.objects import Pod
from trimtab.api.records import Action
from trimtab.api.verification_codes import VerificationCode
from trimtab.autoscaling.in_place import REFUSED_STATUSES, append_kubelet_message
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.resize_planner import PlannedResize, ResizeDecision
from trimtab.cluster.pause import check_workload_pause
from trimtab.cluster.pod_resources import get_pod_sizes
from trimtab.cluster.pod_startup import DEFAULT_STARTUP_S, find_crash_loop_reason, find_waiting_reason
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.rollouts import compute_workload_generation
from trimtab.descheduling.background_evictions import EVICTION_IN_PROGRESS_ANNOTATION, REQUEST_EVICT_ONLY_ANNOTATION
from trimtab.descheduling.registry import verify_move_outcome
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.action_trackers import ActionEntry
from trimtab.disruption.admission_acks import AdmissionAcks, is_admission_required
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.placement_predictor import describe_misprediction
from trimtab.scheduling.prediction import PlacementSummary, find_mispredicted_key
from trimtab.settings import Settings
from trimtab.units import format_duration

# A call's last byte is sent within 5 s, the API server times it out within 10 s more, and a fresh view lags by 15 s.
CALL_VISIBILITY_TIMEOUT_S = 30.0
_BACKGROUND_EVICTION_TIMEOUT_S = 1200.0
_TERMINATION_TIMEOUT_S = 3600.0
PLACEMENT_TIMEOUT_S = 60.0
_NEW_NODE_TIMEOUT_S = 1800.0
_EXTRA_STARTUP_TIMEOUT_S = 3600.0  # Added to the expected startup time of a replacement that reports no error.
_RESIZE_TIMEOUT_S = 300.0
_KUBELET_RESPONSE_TIMEOUT_S = 60.0


class ActionVerifier:
    """In its private methods, `age_s` is the time for which `action` has been in its current phase."""

    def __init__(
        self,
        cache: SchedulerCache,
        settings: Settings,
        history: ActionHistory,
        acks: AdmissionAcks,
        sizer: PodSizer,
        *,
        is_replay: bool = False,
    ) -> None:
        self._cache, self._view, self._settings = cache, cache.view, settings
        self._history, self._acks, self._sizer, self._is_replay = history, acks, sizer, is_replay
        self._victim_terminated_s: dict[str, float] = {}  # By action ID: when the view first showed it.
        self._migrating_action_ids: set[str] = set()  # Background evictions that were seen to be in progress.

    def compute_next_phase(self, entry: ActionEntry, now_s: float) -> Action | None:
        """Return the next record of an action in phase `intent`, `done` or `placed`, or `None` if it is unchanged.

        The view must be fresh.
        """
        action, age_s = entry.action, now_s - entry.time_s
        pod = self._get_pod(action, action.pod, action.pod_uid)
        if action.is_background and action.phase == "done" and pod and pod.is_active and not self._is_replay:
            return self._verify_background_eviction(action, pod, age_s, now_s)
        self._migrating_action_ids.discard(action.id)
        if not _is_call_visible(action, pod):
            return self._close_invisible_call(action) if age_s >= CALL_VISIBILITY_TIMEOUT_S else None
        if action.phase == "intent":
            return replace(action, phase="done", detail="the response was lost, but the cluster shows the change")
        if action.verb == "annotate":
            return replace(action, phase="verified")
        if action.verb == "remove":
            return replace(action, phase="verified", detail=f"pod {action.pod} was deleted")
        if action.verb == "resize":
            return _verify_resize(action, pod, age_s)
        next_action = self._verify_eviction(action, pod, age_s, now_s)
        if next_action is not None and next_action.phase != "done":
            self._victim_terminated_s.pop(action.id, None)
        return next_action

    def _verify_background_eviction(self, action: Action, victim: Pod, age_s: float, now_s: float) -> Action | None:
        """Wait for another controller to end `victim`, for as long as its annotations show that one is doing so."""
        is_in_progress = EVICTION_IN_PROGRESS_ANNOTATION in victim.annotations
        has_stopped = REQUEST_EVICT_ONLY_ANNOTATION not in victim.annotations or (
            action.id in self._migrating_action_ids and not is_in_progress
        )
        if not has_stopped and age_s < _BACKGROUND_EVICTION_TIMEOUT_S:
            if is_in_progress:
                self._migrating_action_ids.add(action.id)
            return None
        self._migrating_action_ids.discard(action.id)
        outcome = "was cancelled" if has_stopped else f"took over {format_duration(_BACKGROUND_EVICTION_TIMEOUT_S)}"
        detail = f"the background eviction of pod {action.pod} {outcome}"
        return self._mark_failed(action, VerificationCode.STUCK_TERMINATING, detail, now_s)

    def _close_invisible_call(self, action: Action) -> Action:
        if self._is_replay:
            return replace(action, phase="simulated", detail="the recorded cluster went on without this action")
        if action.phase == "intent":
            code, detail = VerificationCode.LOST_CALL, "the call never reached the cluster"
        else:
            code, detail = VerificationCode.NO_EFFECT, "the API accepted it, but the pod is unchanged"
        return replace(action, phase="abandoned", code=code, detail=detail)

    def _verify_eviction(self, action: Action, victim: Pod | None, age_s: float, now_s: float) -> Action | None:
        """Follow the replacement of `victim` through its creation, admission, scheduling and startup."""
        # Admission neither sizes nor steers in a paused scope, so the prediction no longer applies.
        if action.phase == "done" and check_workload_pause(self._view, self._settings, action.workload):
            return _mark_superseded(action, "Trimtab was paused before the replacement had a node")
        if compute_workload_generation(self._view, action.workload) != action.generation:
            return self._verify_after_workload_change(action, victim, age_s, now_s)
        pod = self._get_pod(action, action.replacement, action.replacement_uid) or self._find_replacement(action)
        if pod is not None and pod.phase == "Succeeded" and not pod.terminating:
            return replace(action, phase="verified", detail=f"replacement {pod.name} has completed on {pod.node}")
        # A deleted pod also ends as Failed, but only after it is marked as terminating.
        if pod is not None and pod.is_terminal and not pod.terminating:
            detail = f"replacement {pod.name} failed on {pod.node}"
            return self._mark_failed(action, VerificationCode.REPLACEMENT_FAILED, detail, now_s)
        if action.replacement and (pod is None or pod.uid != action.replacement_uid or not pod.is_active):
            return self._mark_replacement_removed(action, now_s)
        if (pod is None or not pod.node) and (failure := self._check_timeouts(action, victim, pod, age_s, now_s)):
            return failure
        if pod is None:
            return None
        if not action.replacement:
            action = replace(action, replacement=pod.name, replacement_uid=pod.uid)
            if was_size_refused(action, pod) or self._has_wrong_size(action, pod, now_s):
                return self._mark_wrong_size(action, pod, now_s)
            if not pod.node:
                return action
        if action.phase == "done":
            return self._verify_placement(action, pod, now_s) if pod.node else None
        return self._verify_startup(action, pod, age_s, now_s)

    def _verify_after_workload_change(
        self, action: Action, victim: Pod | None, age_s: float, now_s: float
    ) -> Action | None:
        """Verify only the size, since a rollout or scaling invalidates the predicted placement.

        If the size were skipped too, an autoscaler that reacts to each eviction would hide every failure.
        """
        if action.sizes and not action.replacement and self._view.get_workload(action.workload):
            pod = self._find_replacement(action)
            if pod is None and not self._check_timeouts(action, victim, None, age_s, now_s):
                return None
            if pod is not None and (
                was_size_refused(action, pod)
                or (get_pod_sizes(pod) == action.old_sizes and self._has_wrong_size(action, pod, now_s))
            ):
                return self._mark_wrong_size(replace(action, replacement=pod.name, replacement_uid=pod.uid), pod, now_s)
        return _mark_superseded(action, "the workload was changed, scaled or deleted meanwhile")

    def _find_replacement(self, action: Action) -> Pod | None:
        """Return a pod created after `action`, preferring one that was placed as predicted.

        There can be several, since another controller may have removed a pod at the same time.
        """
        prediction = PlacementSummary(action.predicted_domains, action.domain_pod_counts)

        def get_sort_key(pod: Pod) -> tuple[bool, float, str]:
            return bool(find_mispredicted_key(self._cache, pod, prediction)), pod.created_s, pod.name

        return min(self._list_new_pods(action), key=get_sort_key, default=None)

    def _list_new_pods(self, action: Action) -> list[Pod]:
        known_uids = set(action.newest_pod_uids)  # Thousands of replicas may have been created in the same second.
        return [
            pod
            for pod in self._view.list_active_pods(action.workload)
            if pod.created_s >= action.newest_pod_created_s and pod.uid not in known_uids
        ]

    def _check_timeouts(
        self, action: Action, victim: Pod | None, replacement: Pod | None, age_s: float, now_s: float
    ) -> Action | None:
        """Return `action` as failed if `victim` is late to terminate, or `replacement` to be created or scheduled."""
        # A terminating victim keeps its capacity, and in a StatefulSet its name, so the other timeouts start after it.
        if victim is not None and not victim.is_terminal:
            if age_s < _TERMINATION_TIMEOUT_S:
                return None
            detail = f"pod {action.pod} did not finish terminating"
            return self._mark_failed(action, VerificationCode.STUCK_TERMINATING, detail, now_s)
        timeout_s = _NEW_NODE_TIMEOUT_S if action.awaits_node and replacement is not None else PLACEMENT_TIMEOUT_S
        if now_s - self._victim_terminated_s.setdefault(action.id, now_s) < timeout_s:
            return None
        if replacement is None:
            detail = f"no pod was created in place of {action.pod}"
            return self._mark_failed(action, VerificationCode.NOT_REPLACED, detail, now_s)
        cause = replacement.unschedulable_message or "it was not scheduled"
        detail = f"replacement {replacement.name} stayed Pending: {cause}"
        return self._mark_failed(action, VerificationCode.PENDING, detail, now_s)

    def _has_wrong_size(self, action: Action, replacement: Pod, now_s: float) -> bool:
        actual_sizes, policy = get_pod_sizes(replacement), self._sizer.get_policy(replacement)
        if policy is None or policy.update_mode == "Off":
            return False
        # Compare only the containers in both lists, since a sidecar may be injected only now, or no longer.
        actual_requests = {size.container: size.requests for size in actual_sizes}
        if all(actual_requests.get(size.container, size.requests) == size.requests for size in action.sizes):
            return actual_sizes == action.old_sizes and "resize" in action.purposes
        if actual_sizes == action.old_sizes:
            return True
        # The recommendation may have changed meanwhile, so a third size can be correct, unless it is the template's.
        template_pod = build_replacement(self._view, replacement)
        if (
            isinstance(template_pod, Pod)
            and actual_sizes == get_pod_sizes(template_pod)
            and actual_sizes != get_pod_sizes(self._sizer.mutate_pod(template_pod))
        ):
            return True
        return self._evaluate_resize(action, replacement, now_s) is not None

    def _evaluate_resize(self, action: Action, replacement: Pod, now_s: float) -> ResizeDecision:
        """Evaluate `replacement` as if it were running, since a pod that is starting is never due for a resize."""
        running_pod = replace(replacement, phase="Running", node=replacement.node or action.source_node)
        return self._sizer.evaluate_resize(running_pod, now_s)

    def _verify_placement(self, action: Action, replacement: Pod, now_s: float) -> Action:
        node = self._view.nodes.get(replacement.node)
        actual_domains = {key: node.labels.get(key, "") if node else "" for key in action.predicted_domains}
        mismatch = None  # A resize has no required placement, unless it was steered.
        if "move" in action.purposes:
            mismatch = verify_move_outcome(self._cache, action, replacement)
        elif action.steering_hint:
            mismatch = describe_misprediction(self._cache, action, replacement)
        action = replace(action, actual_domains=actual_domains)
        if mismatch:
            return self._mark_admission_failure(action, VerificationCode.WRONG_PLACEMENT, mismatch, now_s)
        detail = f"replacement {replacement.name} was scheduled on {replacement.node}"
        return replace(action, phase="placed", target_node=replacement.node, detail=detail)

    def _verify_startup(self, action: Action, replacement: Pod, age_s: float, now_s: float) -> Action | None:
        name = replacement.name
        if replacement.ready:
            return replace(action, phase="verified", detail=f"replacement {name} is Ready on {replacement.node}")
        # `MaxUnavailableCheck` counts the pod as unavailable meanwhile, so a long timeout costs only time.
        error = find_waiting_reason(replacement) or find_crash_loop_reason(replacement)
        expected_startup_s = action.expected_startup_s or DEFAULT_STARTUP_S
        timeout_s = DEFAULT_STARTUP_S if error else expected_startup_s + _EXTRA_STARTUP_TIMEOUT_S
        if age_s <= timeout_s:
            return None
        detail = f"replacement {name} was not Ready after {format_duration(timeout_s)}"
        return self._mark_failed(action, VerificationCode.NOT_READY, f"{detail}: {error}" if error else detail, now_s)

    def _mark_replacement_removed(self, action: Action, now_s: float) -> Action:
        """Fail a move only at the second consecutive removal, which indicates a controller that reverts moves."""
        code, detail = VerificationCode.REPLACEMENT_REMOVED, f"its replacement {action.replacement} was removed"
        history, workload = self._history, action.workload
        previous_action = history.outcomes.get_last_outcome(workload) or history.backoffs.get_last_failure(workload)
        if "move" in action.purposes and previous_action and previous_action.code == code:
            return self._mark_failed(action, code, f"{detail} before it was Ready, as was the one before", now_s)
        return replace(action, phase="verified", code=code, detail=f"{detail} meanwhile")

    def _mark_wrong_size(self, action: Action, replacement: Pod, now_s: float) -> Action:
        name = replacement.name
        if was_size_refused(action, replacement):
            detail = f"replacement {name} has its template's size, because no pod of the new size could be created"
            return self._mark_failed(action, VerificationCode.SIZE_REFUSED, detail, now_s)
        is_reverted = ORIGINAL_SIZES in replacement.annotations and get_pod_sizes(replacement) == action.old_sizes
        if is_reverted and isinstance(self._evaluate_resize(action, replacement, now_s), PlannedResize):
            detail = f"replacement {name} was given its new size, but another webhook or policy undid that"
            return self._mark_failed(action, VerificationCode.OVERRIDDEN, detail, now_s)
        detail, remedy = f"replacement {name} was not given its new size", "; check that the webhook can be reached"
        return self._mark_admission_failure(action, VerificationCode.WRONG_SIZE, detail, now_s, remedy)

    def _mark_admission_failure(
        self, action: Action, code: VerificationCode, detail: str, now_s: float, remedy: str = ""
    ) -> Action:
        """Like `_mark_failed`, but with a short back-off and no `remedy` if an admission outage explains it."""
        if is_admission_required(action) and not self._acks.has_replica_live_since(action.started_s, now_s):
            detail = f"{detail}, as admission was down for a time"
            return self._mark_failed(action, code, detail, now_s, admission_was_down=True)
        return self._mark_failed(action, code, detail + remedy, now_s)

    def _mark_failed(
        self, action: Action, code: VerificationCode, detail: str, now_s: float, *, admission_was_down: bool = False
    ) -> Action:
        """Return `action` in phase `missed`, with the back-off that it starts for its workload."""
        backoffs = self._history.backoffs
        backoff_s = backoffs.compute_next_backoff_s(action.workload, admission_was_down=admission_was_down)
        return replace(action, phase="missed", code=code, detail=detail, paused_until_s=now_s + backoff_s)

    def _get_pod(self, action: Action, name: str, uid: str) -> Pod | None:
        pod = self._view.get_namespace(action.workload.namespace).pods.get(name)
        return pod if pod is not None and pod.uid == uid else None


def _is_call_visible(action: Action, pod: Pod | None) -> bool:
    """Return whether `pod`, as the view has it, shows that the API call of `action` took effect."""
    if action.verb == "remove":
        return pod is None or pod.terminating
    if pod is None or not pod.is_active:
        return True
    if action.verb == "annotate":
        return pod.annotations.get(DELETION_COST) == str(action.deletion_cost)
    return action.verb == "resize" and get_pod_sizes(pod) != action.old_sizes


def was_size_refused(action: Action, replacement: Pod) -> bool:
    return SIZE_REFUSED in replacement.annotations and action.sizes not in ((), get_pod_sizes(replacement))


def _verify_resize(action: Action, pod: Pod | None, age_s: float) -> Action | None:
    """Verify an in-place resize. A failure starts no back-off: `pod` keeps running, and its update mode applies."""
    if pod is None or not pod.is_active:
        return _mark_superseded(action, "the pod was removed meanwhile")
    if pod.resize_status in REFUSED_STATUSES:
        if _may_be_stale_condition(action, pod) and age_s < _KUBELET_RESPONSE_TIMEOUT_S:
            return None
        detail = append_kubelet_message(f"the kubelet reported {pod.resize_status}", pod)
        return replace(action, phase="missed", code=VerificationCode.NOT_ACTUATED, detail=detail)
    statuses = pod.container_statuses
    is_actuated = not pod.resize_status and not any(status.requests or status.limits for status in statuses)
    if is_actuated and (pod.ready or not action.is_disruptive):
        return replace(action, phase="verified", detail="the kubelet has actuated the new size")
    if is_actuated and any((status.oom_killed_s or 0.0) >= action.started_s for status in statuses):
        return _mark_superseded(action, "the pod was OOM-killed meanwhile, so it may need another size")
    is_starting = is_actuated and not find_waiting_reason(pod)
    timeout_s = (action.expected_startup_s or DEFAULT_STARTUP_S) if is_starting else _RESIZE_TIMEOUT_S
    if age_s <= timeout_s:
        return None
    detail = f"the pod was not {'Ready' if is_actuated else 'resized'} after {format_duration(timeout_s)}"
    return replace(action, phase="missed", code=VerificationCode.NOT_ACTUATED, detail=detail)


def _may_be_stale_condition(action: Action, pod: Pod) -> bool:
    """Return whether the resize condition of `pod` predates `action`, which a kubelet before 1.34 does not say.

    The gate starts no other action on `pod` while `action` is open.
    """
    return pod.resize_since_s is not None and pod.resize_since_s < int(action.started_s)  # It has whole seconds.


def _mark_superseded(action: Action, detail: str) -> Action:
    return replace(action, phase="verified", code=VerificationCode.SUPERSEDED, detail=detail)
