"""Decides whether to resize a running pod, and whether in place or by eviction."""

from msgspec.structs import replace

from trimtab.api.annotations import OBSERVED_CONTAINERS
from trimtab.api.cluster_scoped import Node
from trimtab.api.objects import RESOURCES, FrozenStruct, Pod, PodSpec
from trimtab.api.records import ContainerResources
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling import in_place, pod_cgroup, pod_level
from trimtab.autoscaling.constraints import ConstraintBuilder, ResourceRefusals, fit_to_targets
from trimtab.autoscaling.pod_mutation import PodMutator
from trimtab.autoscaling.policy import SizingPolicy, is_resize_supported
from trimtab.autoscaling.replacement_checks import check_replacement_quota
from trimtab.autoscaling.resize_triggers import ResizeEvaluation, ResizeTriggers
from trimtab.autoscaling.startup_boost import compute_boost_end_s
from trimtab.cluster.original_resources import decode_originals, find_boosted_resources, restore_originals
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.cluster.pod_resources import (
    POD_LEVEL,
    ContainerResourceKey,
    build_spec,
    get_containers_by_name,
    get_pod_sizes,
    get_spec_sizes,
    has_pod_level_resources,
)
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.surge import append_surge_refusal, can_surge, check_surge
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings, get_skipped_namespaces

IN_PLACE_MODES = ("InPlace", "InPlaceOrRecreate")
CAPACITY_REFUSAL_CODES = (RefusalCode.QUOTA, RefusalCode.NODE_SIZE)
_REFUSED_RESIZE_CODES = (RefusalCode.RESIZE_PENDING, RefusalCode.RESIZE_REJECTED)
_MODES_WITHOUT_UPDATES = ("Off", "Initial")

_Sizes = tuple[ContainerResources, ...]


class PlannedResize(FrozenStruct, frozen=True):
    sizes: _Sizes
    is_in_place: bool  # Otherwise the pod is evicted.
    restarts_container: bool = False  # Only for an in-place resize.
    is_urgent: bool = False  # The resize responds to an OOM kill.
    fixes_unready_pod: bool = False  # The pod is unready or Pending because of its current size.
    reason: str = ""
    refusal_without_surge: Refusal | None = None  # Why the pod must not be evicted before its replacement starts.
    needs_larger_node: bool = False  # `sizes` exceed every existing node, so only a node request can apply them.


ResizeDecision = PlannedResize | Refusal | None


