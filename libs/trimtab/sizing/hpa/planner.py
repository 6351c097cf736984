"""Chooses the CPU requests with the lowest cost of CPU and memory together, by simulating the HPA."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trimtab.api.hpa import CpuRequests, HpaAlternative, HpaPlan, HpaScaling
from trimtab.sizing.hpa.demand import BUCKET_S, ContainerDemand
from trimtab.sizing.hpa.simulation import compute_loads, simulate_replicas
from trimtab.sizing.model import MAX_COVERED_GAP_S, MIN_HISTORY_S
from trimtab.sizing.table import BoolArray, FloatArray
from trimtab.units import GIB

DEFAULT_CORES_PER_GIB = 0.004 / 0.03  # The ratio of typical cloud prices.
_MIN_CONTAINER_MILLICORES = 10
_MIN_POD_MILLICORES = 15  # A smaller request saves almost nothing, and a few millicores of new load would scale it.
_POD_REQUEST_GRID = _MIN_POD_MILLICORES * 1.04 ** np.arange(250)
_MAX_CANDIDATES = 64
# Idle pods must be further below the target than the HPA's tolerance, or it would never remove one.
_IDLE_HEADROOM = 1.15
# A saturated pod must be above the target by more than the tolerance, or the HPA would never add one.
_SATURATION_HEADROOM = 1.2
_SINGLE_THREAD_MILLICORES = 1000
_SHORTFALL_WEIGHT = 2  # Each 1% of the time in which demand exceeds the total request counts as 2% of the cost.
_COST_TOLERANCE = 0.02  # Of the requests that are this close to the lowest cost, the largest is the safest.
_MIN_ALTERNATIVE_SAVING = 0.1
_MAX_SUGGESTED_PERCENT = 80
_MIN_SUGGESTED_REPLICAS = 2


class HpaWorkload(NamedTuple):
    """An HPA and the containers that its CPU metrics include. Arrays have millicores per pod, for each container."""

    scaling: HpaScaling
    containers: tuple[str, ...]
    original_requests: FloatArray  # NaN if unknown.
    min_requests: FloatArray
    max_requests: FloatArray  # Equal to `min_requests` for a container that is not sized.
    pod_peaks: FloatArray

    def compute_loads(self, usage: FloatArray, requests: FloatArray) -> FloatArray:
        """Return the fractional replica count that the total `usage` needs with each row of `requests`."""
        return np.asarray(compute_loads(self.scaling, self.containers, usage[None], np.atleast_2d(requests))[0])

    def can_scale_out(self, requests: FloatArray) -> BoolArray:
        """Return, for each row of `requests`, whether a pod is known to be able to exceed the HPA's target."""
        peaks = np.maximum(self.pod_peaks, 1)
        saturated_usage = peaks * max(1, _SINGLE_THREAD_MILLICORES / peaks.sum())
        loads = self.compute_loads(saturated_usage, requests)
        return np.asarray((loads >= _SATURATION_HEADROOM) | (requests.sum(axis=1) <= self.original_requests.sum()))

    def to_requests(self, amounts: FloatArray) -> CpuRequests:
        return dict(zip(self.containers, map(round, amounts.tolist()), strict=True))


class PodOverhead(NamedTuple):
    """What each replica requests besides the CPU that the HPA measures."""

    cpu_millicores: float
    memory_bytes: float
    cores_per_gib: float = DEFAULT_CORES_PER_GIB

    @property
    def cost_millicores(self) -> float:
        return self.cpu_millicores + self.memory_bytes / GIB * self.cores_per_gib * 1000


class _SimulatedRequests(NamedTuple):
    requests: FloatArray
    cost: float
    mean_replicas: float
    limited_by: str


def has_enough_history(demands: Sequence[ContainerDemand]) -> bool:
    """Return whether the buckets that all `demands` have cover a daily cycle."""
    buckets = np.flatnonzero(~np.isnan(sum(demand.totals for demand in demands)))
    return bool(np.minimum(np.diff(buckets) * BUCKET_S, MAX_COVERED_GAP_S).sum() >= MIN_HISTORY_S - BUCKET_S)


