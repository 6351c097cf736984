"""The interface through which services size new pods and evaluate running ones."""

from msgspec.structs import replace

from trimtab.api.annotations import SIZE_REFUSED
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.hpa import HpaSizing
from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import CLUSTER_SCOPE, ContainerResources, Record
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling import in_place
from trimtab.autoscaling.caching import LastValueCache, get_replica_key
from trimtab.autoscaling.canary import CanaryGuard, CanaryKey
from trimtab.autoscaling.constraints import ConstraintBuilder, fit_to_targets
from trimtab.autoscaling.deferral import LONG_LIVED_POD_AGE_S, compute_oom_cooldown_end_s
from trimtab.autoscaling.pod_mutation import PodMutator
from trimtab.autoscaling.policy import (
    SizingPolicy,
    build_sizing_policy,
    check_implicit_vpa,
    check_upstream_vpa,
    is_initial_delay_active,
    resolve_sizing_policy,
)
from trimtab.autoscaling.recommendations import RecommendationStore
from trimtab.autoscaling.refused_sizes import RETRY_AFTER_S, RefusedSize, find_refused_size, get_creation_key
from trimtab.autoscaling.replacement_checks import check_replacement_memory, check_replacement_quota
from trimtab.autoscaling.resize_planner import CAPACITY_REFUSAL_CODES, PlannedResize, ResizeDecision, ResizePlanner
from trimtab.autoscaling.resize_triggers import ResizeEvaluation
from trimtab.autoscaling.startup_boost import compute_boost_end_s
from trimtab.autoscaling.targets import TargetResolver
from trimtab.autoscaling.templates import TemplateResolver
from trimtab.cluster.original_resources import find_boosted_resources
from trimtab.cluster.pause import check_pause
from trimtab.cluster.pod_resources import get_running_spec
from trimtab.cluster.pod_startup import compute_start_deadline_s
from trimtab.cluster.sizing_groups import get_daemon_node_type
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings, get_skipped_namespaces
from trimtab.units import format_duration

FIRST_RECOMMENDATION_TIMEOUT_S = 180.0
METRICS_API = "metrics.k8s.io"