class ResizePlanner:
    def __init__(
        self, view: ClusterView, settings: Settings, mutator: PodMutator, constraint_builder: ConstraintBuilder
    ) -> None:
        self._view, self._settings = view, settings
        self._mutator, self._constraint_builder = mutator, constraint_builder

    def plan_resize(self, evaluation: ResizeEvaluation, rejected_sizes: _Sizes) -> ResizeDecision:
        """Return the resize that `evaluation.pod` needs, the refusal that blocks it, or `None` if it needs none.

        `rejected_sizes` is the last in-place resize of the pod that the API server rejected.
        """
        pod, mode = evaluation.pod, evaluation.policy.update_mode
        boosted_keys = find_boosted_resources(pod)
        decision: ResizeDecision = None
        if mode in _MODES_WITHOUT_UPDATES:
            pass
        elif not pod.node:
            if pod.unschedulable_message and mode != "InPlace":
                decision = self._plan_eviction(evaluation)
        elif pod.phase == "Running" and not boosted_keys:
            decision = self._plan_for_mode(evaluation, rejected_sizes)
            if isinstance(decision, Refusal) and decision.code is RefusalCode.NODE_SIZE and mode != "InPlace":
                decision = self._plan_larger_node(evaluation, decision) or decision
        elif _select_urgent_triggers(evaluation.find_triggers(is_eviction=True)):
            # A starting pod is resized only after an OOM kill, since it might otherwise never become Ready.
            decision = self._plan_for_mode(_restrict_to_memory(evaluation), rejected_sizes)
        if boosted_keys and not isinstance(decision, PlannedResize):
            return self._plan_boost_removal(evaluation, boosted_keys, rejected_sizes) or decision
        return decision

    def check_evictable(self, pod: Pod, policy: SizingPolicy | None, *, is_down: bool) -> Refusal | None:
        """Apply the eviction rules that do not depend on the size: owner, Job and, unless `is_down`, minReplicas."""
        return _check_owner(pod) or (None if is_down else self._check_min_replicas(pod, policy))

    def _plan_for_mode(self, evaluation: ResizeEvaluation, rejected_sizes: _Sizes) -> ResizeDecision:
        if evaluation.policy.update_mode in IN_PLACE_MODES and not _needs_new_sandbox(evaluation):
            decision = self._plan_in_place(evaluation, rejected_sizes)
            return self._plan_memory_only(evaluation, decision, rejected_sizes) or decision
        return self._plan_eviction(evaluation)

    def _plan_memory_only(
        self, evaluation: ResizeEvaluation, decision: ResizeDecision, rejected_sizes: _Sizes
    ) -> PlannedResize | None:
        """Plan an in-place resize of memory alone, if `decision` is the refusal of a resize that also changes CPU.

        CPU is never tried alone: a pod shows only its last request, so two refused ones would alternate forever.
        """
        if not isinstance(decision, Refusal) or decision.code not in _REFUSED_RESIZE_CODES:
            return None
        pod = evaluation.pod
        if pod.resize_status and (
            pod.resize_status not in in_place.REFUSED_STATUSES
            or not in_place.has_resize_timed_out(pod, evaluation.now_s, is_urgent=False)
        ):
            return None
        resize = self._plan_in_place(_restrict_to_memory(evaluation), rejected_sizes)
        return resize if isinstance(resize, PlannedResize) and resize.is_in_place else None

    def _plan_larger_node(self, evaluation: ResizeEvaluation, refusal: Refusal) -> PlannedResize | None:
        """Plan a surge to the size that `refusal` rules out for every existing node, if `--request-nodes` allows it."""
        if not (self._settings.request_nodes and can_surge(self._view, self._settings, evaluation.pod)):
            return None
        resize = self._plan_eviction(evaluation, needs_larger_node=True)
        return replace(resize, refusal_without_surge=refusal) if isinstance(resize, PlannedResize) else None

    def _plan_eviction(self, evaluation: ResizeEvaluation, *, needs_larger_node: bool = False) -> ResizeDecision:
        pod = evaluation.pod
        candidate_triggers = _select_observed_triggers(pod, evaluation.find_triggers(is_eviction=True))
        if not candidate_triggers:
            return None
        replacement = build_replacement(self._view, pod)
        unsized_pod = replace(pod, annotations={}) if isinstance(replacement, Refusal) else replacement
        admitted_pod, fitted = self._mutator.mutate_pod(
            unsized_pod, evaluation.policy, pod, needs_larger_node=needs_larger_node
        )
        triggers = evaluation.confirm_triggers(candidate_triggers, fitted.spec, is_eviction=True)
        if not triggers:
            return _find_blocking_refusal(evaluation, candidate_triggers, fitted.refusals)
        if not pod.node and not _has_lower_request(admitted_pod.spec, pod.spec):
            return None
        is_urgent = any(trigger.is_urgent for trigger in triggers.values())
        fixes_unready_pod = not pod.node or (is_urgent and not pod.ready)
        replicas_refusal = None if fixes_unready_pod else self._check_min_replicas(pod, evaluation.policy)
        refusal = (
            _check_owner(pod)
            or self._check_webhook_scope(pod)
            or self._check_manual_upgrade(evaluation)
            or (replacement if isinstance(replacement, Refusal) else None)
            or _find_capacity_refusal(fitted.refusals, triggers)
            or next(iter(evaluation.find_unsafe_limits(fitted.spec).values()), None)
            or (None if is_urgent else evaluation.check_replacement_scale_down(fitted.spec))
            or (None if fixes_unready_pod else evaluation.check_pending_canary(triggers))
            or evaluation.check_eviction_requirements()
            or (replicas_refusal and self._lift_for_surge(pod, replicas_refusal))
            or check_replacement_quota(self._view, pod, admitted_pod)
        )
        return refusal or PlannedResize(
            get_pod_sizes(admitted_pod),
            is_in_place=False,
            is_urgent=is_urgent,
            fixes_unready_pod=fixes_unready_pod,
            reason=evaluation.describe_triggers(triggers, fitted.spec),
            refusal_without_surge=replicas_refusal,
            needs_larger_node=needs_larger_node,
        )

    def _plan_in_place(self, evaluation: ResizeEvaluation, rejected_sizes: _Sizes) -> ResizeDecision:
        pod, running_spec = evaluation.pod, evaluation.running_spec
        candidate_triggers = evaluation.find_triggers(is_eviction=False)
        if not candidate_triggers:
            return None
        triggers, desired_spec, refusals = self._fit_in_place(evaluation, candidate_triggers)
        if not triggers:
            return _find_blocking_refusal(evaluation, candidate_triggers, refusals)
        if refusal := evaluation.check_eviction_requirements(is_in_place=True):
            return refusal
        is_urgent = any(trigger.is_urgent for trigger in triggers.values())
        # The kubelet applies a resize atomically, so an OOM fix is requested first, without the other changes.
        if is_urgent and (urgent_fit := self._fit_in_place(evaluation, _select_urgent_triggers(triggers)))[0]:
            triggers, desired_spec, _ = urgent_fit
        if in_place.is_already_requested(pod, desired_spec):
            refusal = in_place.check_pending_resize(pod, evaluation.now_s)
            if refusal and in_place.has_resize_timed_out(pod, evaluation.now_s, is_urgent=is_urgent):
                return self._plan_fallback(evaluation, refusal)
            return refusal
        node = self._view.nodes.get(pod.node)
        if refusal := self._check_resize(running_spec, desired_spec, rejected_sizes, node):
            return self._plan_fallback(evaluation, refusal)
        if refusal := pod_cgroup.check_limit_increase(pod, running_spec, desired_spec, node):
            # Without a back-off the container restarts at once, and can then be resized.
            is_oom_loop = is_urgent and pod_cgroup.has_backing_off_container(pod)
            return self._plan_fallback(evaluation, refusal) if is_oom_loop else refusal
        restarts_container = in_place.is_restart_required(running_spec, desired_spec)
        fixes_unready_pod = is_urgent and not pod.ready
        # Restarting a container that is already down causes no further disruption.
        is_disruptive = restarts_container and not fixes_unready_pod
        if is_disruptive and (refusal := _check_job(pod) or self._check_min_replicas(pod, evaluation.policy)):
            resize = self._plan_without_restart(evaluation, rejected_sizes)
            if not resize and evaluation.policy.update_mode != "InPlace" and can_surge(self._view, self._settings, pod):
                return self._plan_eviction(evaluation) or refusal
            return resize or refusal
        if is_disruptive and (refusal := evaluation.check_pending_canary(triggers)):
            return refusal
        return PlannedResize(
            get_spec_sizes(desired_spec),
            is_in_place=True,
            restarts_container=restarts_container,
            is_urgent=is_urgent,
            fixes_unready_pod=fixes_unready_pod,
            reason=evaluation.describe_triggers(triggers, desired_spec),
        )

    def _fit_in_place(
        self, evaluation: ResizeEvaluation, triggers: ResizeTriggers
    ) -> tuple[ResizeTriggers, PodSpec, ResourceRefusals]:
        """Resize only the keys of `triggers`, so that a small drift in another resource restarts no container."""
        pod, running_spec = evaluation.pod, evaluation.running_spec
        constraints = self._constraint_builder.build_constraints(pod, pod, is_in_place=True)
        refusals: ResourceRefusals = {}
        while triggers:
            targets = {key: evaluation.targets[key] for key in triggers}
            fitted = fit_to_targets(running_spec, targets, constraints, evaluation.template_spec)
            desired_spec = in_place.preserve_qos_class(running_spec, fitted.spec)
            unsafe_limits = evaluation.find_unsafe_limits(desired_spec)
            refusals |= fitted.refusals | unsafe_limits
            # A partial increase would exhaust a quota or a node, which only an OOM kill justifies.
            capped_keys = [key for key, refusal in fitted.refusals.items() if refusal.code in CAPACITY_REFUSAL_CODES]
            confirmed_triggers = {
                key: trigger
                for key, trigger in evaluation.confirm_triggers(triggers, desired_spec, is_eviction=False).items()
                if key not in unsafe_limits and (trigger.is_urgent or key not in capped_keys)
            }
            if confirmed_triggers.keys() == triggers.keys():
                return confirmed_triggers, desired_spec, refusals
            triggers = confirmed_triggers
        return {}, running_spec, refusals

    def _plan_without_restart(self, evaluation: ResizeEvaluation, rejected_sizes: _Sizes) -> PlannedResize | None:
        """Plan an in-place resize of only the resources whose resizePolicy restarts no container."""
        containers = evaluation.running_spec.containers
        restart_keys = {
            (container.name, resource) for container in containers for resource in container.restart_on_resize
        }
        targets = {key: target for key, target in evaluation.targets.items() if key not in restart_keys}
        if targets == evaluation.targets:
            return None
        decision = self._plan_in_place(evaluation._replace(targets=targets), rejected_sizes)
        return decision if isinstance(decision, PlannedResize) else None

    def _plan_fallback(self, evaluation: ResizeEvaluation, refusal: Refusal) -> ResizeDecision:
        """Replace the in-place resize that `refusal` blocks with an eviction, if its stricter triggers also apply."""
        if evaluation.policy.update_mode == "InPlace":
            return replace(refusal, reason=f"{refusal.reason}, and mode InPlace never evicts")
        decision = self._plan_eviction(evaluation)
        return replace(decision, reason=f"{decision.reason}; {refusal.reason}") if decision else refusal

    def _plan_boost_removal(
        self, evaluation: ResizeEvaluation, boosted_keys: list[ContainerResourceKey], rejected_sizes: _Sizes
    ) -> ResizeDecision:
        pod = evaluation.pod
        end_s = compute_boost_end_s(pod, evaluation.policy, boosted_keys)
        if end_s is None or evaluation.now_s < end_s:
            return None
        targets = {key: target for key, target in evaluation.targets.items() if key in boosted_keys}
        original_spec = restore_originals(pod.spec, decode_originals(pod), boosted_keys)
        constraints = self._constraint_builder.build_constraints(pod, pod, is_in_place=True)
        desired_spec = in_place.preserve_qos_class(pod.spec, fit_to_targets(original_spec, targets, constraints).spec)
        reason = "its start-up CPU boost has ended"
        if refusal := self._check_resize(pod.spec, desired_spec, rejected_sizes, node=None):
            return replace(refusal, reason=f"{reason}, but {refusal.reason}")
        # A request cannot be removed in place, so one that the template lacks stays until there is a target for it.
        containers = get_containers_by_name(desired_spec)
        if desired_spec == pod.spec or not all(containers[name].requests.cpu_millicores for name, _ in boosted_keys):
            return None
        return PlannedResize(get_spec_sizes(desired_spec), is_in_place=True, reason=reason)

    def _check_resize(
        self, current_spec: PodSpec, desired_spec: PodSpec, rejected_sizes: _Sizes, node: Node | None
    ) -> Refusal | None:
        """Refuse an in-place resize that the API server or the kubelet would reject."""
        if not is_resize_supported(self._view):
            reason = "this cluster does not serve pods/resize, as Kubernetes 1.33 does"
            return Refusal(RefusalCode.RESIZE_UNSUPPORTED, reason)
        if has_pod_level_resources(current_spec):
            return pod_level.IN_PLACE_REFUSAL
        if in_place.repeats_resize(current_spec, build_spec(rejected_sizes), desired_spec):
            return Refusal(RefusalCode.RESIZE_REJECTED, "the API server refused to resize the pod in place")
        return in_place.check_feasibility(current_spec, desired_spec, node)

    def _check_min_replicas(self, pod: Pod, policy: SizingPolicy | None) -> Refusal | None:
        min_replicas = (policy.min_replicas if policy else None) or self._settings.min_replicas
        workload_id = self._view.get_workload_id(pod)
        workload = self._view.get_workload(workload_id)
        # The desired count, since the gate accounts for unavailable replicas.
        replica_count = workload.replicas if workload else None
        if replica_count is None:
            replica_count = sum(replica.is_active for replica in self._view.list_workload_pods(workload_id))
        if replica_count >= min_replicas:
            return None
        reason = f"it has {replica_count} replica{'s' * (replica_count != 1)}, and minReplicas is {min_replicas}"
        setting = "--min-replicas" if policy and policy.is_implicit else "spec.updatePolicy.minReplicas"
        remedy = f"set {setting} to {max(replica_count, 1)} to allow the downtime"
        return Refusal(RefusalCode.TOO_FEW_REPLICAS, f"{reason}; {remedy}")

    def _lift_for_surge(self, pod: Pod, refusal: Refusal) -> Refusal | None:
        if not self._settings.is_surge_enabled:
            return refusal
        surge_refusal = check_surge(self._view, pod)
        return surge_refusal and append_surge_refusal(refusal, surge_refusal)

    def _check_manual_upgrade(self, evaluation: ResizeEvaluation) -> Refusal | None:
        """Refuse an eviction that would change an image under `OnDelete`, where the operator times each upgrade."""
        owner = self._view.get_namespace(evaluation.pod.namespace).get_owner(evaluation.pod)
        if owner is None or not (owner.updates_on_delete and owner.is_rolling_out):
            return None
        template_images = {container.image for container in evaluation.template_spec.containers}
        if template_images == {container.image for container in evaluation.running_spec.containers}:
            return None
        reason = f"{owner.kind} {owner.name} updates on delete, so an eviction would also change the pod's image"
        return Refusal(RefusalCode.ROLLOUT, f"{reason}; delete the pod yourself, or use an in-place mode")

    def _check_webhook_scope(self, pod: Pod) -> Refusal | None:
        if pod.namespace not in get_skipped_namespaces(self._settings):
            return None
        reason = f"the webhook skips namespace {pod.namespace}; mode InPlace can resize its pods"
        return Refusal(RefusalCode.NOT_ADMITTED, reason)