def compute_plan(
    workload: HpaWorkload,
    demands: Sequence[ContainerDemand],
    overhead: PodOverhead,
    incumbent: FloatArray | None = None,
    min_saving: float = 0.0,
    *,
    finds_alternative: bool = True,
) -> HpaPlan:
    """Return the plan for `demands`, which must pass `has_enough_history`.

    The `incumbent` requests are kept if they are safe, and a change would save less than the fraction `min_saving`.
    """
    planner, scaling = _Planner(workload, demands, overhead), workload.scaling
    choice = planner.choose_requests(incumbent, min_saving)
    plan = HpaPlan(
        scaling,
        workload.to_requests(choice.requests),
        round(float(choice.mean_replicas), 2),
        peak_millicores=round(planner.peaks.sum()),
        capacity_millicores=round(choice.requests.sum()) * scaling.max_replicas,
        limited_by=choice.limited_by,
        alternative=_find_alternative(workload, demands, overhead, choice.cost) if finds_alternative else None,
    )
    if np.isnan(workload.original_requests).any():
        return plan
    return replace(
        plan,
        original_capacity_millicores=round(workload.original_requests.sum()) * scaling.max_replicas,
        original_mean_replicas=round(float(planner.simulate_requests(workload.original_requests[None])[1][0]), 2),
    )


