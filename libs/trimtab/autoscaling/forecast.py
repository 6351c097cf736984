"""The size at which a running pod will settle under today's settings, and the size that it could have."""

from typing import NamedTuple

from msgspec.structs import replace

from trimtab.api.annotations import HPA_AWARE, ORIGINAL_SIZES
from trimtab.api.autoscaling import ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.labels import UPDATE_MODE_LABEL
from trimtab.api.objects import FrozenStruct, Pod, PodSpec, WorkloadId
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.records import ContainerResources, Record, WorkloadBaseline
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.canary import CanaryGuard
from trimtab.autoscaling.constraints import ConstraintBuilder, FittedSpec
from trimtab.autoscaling.daemon_sizing import select_node_type_recommendations
from trimtab.autoscaling.deferral import LONG_LIVED_POD_AGE_S
from trimtab.autoscaling.implicit_vpa import describe_vpa
from trimtab.autoscaling.pod_mutation import PodMutator
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.policy import (
    SizingPolicy,
    build_sizing_policy,
    check_upstream_vpa,
    find_reported_vpa,
    is_external_recommender,
)
from trimtab.autoscaling.recommendations import RecommendationStore
from trimtab.autoscaling.resize_planner import PlannedResize
from trimtab.autoscaling.targets import TargetResolver
from trimtab.autoscaling.templates import TemplateResolver
from trimtab.cluster.exemption import check_exemption
from trimtab.cluster.node_autoscalers import check_do_not_disrupt
from trimtab.cluster.pause import check_pause
from trimtab.cluster.pdb import compute_desired_healthy, count_expected_pods
from trimtab.cluster.pod_requests import get_effective_spec
from trimtab.cluster.pod_resources import list_containers_with_pod_level, replace_containers
from trimtab.cluster.sizing_groups import get_daemon_node_type, is_daemon_pod
from trimtab.cluster.surge import can_surge
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings

_MAX_RESIZES = 4  # An OOM fix and the end of a boost each precede the other changes.
_UNKNOWN_NODE = "<unscheduled>"


class SizingBlocker(FrozenStruct, frozen=True):
    """The setting that keeps a pod from the size that it could have."""

    code: str  # A refusal code, or a status code of the console.
    reason: str


class PodForecast(NamedTuple):
    planned_spec: PodSpec
    possible_spec: PodSpec
    blocker: SizingBlocker | None


_NO_MODE = SizingBlocker("no-vpa", f"it has no update mode; set the label {UPDATE_MODE_LABEL} or create a VPA object")
_DRY_RUN = SizingBlocker("dry-run", "Trimtab runs with --dry-run")
_NO_ADMISSION = SizingBlocker(
    RefusalCode.NO_ADMISSION.value,
    "admission is not serving; it needs --webhook-service or --webhook-url, and the API server must reach it",
)


def is_batch_pod(pod: Pod) -> bool:
    return pod.owner is not None and pod.owner.base_kind == "Job"


class _StatusTargetResolver(TargetResolver):
    """Takes the recommendations from the VPA object of the policy, which need not exist in the cluster."""

    def get_recommendations(self, pod: Pod, policy: SizingPolicy) -> tuple[ContainerRecommendation, ...]:
        return policy.vpa.recommendations