def _needs_new_sandbox(evaluation: ResizeEvaluation) -> bool:
    """Return whether a container cannot start, and its pod may be evicted for that.

    A 1.34 kubelet raises the limit of the pod's cgroup only when it resizes a running container.
    """
    pod = evaluation.pod
    is_blocked = any(evaluation.is_start_blocked(status.name) for status in pod.container_statuses)
    return is_blocked and evaluation.policy.update_mode != "InPlace" and not _check_owner(pod)


def _restrict_to_memory(evaluation: ResizeEvaluation) -> ResizeEvaluation:
    memory_targets = {key: target for key, target in evaluation.targets.items() if key[1] == "memory"}
    return evaluation._replace(targets=memory_targets)


def _select_urgent_triggers(triggers: ResizeTriggers) -> ResizeTriggers:
    return {key: trigger for key, trigger in triggers.items() if trigger.is_urgent}


def _select_observed_triggers(pod: Pod, triggers: ResizeTriggers) -> ResizeTriggers:
    """Omit containers injected after the webhook's last call, which an eviction would recreate at the same size."""
    annotation = pod.annotations.get(OBSERVED_CONTAINERS)
    if annotation is None or not triggers:
        return triggers
    sidecar_names = (container.name for container in pod.spec.containers if container.role == "sidecar")
    observed_names = {*annotation.split(", "), *sidecar_names, POD_LEVEL}
    return {key: trigger for key, trigger in triggers.items() if key[0] in observed_names}