class _Planner:
    def __init__(self, workload: HpaWorkload, demands: Sequence[ContainerDemand], overhead: PodOverhead) -> None:
        self._workload, self._overhead = workload, overhead
        totals = np.column_stack([demand.totals for demand in demands])
        self._totals = totals[~np.isnan(totals).any(axis=1)]
        self.peaks = np.array([demand.peak for demand in demands])
        scaling, pod_count = workload.scaling, min(demand.min_pod_count for demand in demands)
        # A source that reports fewer pods than `minReplicas` has summed them.
        self._idle = np.array([demand.pod_idle for demand in demands]) * min(
            1, pod_count / max(scaling.min_replicas, 1)
        )
        self._startups = np.fmin([demand.pod_startup for demand in demands], workload.original_requests)
        self._simulated_scaling = scaling
        if scaling.has_other_metrics:  # They may be what kept the replica count above `minReplicas`.
            min_replicas = min(max(scaling.min_replicas, round(pod_count)), scaling.max_replicas)
            self._simulated_scaling = replace(scaling, min_replicas=min_replicas)

    def choose_requests(self, incumbent: FloatArray | None = None, min_saving: float = 0.0) -> _SimulatedRequests:
        workload, grid = self._workload, self._build_grid()
        fits_peak, fits_idle = self._check_requests(grid)
        if not (fits_peak & fits_idle).any():
            costs, mean_replicas = self.simulate_requests(grid[-1:])
            return _SimulatedRequests(grid[-1], costs[0], mean_replicas[0], "maximum")
        first_index = int((fits_peak & fits_idle).argmax())
        candidates = grid[first_index : first_index + _MAX_CANDIDATES]
        is_allowed = workload.can_scale_out(candidates)
        if workload.scaling.has_other_metrics:  # Larger pods may then not be fewer.
            is_allowed &= ~(candidates.sum(axis=1) > workload.original_requests.sum())
        candidates = candidates[: max(1, int(is_allowed.sum()))]
        costs, mean_replicas = self.simulate_requests(candidates)
        index = int(np.flatnonzero(costs <= costs.min() * (1 + _COST_TOLERANCE))[-1])
        if incumbent is not None and self._is_safe(incumbent):
            (incumbent_cost,), (incumbent_replicas,) = self.simulate_requests(incumbent[None])
            if costs[index] >= incumbent_cost * (1 - min_saving):
                return _SimulatedRequests(incumbent, incumbent_cost, incumbent_replicas, "")
        limited_by = ""
        if costs.argmin() == 0 and first_index:
            limited_by = "idle" if fits_peak[first_index - 1] else "peak"
        elif (self._startups >= candidates[index]).any():
            limited_by = "startup"
        return _SimulatedRequests(candidates[index], costs[index], mean_replicas[index], limited_by)

    def simulate_requests(self, requests: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the cost in millicores and the mean replica count for each row of `requests`."""
        scaling, pod_requests = self._simulated_scaling, requests.sum(axis=1)
        replicas = simulate_replicas(scaling, compute_loads(scaling, self._workload.containers, self._totals, requests))
        shortfalls = (self._totals.sum(axis=1)[:, None] > replicas * pod_requests).mean(axis=0)
        mean_replicas = replicas.mean(axis=0)
        costs = mean_replicas * (pod_requests + self._overhead.cost_millicores)
        return costs * (1 + _SHORTFALL_WEIGHT * shortfalls), mean_replicas

    def _build_grid(self) -> FloatArray:
        """Return distinct requests in ascending order, in which each container is equally far from its target."""
        workload = self._workload
        percents = [workload.scaling.get_target_percent(name) or 100 for name in workload.containers]
        weights = np.maximum(self._totals.mean(axis=0), 1e-3) / percents
        grid = np.ceil(np.outer(_POD_REQUEST_GRID, weights / weights.sum()))
        grid = np.minimum(np.maximum(grid, self._get_min_requests()), workload.max_requests)
        return np.asarray(grid[np.diff(grid.sum(axis=1), prepend=-1) > 0])

    def _get_min_requests(self) -> FloatArray:
        workload = self._workload
        floors = np.fmin(np.maximum(self._idle, _MIN_CONTAINER_MILLICORES), workload.original_requests)
        return np.asarray(np.ceil(np.maximum.reduce([floors, self._startups, workload.min_requests])))

    def _check_requests(self, requests: FloatArray) -> tuple[BoolArray, BoolArray]:
        """Return, for each row of `requests`, whether the peak fits, and whether idle pods are below the target."""
        workload = self._workload
        # Above `minReplicas`, the lowest usage per pod follows the request, so it must not raise the request in turn.
        max_idle_load = np.fmax(1 / _IDLE_HEADROOM, workload.compute_loads(self._idle, workload.original_requests))
        return (
            workload.compute_loads(self.peaks, requests) <= workload.scaling.peak_replicas,
            workload.compute_loads(self._idle, requests) <= max_idle_load,
        )

    def _is_safe(self, requests: FloatArray) -> bool:
        max_requests = self._workload.max_requests
        is_in_bounds = (requests >= np.minimum(self._get_min_requests(), max_requests)) & (requests <= max_requests)
        return bool(is_in_bounds.all() and np.all(self._check_requests(requests[None])))


def _find_alternative(
    workload: HpaWorkload, demands: Sequence[ContainerDemand], overhead: PodOverhead, cost: float
) -> HpaAlternative | None:
    """Return the cheapest change to the HPA. Each changed field must save `_MIN_ALTERNATIVE_SAVING`."""
    alternative, best_cost = None, cost
    for scaling in _iter_alternative_scalings(workload.scaling):
        choice = _Planner(workload._replace(scaling=scaling), demands, overhead).choose_requests()
        if choice.cost <= best_cost * (1 - _MIN_ALTERNATIVE_SAVING) and choice.limited_by != "maximum":
            best_cost, saving_percent = choice.cost, round(100 * (1 - choice.cost / cost))
            alternative = HpaAlternative(scaling, workload.to_requests(choice.requests), saving_percent)
    return alternative


def _iter_alternative_scalings(scaling: HpaScaling) -> Iterator[HpaScaling]:
    if scaling.has_other_metrics:
        return
    cpu_targets = tuple((name, max(percent, _MAX_SUGGESTED_PERCENT)) for name, percent in scaling.cpu_targets)
    min_replicas = min(scaling.min_replicas, _MIN_SUGGESTED_REPLICAS)
    changes = ((cpu_targets, scaling.min_replicas), (scaling.cpu_targets, min_replicas), (cpu_targets, min_replicas))
    for targets, replicas in dict.fromkeys(changes):
        if (targets, replicas) != (scaling.cpu_targets, scaling.min_replicas):
            yield replace(scaling, cpu_targets=targets, min_replicas=replicas)
