"""A workload's requests: without Trimtab, now, after the planned changes, and after all possible ones.

Every amount is a sum of pod requests as the scheduler computes them, so with init containers and overhead.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from trimtab.api.hpa import HpaPlan
from trimtab.api.objects import Pod, PodSpec, ResourceName, WorkloadId
from trimtab.autoscaling.forecast import PodForecast, SizeForecaster, SizingBlocker
from trimtab.cluster.pod_requests import compute_pod_requests, get_effective_spec
from trimtab.cluster.pod_resources import get_spec_sizes
from trimtab.cluster.sizing_groups import get_daemon_node_type, is_daemon_pod
from trimtab.cluster.view import ClusterView


class RequestAmounts(Struct, frozen=True, gc=False):
    cpu_millicores: int = 0
    memory_bytes: int = 0

    def get_amount(self, resource: ResourceName) -> int:
        return self.cpu_millicores if resource == "cpu" else self.memory_bytes


class WorkloadRequests(Struct, frozen=True, gc=False):
    original: RequestAmounts
    current: RequestAmounts
    planned: RequestAmounts
    possible: RequestAmounts
    mean_pod_count: float  # Below the current count for pods that run to completion.
    has_recommendation: bool
    blocker: SizingBlocker | None  # Set if `planned` differs from `possible`; that of the most pods.


class PodGroup(NamedTuple):
    """Replicas that have the same sizes and get the same recommendation."""

    pod: Pod
    pod_count: float
    current_spec: PodSpec
    original_spec: PodSpec


def group_pods(
    view: ClusterView, forecaster: SizeForecaster, workload: WorkloadId, pods: Iterable[Pod], weight: float = 1.0
) -> list[PodGroup]:
    """Group the `pods` of `workload`, each of which counts as `weight` pods."""
    groups: dict[object, list[Pod]] = {}
    for pod in pods:
        spec = get_effective_spec(pod)
        # The spec of a DaemonSet's pod names its node, so no two are equal.
        size_key = (spec.containers, spec.pod_requests, get_daemon_node_type(view, pod)) if is_daemon_pod(pod) else spec
        groups.setdefault((size_key, pod.owner, *pod.annotations.items()), []).append(pod)
    return [
        PodGroup(pod, weight * len(members), get_effective_spec(pod), forecaster.get_original_spec(pod, workload))
        for members in groups.values()
        for pod in members[:1]
    ]


def is_sized(group: PodGroup) -> bool:
    """Return whether Trimtab has changed a request or a limit of the pods in `group`."""
    if group.original_spec is group.current_spec:
        return False
    return get_spec_sizes(group.original_spec) != get_spec_sizes(group.current_spec)


def compute_past_requests(
    forecaster: SizeForecaster, workload: WorkloadId, groups: Sequence[PodGroup]
) -> tuple[RequestAmounts, RequestAmounts]:
    """Return the original and the current requests of `groups`."""
    plan = _get_hpa_plan(forecaster, workload)
    return (
        _sum_requests(groups, [group.original_spec for group in groups], plan),
        _sum_requests(groups, [group.current_spec for group in groups], None),
    )


def compute_workload_requests(
    forecaster: SizeForecaster,
    workload: WorkloadId,
    groups: Sequence[PodGroup],
    now_s: float,
    *,
    is_admission_live: bool,
) -> WorkloadRequests:
    forecasts, has_recommendation = [], False
    blocked_counts: dict[SizingBlocker, float] = {}
    for pod, pod_count, current_spec, original_spec in groups:
        forecast = forecaster.forecast_pod(pod, workload, original_spec, now_s, is_admission_live=is_admission_live)
        has_recommendation |= forecast is not None
        forecasts.append(forecast or PodForecast(current_spec, current_spec, None))
        if forecast and forecast.blocker:
            blocked_counts[forecast.blocker] = blocked_counts.get(forecast.blocker, 0) + pod_count
    plan = _get_hpa_plan(forecaster, workload)
    planned = _sum_requests(groups, [forecast.planned_spec for forecast in forecasts], plan)
    possible = _sum_requests(groups, [forecast.possible_spec for forecast in forecasts], plan)
    return WorkloadRequests(
        *compute_past_requests(forecaster, workload, groups),
        planned,
        possible,
        mean_pod_count=sum(group.pod_count for group in groups),
        has_recommendation=has_recommendation,
        blocker=max(blocked_counts, key=blocked_counts.__getitem__) if planned != possible else None,
    )


def sum_amounts(amounts: Iterable[RequestAmounts]) -> RequestAmounts:
    cpu_millicores = memory_bytes = 0
    for amount in amounts:
        cpu_millicores += amount.cpu_millicores
        memory_bytes += amount.memory_bytes
    return RequestAmounts(cpu_millicores, memory_bytes)


def _get_hpa_plan(forecaster: SizeForecaster, workload: WorkloadId) -> HpaPlan | None:
    sizing = forecaster.store.get_baseline(workload).hpa_sizing
    return sizing.plan if sizing else None


def _sum_requests(groups: Sequence[PodGroup], specs: Sequence[PodSpec], plan: HpaPlan | None) -> RequestAmounts:
    """Sum the requests if each of `groups` had its entry in `specs`, and the HPA of `plan` had reacted to that."""
    scale = _compute_replica_ratio(groups, specs, plan) if plan and groups else 1.0
    cpu_millicores = memory_bytes = 0.0
    for group, spec in zip(groups, specs, strict=True):
        requested = compute_pod_requests(spec).requested
        cpu_millicores += group.pod_count * requested.get("cpu", 0)
        memory_bytes += group.pod_count * requested.get("memory", 0)
    return RequestAmounts(round(scale * cpu_millicores), round(scale * memory_bytes))


def _compute_replica_ratio(groups: Sequence[PodGroup], specs: Sequence[PodSpec], plan: HpaPlan) -> float:
    """Return the factor by which the HPA changes the replica count if the pods get `specs`.

    `plan` has the mean counts for the original and the planned request. Between those, the count is linear in the
    inverse of the request.
    """
    pod_count = sum(group.pod_count for group in groups)

    def compute_mean_request(group_specs: Iterable[PodSpec]) -> float:
        total = sum(
            group.pod_count * (container.requests.cpu_millicores or 0)
            for group, spec in zip(groups, group_specs, strict=True)
            for container in spec.containers
            if container.name in plan.requests
        )
        return total / pod_count

    original = compute_mean_request(group.original_spec for group in groups)
    current, new = compute_mean_request(group.current_spec for group in groups), compute_mean_request(specs)
    planned, original_count = sum(plan.requests.values()), plan.original_mean_replicas
    if not (original and current and new and planned and original_count) or current == new or planned == original:
        return 1.0

    def clamp_count(count: float) -> float:
        return min(max(count, plan.scaling.min_replicas, 1), plan.scaling.max_replicas)

    def estimate_count(request: float) -> float:
        fraction = (1 / request - 1 / original) / (1 / planned - 1 / original)
        return clamp_count(original_count + fraction * (plan.mean_replicas - original_count))

    return clamp_count(pod_count * estimate_count(new) / estimate_count(current)) / pod_count