def _find_capacity_refusal(refusals: ResourceRefusals, triggers: ResizeTriggers) -> Refusal | None:
    """A replacement needs capacity for all its targets, or only for memory if it responds to an OOM kill."""
    required_keys = _select_urgent_triggers(triggers) or refusals
    for key, refusal in refusals.items():
        if key in required_keys and refusal.code in CAPACITY_REFUSAL_CODES:
            return refusal
    return None


def _find_blocking_refusal(
    evaluation: ResizeEvaluation, candidate_triggers: ResizeTriggers, refusals: ResourceRefusals
) -> Refusal | None:
    """Return why none of `candidate_triggers` was confirmed, or `None` if the pod already has its fitted size."""
    for key, trigger in candidate_triggers.items():
        if refusal := (
            evaluation.targets[key].skip_reason
            or (None if trigger.is_urgent else evaluation.check_scale_down(key))
            or refusals.get(key)
        ):
            return refusal
    return None


def _has_lower_request(spec: PodSpec, reference_spec: PodSpec) -> bool:
    requests, reference_requests = compute_pod_requests(spec).requested, compute_pod_requests(reference_spec).requested
    return any(requests.get(resource, 0) < reference_requests.get(resource, 0) for resource in RESOURCES)


def _check_job(pod: Pod) -> Refusal | None:
    if pod.owner and pod.owner.base_kind == "Job":
        return Refusal(RefusalCode.JOB, "a Job's pod runs to completion; the next one gets the new size")
    return None


def _check_owner(pod: Pod) -> Refusal | None:
    if pod.owner is None or pod.owner.kind == "Node":
        reason = "nothing would recreate this pod; mode InPlace can resize it where it runs"
        return Refusal(RefusalCode.NO_OWNER, reason)
    return _check_job(pod)