class SizeForecaster:
    """Runs the updater's and admission's own code, assuming that each canary and each step under an HPA succeeds."""

    def __init__(self, view: ClusterView, settings: Settings, store: RecommendationStore | None = None) -> None:
        self._view, self.settings, self.store = view, settings, store or RecommendationStore(view)
        self._sizer = PodSizer(view, settings, self.store, assumes_canary_success=True)
        self._templates = TemplateResolver(view, self.store)
        self._targets = TargetResolver(view, self.store, self._templates)
        constraints = ConstraintBuilder(view)
        guard = CanaryGuard(view, settings, self.store, self._templates, assumes_success=True)
        self._mutator = PodMutator(view, self._targets, constraints, guard)
        self._possible_targets = _StatusTargetResolver(view, self.store, self._templates)
        self._possible_mutator = PodMutator(view, self._possible_targets, constraints, guard)

    def on_record(self, record: Record) -> WorkloadId | None:
        """Apply `record`, and return the workload whose recommendation or baseline it changed."""
        body = record.body
        if (
            isinstance(body, WorkloadBaseline)
            and (sizing := body.hpa_sizing)
            and sizing.phase in ("stepping", "waiting")
        ):
            final_sizing = replace(sizing, requests=sizing.plan.requests) if sizing.plan else sizing
            record = replace(record, body=replace(body, hpa_sizing=final_sizing))
        return self.store.on_record(record)

    def get_original_spec(self, pod: Pod, workload: WorkloadId) -> PodSpec:
        """Return the spec that `pod` would have without Trimtab. Without a policy, another writer changed it."""
        if ORIGINAL_SIZES not in pod.annotations and self._sizer.get_policy(pod) is None:
            return get_effective_spec(pod)
        return self._templates.get_template_spec(pod, workload)

    def forecast_pod(
        self, pod: Pod, workload: WorkloadId, original_spec: PodSpec, now_s: float, *, is_admission_live: bool
    ) -> PodForecast | None:
        """Return the forecast for `pod`, or `None` if it has no recommendation."""
        vpa = find_reported_vpa(self._view, self.settings, workload, pod)
        if not (recommendations := self._find_recommendations(pod, workload, vpa, original_spec)):
            return None
        new_pod = replace(pod, spec=original_spec, annotations={}, node=pod.node if is_daemon_pod(pod) else "")
        planned_spec, policy, refusal = get_effective_spec(pod), self._sizer.get_policy(pod), None
        if (blocker := self._check_settings(pod, vpa, policy, now_s)) is None and policy:
            if is_batch_pod(pod) and is_admission_live and self._sizer.is_admission_enabled(pod):
                planned_spec = self._mutator.mutate_pod(new_pod, policy, pod)[1].spec
            elif policy.update_mode == "Initial":
                reason = f"{describe_vpa(policy.vpa)} sets mode Initial, which sizes only new pods"
                blocker = SizingBlocker("mode-initial", reason) if is_admission_live else _NO_ADMISSION
            else:
                planned_spec, refusal = self._simulate_resizes(pod, new_pod, policy, now_s, is_admission_live)
            if blocker is None and (refusal := refusal or _check_history(recommendations)) is None:
                return PodForecast(planned_spec, planned_spec, None)
        possible = self._fit_possible_spec(pod, new_pod, workload, vpa, recommendations)
        if refusal:
            if refusal.code == RefusalCode.HPA or any(refusal.code == own.code for own in possible.refusals.values()):
                refusal = _check_history(recommendations)  # No update mode would lift the other refusal.
            if refusal is None:
                return PodForecast(planned_spec, planned_spec, None)
            blocker = SizingBlocker(refusal.code.value, refusal.reason)
        return PodForecast(planned_spec, possible.spec, blocker)

    def _find_recommendations(
        self, pod: Pod, workload: WorkloadId, vpa: VerticalPodAutoscaler | None, original_spec: PodSpec
    ) -> tuple[ContainerRecommendation, ...]:
        if vpa and is_external_recommender(vpa.recommender):
            return vpa.recommendations
        recommendation = (vpa and self.store.get_recommendation(vpa)) or self.store.find_recommendation(workload)
        if recommendation and recommendation.by_node_type:
            node_type = get_daemon_node_type(self._view, pod)
            return select_node_type_recommendations(recommendation, node_type, original_spec)
        return recommendation.get_containers(workload) if recommendation else ()

    def _check_settings(
        self, pod: Pod, vpa: VerticalPodAutoscaler | None, policy: SizingPolicy | None, now_s: float
    ) -> SizingBlocker | None:
        """Return what keeps Trimtab from sizing any pod like `pod`."""
        if vpa is None:
            return _NO_MODE
        if vpa.validation_error:
            return SizingBlocker("invalid-vpa", f"{describe_vpa(vpa)} is invalid: {vpa.validation_error}")
        if policy is None or policy.update_mode == "Off":
            return SizingBlocker("mode-off", f"{describe_vpa(vpa)} sets mode Off")
        if self.settings.dry_run:
            return _DRY_RUN
        if refusal := check_pause(self._view, self.settings, pod) or check_upstream_vpa(self._view, now_s):
            return SizingBlocker(refusal.code.value, refusal.reason)
        if policy.initial_delay_end_s is not None:
            return SizingBlocker(RefusalCode.INITIAL_DELAY.value, f"{describe_vpa(vpa)} sets initialDelaySeconds")
        if not self._targets.get_recommendations(pod, policy) or self._targets.is_recommendation_stale(policy):
            return SizingBlocker("no-advice", f"the recommender has yet to apply {describe_vpa(vpa)}")
        return None

    def _simulate_resizes(
        self, pod: Pod, new_pod: Pod, policy: SizingPolicy, now_s: float, is_admission_live: bool
    ) -> tuple[PodSpec, Refusal | None]:
        """Return the spec of `pod` after all its resizes, including deferred ones, and what blocks a further one."""
        pod = replace(pod, phase="Running", ready=True, node=pod.node or _UNKNOWN_NODE, is_released=False)
        pod = replace(pod, started_s=pod.started_s or 0.0, ready_since_s=pod.ready_since_s or 0.0)
        for _ in range(_MAX_RESIZES):
            decision = self._sizer.evaluate_resize(pod, now_s + LONG_LIVED_POD_AGE_S)
            if not isinstance(decision, PlannedResize):
                is_in_progress = (
                    decision and decision.code == RefusalCode.RESIZE_PENDING and pod.resize_status != "Infeasible"
                )
                return (pod.spec, None) if is_in_progress else (get_effective_spec(pod), decision)
            if refusal := self._check_protections(pod, decision, now_s, is_admission_live):
                return get_effective_spec(pod), refusal
            if not decision.is_in_place:
                return self._mutator.mutate_pod(new_pod, policy, pod)[1].spec, None
            spec = _apply_sizes(pod.spec, decision.sizes)
            pod = replace(pod, spec=spec, container_statuses=(), resize_status="", resize_since_s=None)
        return pod.spec, None

    def _check_protections(
        self, pod: Pod, resize: PlannedResize, now_s: float, is_admission_live: bool
    ) -> Refusal | None:
        """Apply those of the gate's refusals that do not end with time."""
        if refusal := check_exemption(self._view, pod):
            return refusal
        if resize.is_in_place and not resize.restarts_container:
            return None
        if not resize.is_in_place and not is_admission_live:
            return Refusal(RefusalCode.NO_ADMISSION, _NO_ADMISSION.reason)
        if refusal := check_do_not_disrupt(self._view, pod, now_s):
            return refusal
        if can_surge(self._view, self.settings, pod):
            return None
        for pdb in self._view.get_namespace(pod.namespace).find_selecting_objects(PodDisruptionBudget, pod.labels):
            expected_count = count_expected_pods(self._view, pdb)
            if compute_desired_healthy(pdb, expected_count) >= expected_count:
                return Refusal(RefusalCode.PDB, f"PodDisruptionBudget {pdb.name} never allows a disruption")
        return None

    def _fit_possible_spec(
        self,
        pod: Pod,
        new_pod: Pod,
        workload: WorkloadId,
        vpa: VerticalPodAutoscaler | None,
        recommendations: tuple[ContainerRecommendation, ...],
    ) -> FittedSpec:
        """Size `new_pod` as admission would under an update mode and the resource policy of `vpa`, with enough data."""
        possible_vpa = VerticalPodAutoscaler(
            name=vpa.name if vpa else "",
            namespace=workload.namespace,
            uid=vpa.uid if vpa else "",
            annotations={HPA_AWARE: "true"},
            container_policies=vpa.container_policies if vpa else (),
            recommendations=tuple(
                container if container.can_scale_down else replace(container, can_scale_down=True)
                for container in recommendations
            ),
        )
        policy = build_sizing_policy(self._view, possible_vpa, workload, self.store)
        policy = policy._replace(algorithm=policy.algorithm or self.settings.algorithm, has_startup_boost=False)
        return self._possible_mutator.mutate_pod(new_pod, policy, pod)[1]


def _check_history(recommendations: tuple[ContainerRecommendation, ...]) -> Refusal | None:
    """Refuse on an early estimate: it lowers no request, and its wide bounds can also postpone an increase."""
    if all(container.can_scale_down for container in recommendations):
        return None
    return Refusal(RefusalCode.INSUFFICIENT_HISTORY, "too little usage history to apply its early estimate yet")


def _apply_sizes(spec: PodSpec, sizes: tuple[ContainerResources, ...]) -> PodSpec:
    by_container = {size.container: size for size in sizes}
    containers = (
        replace(container, requests=size.requests, limits=size.limits)
        if (size := by_container.get(container.name))
        else container
        for container in list_containers_with_pod_level(spec)
    )
    return replace_containers(spec, containers)