class PodSizer:
    def __init__(
        self,
        view: ClusterView,
        settings: Settings,
        store: RecommendationStore | None = None,
        *,
        assumes_canary_success: bool = False,
    ) -> None:
        self._view, self._settings = view, settings
        self._store = store or RecommendationStore(view)
        self._templates = TemplateResolver(view, self._store)
        self._targets = TargetResolver(view, self._store, self._templates)
        self._constraint_builder = ConstraintBuilder(view)
        self._canary_guard = CanaryGuard(
            view, settings, self._store, self._templates, assumes_success=assumes_canary_success
        )
        self._mutator = PodMutator(view, self._targets, self._constraint_builder, self._canary_guard)
        self._planner = ResizePlanner(view, settings, self._mutator, self._constraint_builder)
        self._policy_cache = LastValueCache[SizingPolicy | None]()
        self._refused_size_cache = LastValueCache[RefusedSize | None]()
        self._wait_started_s: float | None = None

    def copy_with_settings(self, settings: Settings) -> "PodSizer":
        """Return a sizer that uses `settings` and shares the records of this one."""
        return PodSizer(self._view, settings, self._store)

    def copy_store(self) -> RecommendationStore:
        return self._store.copy()

    def on_record(self, record: Record) -> WorkloadId | None:
        """Apply `record`, and return the workload whose recommendation or baseline it changed."""
        return self._store.on_record(record)

    def get_policy(self, pod: Pod) -> SizingPolicy | None:
        """Return the policy under which `pod` is sized, or `None` if nothing may change it."""
        freshness = self._view.get_freshness(CLUSTER_SCOPE)
        key = (get_replica_key(self._view, pod), self._store.revision, freshness.heartbeat_s, freshness.heartbeat)
        return self._policy_cache.get_or_compute_value(
            key, resolve_sizing_policy, self._view, self._settings, pod, self._store
        )

    def get_hpa_sizing(self, workload: WorkloadId) -> HpaSizing | None:
        return self._store.get_baseline(workload).hpa_sizing

    def is_admission_enabled(self, pod: Pod) -> bool:
        """Return whether admission may size or steer `pod` at all."""
        is_skipped = pod.namespace in get_skipped_namespaces(self._settings)
        return not is_skipped and not check_pause(self._view, self._settings, pod)

    def get_admission_vpa(self, pod: Pod) -> VerticalPodAutoscaler | None:
        """Return the VPA object under which admission would size `pod` now."""
        policy = self._get_admission_policy(pod)
        return policy.vpa if policy else None

    def get_canary_key(self, pod: Pod) -> CanaryKey | None:
        """Return the key of the pods with which `pod` shares a canary, or `None` if its policy requires none."""
        return self._canary_guard.get_key(pod, self.get_policy(pod))

    def is_canary_size(self, pod: Pod, sizes: tuple[ContainerResources, ...]) -> bool:
        return self._canary_guard.is_canary_size(pod, self.get_policy(pod), sizes)

    def mutate_pod(
        self, pod: Pod, replaced_pod: Pod | None = None, *, may_be_canary: bool = True, needs_larger_node: bool = False
    ) -> Pod:
        """Return `pod` as admission would size it now.

        The quota that `replaced_pod` uses counts as available. It defaults to the existing pod of the same name.
        With `needs_larger_node`, the size may exceed every existing node.
        """
        policy = self._get_admission_policy(pod)
        if policy is None:
            return pod
        refused_size = self._find_refused_size(pod, policy)
        if refused_size and self._get_watcher_time_s() < refused_size.refused_s + RETRY_AFTER_S:
            return replace(pod, annotations=pod.annotations | refused_size.encode_annotation())
        replaced_pod = replaced_pod or self._view.get_namespace(pod.namespace).pods.get(pod.name)
        return self._mutator.mutate_pod(
            pod, policy, replaced_pod, may_be_canary=may_be_canary, needs_larger_node=needs_larger_node
        )[0]

    def evaluate_resize(
        self, pod: Pod, now_s: float, *, rejected_sizes: tuple[ContainerResources, ...] = ()
    ) -> ResizeDecision:
        """Return the resize that `pod` needs, the refusal that blocks it, or `None` if it needs none.

        `rejected_sizes` is the last in-place resize of `pod` that the API server rejected.
        """
        if pod.is_released:
            return None
        policy = self.get_policy(pod) if pod.is_active else None
        if policy is None:
            return check_implicit_vpa(self._view, self._settings, pod) if pod.is_active else None
        if self._targets.is_recommendation_stale(policy):
            return None
        decision = self._planner.plan_resize(self._build_evaluation(pod, policy, now_s), rejected_sizes)
        refused_size = self._find_refused_size(pod, policy)
        if refused_size and (decision or SIZE_REFUSED in pod.annotations):
            is_oom_fix = isinstance(decision, PlannedResize) and decision.is_urgent and decision.is_in_place
            if not is_oom_fix or refused_size.raised_memory:
                decision = refused_size.build_refusal()
        if decision is not None:
            decision = check_upstream_vpa(self._view, now_s) or decision
        return replace(decision, pod=pod.name) if isinstance(decision, Refusal) else decision

    def compute_next_check_s(self, pod: Pod, now_s: float) -> float | None:
        """Return the next time at which `evaluate_resize` could change its result for `pod` without new input."""
        policy = self.get_policy(pod) if pod.is_active else None
        if policy is None:
            return None
        times_s = [pod.started_s + LONG_LIVED_POD_AGE_S if pod.started_s is not None else None]
        times_s += map(compute_oom_cooldown_end_s, self._targets.get_targets(pod, policy).values())
        times_s += map(compute_start_deadline_s, pod.container_statuses)
        if policy.initial_delay_end_s is not None:  # The delay ends with the first heartbeat after that time.
            times_s.append(max(policy.initial_delay_end_s, now_s + 1))
        if boosted_keys := find_boosted_resources(pod):
            times_s.append(compute_boost_end_s(pod, policy, boosted_keys))
        if pod.resize_status and pod.resize_since_s is not None:
            timeouts_s = (in_place.SLOW_RESIZE_S, in_place.RESIZE_TIMEOUTS_S[pod.resize_status])
            times_s += [pod.resize_since_s + timeout_s for timeout_s in timeouts_s]
        return min((time_s for time_s in times_s if time_s is not None and time_s > now_s), default=None)

    def is_awaiting_recommendation(self, pod: Pod, now_s: float) -> bool:
        """Return whether a first recommendation that may require the eviction of `pod` is imminent."""
        if self._wait_started_s is None:
            self._wait_started_s = now_s
        policy = self.get_policy(pod)
        if policy is None or policy.update_mode != "Recreate":
            return False
        heartbeat = self._view.get_freshness(CLUSTER_SCOPE).heartbeat
        if heartbeat and METRICS_API in heartbeat.absent_apis and not policy.has_external_recommender:
            return False
        elapsed_s = now_s - max(policy.vpa.created_s, self._wait_started_s)
        return elapsed_s < FIRST_RECOMMENDATION_TIMEOUT_S and not self._targets.get_recommendations(pod, policy)

    def check_refused_size(self, pod: Pod) -> Refusal | None:
        """Refuse if a pod of the same workload as `pod` could not be created with the recommended size."""
        policy = self.get_policy(pod)
        refused_size = self._find_refused_size(pod, policy) if policy else None
        return refused_size.build_refusal() if refused_size else None

    def check_replacement(self, victim: Pod, replacement: Pod) -> Refusal | None:
        """Refuse if `replacement` would not be created, or would be OOM-killed where `victim` is not."""
        if refusal := self.check_quota(victim, replacement):
            return refusal
        workload = self._view.get_namespace(victim.namespace).get_admitted_workload_id(victim)
        measurements = self._store.list_container_recommendations(workload, get_daemon_node_type(self._view, victim))
        return check_replacement_memory(victim, replacement, measurements)

    def check_quota(self, victim: Pod, replacement: Pod) -> Refusal | None:
        """Refuse if a ResourceQuota or a LimitRange would reject `replacement`."""
        return check_replacement_quota(self._view, victim, replacement)

    def diagnose_vpa(self, vpa: VerticalPodAutoscaler, now_s: float) -> Refusal | None:
        """Return why the recommendation of `vpa` cannot be applied in full, for its status."""
        if vpa.validation_error or vpa.update_mode == "Off":
            return None
        if is_initial_delay_active(self._view, vpa):
            delay = format_duration(vpa.initial_delay_s)
            return Refusal(
                RefusalCode.INITIAL_DELAY, f"initialDelaySeconds lets no pod be sized until the object is {delay} old"
            )
        namespace = self._view.get_namespace(vpa.namespace)
        pods = namespace.list_workload_pods(vpa.target) if vpa.target else namespace.select_pods(vpa.selector)
        # Pods with the same size and state have the same diagnosis, so one of each is enough.
        samples = {(pod.spec, pod.resize_status, bool(pod.container_statuses)): pod for pod in pods if pod.is_active}
        refusals = filter(None, (self._diagnose_pod(pod, vpa, now_s) for pod in samples.values()))
        return check_upstream_vpa(self._view, now_s) or min(refusals, key=_get_refusal_priority, default=None)

    def _diagnose_pod(self, pod: Pod, vpa: VerticalPodAutoscaler, now_s: float) -> Refusal | None:
        policy = self.get_policy(pod)
        if policy and policy.vpa.name != vpa.name:
            reason = f"the older VerticalPodAutoscaler {policy.vpa.name} governs these pods"
            return Refusal(RefusalCode.OTHER_AUTOSCALER, reason)
        if refusal := check_pause(self._view, self._settings, pod) or self.check_refused_size(pod):
            return replace(refusal, pod="")
        decision = self.evaluate_resize(pod, now_s)
        if isinstance(decision, Refusal) and decision.code not in (RefusalCode.INSUFFICIENT_HISTORY, RefusalCode.JOB):
            return replace(decision, pod="")
        if policy is None or policy.vpa is not vpa:
            workload = self._view.get_namespace(pod.namespace).get_admitted_workload_id(pod)
            policy = build_sizing_policy(self._view, vpa, workload, self._store)
        refusal = self._check_template_fit(pod, policy, is_resize_planned=isinstance(decision, PlannedResize))
        if refusal or decision:
            return refusal
        evaluation = self._build_evaluation(pod, policy, now_s)._replace(allows_deferral=False)
        deferral = evaluation.check_deferral()
        return deferral if deferral and self._planner.plan_resize(evaluation, rejected_sizes=()) else None

    def _check_template_fit(self, pod: Pod, policy: SizingPolicy, *, is_resize_planned: bool) -> Refusal | None:
        """Return what keeps a new replica of `pod` from its targets, except for the caps that `policy` itself sets."""
        targets = self._targets.get_targets(pod, policy)
        constraints = self._constraint_builder.build_constraints(pod, pod)
        has_skipped_target = any(target.skip_reason for target in targets.values())
        # Without a LimitRange or an HPA only capacity limits a size, and a planned resize already fits the capacity.
        if is_resize_planned and not constraints.limit_ranges and not has_skipped_target:
            return None
        fitted = fit_to_targets(self._templates.get_template_spec(pod, policy.workload), targets, constraints)
        policy_codes = (RefusalCode.MAX_ALLOWED, RefusalCode.REQUESTS_ONLY)
        refusals = (refusal for refusal in fitted.refusals.values() if refusal.code not in policy_codes)
        return min(refusals, key=_get_refusal_priority, default=None)

    def _get_admission_policy(self, pod: Pod) -> SizingPolicy | None:
        policy = self.get_policy(pod)
        if policy is None or not self.is_admission_enabled(pod):
            return None
        return None if check_upstream_vpa(self._view, self._get_watcher_time_s()) else policy

    def _get_watcher_time_s(self) -> float:
        """Return the time of the last heartbeat, on which every admission replica and the evictor agree."""
        return self._view.get_freshness(CLUSTER_SCOPE).heartbeat_s

    def _build_evaluation(self, pod: Pod, policy: SizingPolicy, now_s: float) -> ResizeEvaluation:
        targets = self._canary_guard.restrict_targets(
            pod, policy, self._targets.get_targets(pod, policy), replaced_uid=pod.uid, may_be_canary=pod.ready
        )
        template_spec = self._templates.get_template_spec(pod, policy.workload) if targets else pod.spec
        return ResizeEvaluation(pod, get_running_spec(pod), template_spec, policy, targets, now_s)

    def _find_refused_size(self, pod: Pod, policy: SizingPolicy) -> RefusedSize | None:
        namespace = self._view.get_namespace(pod.namespace)
        creation_key = get_creation_key(namespace, pod)
        stored_annotation = self._store.get_baseline(creation_key).refused_size
        if not namespace.size_refused_pods and not stored_annotation:
            return None
        cache_key = (self._view.revision, creation_key, stored_annotation)
        refused_size = self._refused_size_cache.get_or_compute_value(
            cache_key, find_refused_size, namespace, creation_key, stored_annotation
        )
        return refused_size if refused_size and refused_size.matches_vpa(policy.vpa) else None


def _get_refusal_priority(refusal: Refusal) -> tuple[bool, str]:
    """Return a sort key that puts capacity refusals first."""
    return refusal.code not in CAPACITY_REFUSAL_CODES, refusal.reason
