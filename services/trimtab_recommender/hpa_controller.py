"""Keeps the `HpaSizing` of each workload that is sized under its HPA, from the view and the demand history."""

import zlib
from collections.abc import Collection, Iterable
from itertools import islice

import numpy as np
from msgspec.structs import replace

from trimtab.api.autoscaling import ContainerRecommendation, HorizontalPodAutoscaler
from trimtab.api.hpa import HpaPlan, HpaSizing
from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import Recommendation, WorkloadBaseline
from trimtab.api.refusals import Refusal
from trimtab.autoscaling.hpa.stepping import HpaObservation, advance_sizing, get_request_array
from trimtab.autoscaling.hpa.workload import build_live_workload, compute_pod_overhead
from trimtab.autoscaling.policy import SizingPolicy, build_sizing_policy, list_served_vpas
from trimtab.autoscaling.resize_planner import IN_PLACE_MODES
from trimtab.cluster.pod_resources import iter_long_running_containers
from trimtab.cluster.rollouts import check_rollout
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab.sizing.algorithm import CPU
from trimtab.sizing.hpa.demand import BUCKET_S
from trimtab.sizing.hpa.planner import HpaWorkload, compute_plan, has_enough_history
from trimtab.sizing.model import SizingModel
from trimtab.sizing.table import FloatArray
from trimtab.units import HOUR_S
from trimtab_recommender.history_keys import format_workload_key

_BUCKETS_PER_PLAN = HOUR_S // BUCKET_S
_PLANS_PER_ALTERNATIVE = 24  # The search for one costs three more plans.
_MAX_PLANS_PER_CYCLE = 10  # Each takes about 5 ms, and the admission webhook may share this event loop.
_MIN_SAVING_IN_PLACE, _MIN_SAVING_BY_EVICTION = 0.05, 0.2
_MAX_SAMPLE_AGE_S = 300
_MIN_MEASURED_POD_FRACTION = 0.9


class HpaController:
    def __init__(self, view: ClusterView, settings: Settings) -> None:
        self._view, self._settings = view, settings
        self._plan_keys: dict[WorkloadId, int] = {}  # A hash of the inputs of each workload's plan.
        self._remaining_plan_count = 0
        self.deferred_workloads: dict[WorkloadId, None] = {}

    def begin_cycle(self) -> list[WorkloadId]:
        """Return the next workloads whose plans an earlier cycle deferred. Pass them to `compute_sizing` first."""
        self._remaining_plan_count = _MAX_PLANS_PER_CYCLE
        workloads = list(islice(self.deferred_workloads, _MAX_PLANS_PER_CYCLE))
        for workload in workloads:
            del self.deferred_workloads[workload]
        return workloads

    def invalidate_plans(self, workloads: Iterable[WorkloadId]) -> None:
        for workload in workloads:
            self._plan_keys.pop(workload, None)

    def prune_plans(self, retained_workloads: Collection[WorkloadId]) -> None:
        self.invalidate_plans([workload for workload in self._plan_keys if workload not in retained_workloads])

    def compute_sizing(
        self, model: SizingModel, baseline: WorkloadBaseline, recommendations: Iterable[Recommendation], now_s: float
    ) -> HpaSizing | None:
        """Return the next `hpa_sizing` of `baseline`. `recommendations` are the published ones of its workload."""
        workload_id, sizing = baseline.workload, baseline.hpa_sizing or HpaSizing()
        namespace = self._view.get_namespace(workload_id.namespace)
        hpas = namespace.find_hpas(workload_id)
        scaling = next((hpa.scaling for hpa in hpas if hpa.scaling), None)
        if scaling is None and (hpas or not baseline.hpas):
            return None
        vpas = list_served_vpas(self._view, self._settings, workload_id)
        policy = build_sizing_policy(self._view, vpas[0], workload_id) if vpas else None
        if policy is None or not policy.is_hpa_aware:
            return None
        pods = [pod for pod in namespace.list_workload_pods(workload_id) if pod.is_active]
        if scaling is None or not pods:  # KEDA deletes its HPA while paused, and scales an idle workload to zero.
            return baseline.hpa_sizing
        if len(hpas) > 1:
            return HpaSizing(detail=f"{len(hpas)} HPAs target the workload, so that none of them scales it")
        series = model.workloads.get(format_workload_key(workload_id), {})
        pod = max(pods, key=lambda pod: (pod.created_s, pod.name))
        workload = build_live_workload(
            namespace,
            policy,
            baseline,
            scaling,
            pod,
            lambda container: model.demand.get_pod_peak(series[container]) if container in series else 0,
        )
        if isinstance(workload, Refusal):
            return HpaSizing(detail=workload.reason)
        plan = self._get_or_compute_plan(model, policy, workload, pod, sizing.plan)
        if policy.update_mode == "Off":
            return HpaSizing(detail="the update mode is Off", plan=plan)
        usage, measured_count = _sum_usage(model, workload_id, workload, pods, now_s)
        block_reason = ""
        if refusal := check_rollout(self._view, workload_id):
            block_reason = refusal.reason
        elif measured_count < len(pods) * _MIN_MEASURED_POD_FRACTION:
            block_reason = "some of its pods are not Ready or have no recent sample"
        elif _is_throttled(recommendations, workload_id, workload):
            block_reason = "throttling at a CPU limit hides its demand"
        elif plan and (plan.scaling, tuple(plan.requests)) != (scaling, workload.containers):
            block_reason = "its HPA or its containers have just changed"
        totals = [model.demand.get_recent_total(series[name]) if name in series else 0 for name in workload.containers]
        replicas = self._get_replicas(hpas[0], pods)
        observation = HpaObservation(workload, pods, replicas, usage, np.maximum(usage, totals), block_reason)
        return advance_sizing(replace(sizing, plan=plan), observation, now_s)

    def _get_replicas(self, hpa: HorizontalPodAutoscaler, pods: list[Pod]) -> int:
        target = self._view.get_workload(hpa.target)
        return (target.replicas if target else None) or len(pods)

    def _get_or_compute_plan(
        self, model: SizingModel, policy: SizingPolicy, workload: HpaWorkload, pod: Pod, plan: HpaPlan | None
    ) -> HpaPlan | None:
        """Return `plan`, or a new one every hour of history and when the HPA or a bound has changed."""
        workload_key = format_workload_key(policy.workload)
        series_by_container = model.workloads.get(workload_key, {})
        if not all(name in series_by_container for name in workload.containers):
            return None
        series = [series_by_container[name] for name in workload.containers]
        end_bucket = max(map(model.demand.get_latest_bucket, series))  # The latest one is incomplete.
        # The checksum spreads the workloads over the hour.
        period = (end_bucket + zlib.crc32(workload_key.encode())) // _BUCKETS_PER_PLAN if plan else end_bucket
        bounds = np.concatenate((workload.original_requests, workload.min_requests, workload.max_requests))
        key = hash((period, policy.update_mode, workload.scaling, workload.containers, bounds.tobytes()))
        if self._plan_keys.get(policy.workload) == key:
            return plan
        if not self._remaining_plan_count:
            self.deferred_workloads[policy.workload] = None
            return plan
        self._plan_keys[policy.workload] = key
        demands = [demand for index in series if (demand := model.demand.get_demand(index, end_bucket))]
        if len(demands) < len(series) or not has_enough_history(demands):
            return None
        self._remaining_plan_count -= 1
        containers = list(iter_long_running_containers(pod.spec))
        is_in_place = policy.update_mode in IN_PLACE_MODES and not any(
            "cpu" in container.restart_on_resize for container in containers
        )
        previous_plan = plan if plan and plan.scaling == workload.scaling and period % _PLANS_PER_ALTERNATIVE else None
        new_plan = compute_plan(
            workload,
            demands,
            compute_pod_overhead(workload, containers),
            incumbent=get_request_array(workload, plan.requests if plan else {}),
            min_saving=_MIN_SAVING_IN_PLACE if is_in_place else _MIN_SAVING_BY_EVICTION,
            finds_alternative=previous_plan is None,
        )
        return replace(new_plan, alternative=previous_plan.alternative) if previous_plan else new_plan


def apply_hpa_sizing(recommendation: Recommendation, sizing: HpaSizing | None) -> Recommendation:
    """Replace the CPU targets of `recommendation` with those of `sizing`, so that its readers show what pods get."""
    requests = sizing and (sizing.requests or (sizing.plan and sizing.plan.requests))
    if not requests or recommendation.by_workload is not None:
        return recommendation

    def replace_cpu(container: ContainerRecommendation) -> ContainerRecommendation:
        if container.container not in requests or container.target.cpu_millicores is None:
            return container
        return container.pin_cpu(requests[container.container])

    return replace(recommendation, containers=tuple(map(replace_cpu, recommendation.containers)))


def _sum_usage(
    model: SizingModel, workload_id: WorkloadId, workload: HpaWorkload, pods: list[Pod], now_s: float
) -> tuple[FloatArray, int]:
    """Return each container's usage over the Ready `pods` that have a recent sample, and the number of those pods.

    A pod that became Ready after a sibling's sample is omitted, since that sample still includes its share of the load.
    """
    workload_key, get_index = format_workload_key(workload_id), model.instances.index_by_key.get
    pods = [pod for pod in pods if pod.ready]
    indexes = np.array(
        [get_index((workload_key, pod.name, name), -1) for pod in pods for name in workload.containers], np.int64
    ).reshape(-1, len(workload.containers))
    sample_times_s = np.full(len(pods), -np.inf)
    has_sample = (indexes >= 0).all(axis=1)
    sample_times_s[has_sample] = model.instance_metadata["cpu_s"][indexes[has_sample]].min(axis=1)
    is_recent = sample_times_s >= now_s - _MAX_SAMPLE_AGE_S
    ready_times_s = np.array([pod.ready_since_s or 0 for pod in pods])
    indexes = indexes[is_recent & (ready_times_s < sample_times_s[is_recent].min(initial=np.inf))]
    return model.instance_metadata["used"][indexes, CPU].sum(axis=0), len(indexes)


def _is_throttled(recommendations: Iterable[Recommendation], workload_id: WorkloadId, workload: HpaWorkload) -> bool:
    return any(
        container.throttled_millicores and container.container in workload.containers
        for recommendation in recommendations
        for container in recommendation.get_containers(workload_id)
    )
