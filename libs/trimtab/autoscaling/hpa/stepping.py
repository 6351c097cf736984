"""Moves a workload's CPU requests toward its plan in steps, and verifies the replica count after each.

The HPA divides the sum of its pods' usage by the sum of the requests in their specs. While pods have mixed sizes, that
ratio lies between its values for the old and the new size, so a prediction for the new size bounds the whole step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trimtab.api.hpa import CpuRequests, HpaSizing, HpaStep
from trimtab.api.objects import Pod
from trimtab.cluster.original_resources import find_boosted_resources
from trimtab.cluster.pod_resources import get_change_direction, get_containers_by_name
from trimtab.sizing.hpa.planner import HpaWorkload
from trimtab.sizing.hpa.simulation import compute_next_replicas
from trimtab.sizing.table import FloatArray
from trimtab.units import DAY_S, HOUR_S

VERIFICATION_S = 300.0  # The HPA's default scale-down window, so a scale-out that a step causes is still visible.
INITIAL_BACKOFF_S = 6.0 * HOUR_S
_MAX_BACKOFF_S = 7.0 * DAY_S
_RAISE_BACKOFF_S = 1.0 * DAY_S
# The plan uses five-minute means, so it would undo the raise for a shorter spike each time that the spike recurs.
_REPEATED_RAISE_BACKOFF_S = 14.0 * DAY_S
_PREDICTION_TTL_S = 1800.0  # After that, a change of load explains a wrong prediction as well as the step does.
_MAX_REPLICA_GROWTH = 0.25  # In one step, and beyond its prediction. Both are rounded up to whole pods.
_MAX_REQUEST_GROWTH = 1.5
_NEAR_MAX_REPLICAS = 0.75
_STEP_FRACTIONS = np.linspace(0, 1, 101)[:, None]
_RAISE_FACTORS = 1.04 ** np.arange(200)[:, None]


class HpaObservation(NamedTuple):
    """The current state of a workload."""

    workload: HpaWorkload
    pods: Sequence[Pod]  # The active ones.
    replicas: int  # As the HPA has set it.
    usage: FloatArray  # In millicores for each container, summed over the Ready pods.
    recent_usage: FloatArray  # The maximum of `usage` and the latest five-minute means, so no step relies on a dip.
    block_reason: str = ""  # Why no step may start now.


def advance_sizing(sizing: HpaSizing, observation: HpaObservation, now_s: float) -> HpaSizing:
    """Return the next state of `sizing`, whose `plan` must be current."""
    workload = observation.workload
    if sizing.plan and not sizing.requests:
        sizing = replace(sizing, requests=_find_running_requests(observation))
    requests = get_request_array(workload, sizing.requests)
    if sizing.requests:
        sizing = replace(sizing, requests=workload.to_requests(requests))
    if raised_sizing := _raise_near_max_replicas(sizing, observation, requests, now_s):
        return raised_sizing
    if sizing.step is None:
        return _start_step(sizing, observation, requests, now_s)
    resized_count = sum(_has_requests(pod, sizing.requests) for pod in observation.pods)
    if sizing.step.applied_s is not None:
        return _verify_step(sizing, sizing.step, observation, now_s)
    if resized_count == len(observation.pods):
        step = replace(sizing.step, applied_s=now_s)
        if now_s > step.started_s + _PREDICTION_TTL_S:
            step = replace(step, predicted_replicas=_predict_replicas(observation, requests))
        return replace(sizing, step=step)
    has_lowered_pod = any(_has_lower_request(pod, sizing.step.previous_requests) for pod in observation.pods)
    if resized_count <= 1 and not observation.block_reason:
        if not has_lowered_pod:
            return _refresh_step(sizing, sizing.step, observation, now_s)
        if _predict_replicas(observation, requests) > _add_growth(sizing.step.predicted_replicas):
            return _shorten_step(sizing, sizing.step, observation, now_s)
    # Some pods may never be resized, which must not keep the others from following a higher plan.
    higher_sizing = _start_step(sizing, observation, requests, now_s, may_lower=False)
    return higher_sizing if higher_sizing.requests != sizing.requests else sizing


def get_request_array(workload: HpaWorkload, requests: CpuRequests) -> FloatArray:
    """Return `requests` within their bounds. A container that is not in `requests` has its original request."""
    amounts = np.array([requests.get(name, np.nan) for name in workload.containers], np.float64)
    clipped_amounts = np.clip(amounts, workload.min_requests, workload.max_requests)
    return np.where(np.isnan(amounts), workload.original_requests, clipped_amounts)


def _find_running_requests(observation: HpaObservation) -> CpuRequests:
    """Return the requests of the median pod, or none if they are the original ones.

    They differ if the pods were sized before, as after a period in mode Off. The first step must start from them.
    """
    workload = observation.workload
    unboosted_pods = (pod for pod in observation.pods if not find_boosted_resources(pod))
    pod_requests = sorted(map(_get_cpu_requests, unboosted_pods), key=lambda requests: sum(requests.values()))
    requests = get_request_array(workload, pod_requests[len(pod_requests) // 2] if pod_requests else {})
    return workload.to_requests(requests) if _is_significant(workload.original_requests, requests) else {}


def _raise_near_max_replicas(
    sizing: HpaSizing, observation: HpaObservation, requests: FloatArray, now_s: float
) -> HpaSizing | None:
    """Raise `requests` at once if the current usage needs nearly `maxReplicas`, so that it needs half of that."""
    workload, scaling = observation.workload, observation.workload.scaling
    near_max_replicas = _NEAR_MAX_REPLICAS * scaling.max_replicas
    load = workload.compute_loads(observation.usage, requests)[0]
    if load <= scaling.peak_replicas or max(load, observation.replicas) < near_max_replicas:
        return None
    max_requests = workload.max_requests
    if observation.replicas < near_max_replicas:  # A spike that the HPA has not followed only undoes a reduction.
        max_requests = np.minimum(max_requests, workload.original_requests)
    base_requests = requests
    if sizing.step:
        base_requests = np.maximum(requests, get_request_array(workload, sizing.step.previous_requests))
    candidates = np.maximum(base_requests, np.minimum(np.ceil(base_requests * _RAISE_FACTORS), max_requests))
    candidates = candidates[: max(1, int(workload.can_scale_out(candidates).sum()))]
    fitting_indexes = np.flatnonzero(workload.compute_loads(observation.usage, candidates) <= scaling.peak_replicas)
    raised_requests = candidates[fitting_indexes[0] if len(fitting_indexes) else -1]
    if not _is_significant(requests, raised_requests):
        return None
    is_repeated = 0 < sizing.backoff_until_s <= now_s < sizing.backoff_until_s + _REPEATED_RAISE_BACKOFF_S
    backoff_s = _REPEATED_RAISE_BACKOFF_S if is_repeated else _RAISE_BACKOFF_S
    detail = f"its usage needed {math.ceil(load)} replicas, and maxReplicas is {scaling.max_replicas}"
    return replace(
        sizing,
        phase="raised",
        detail=detail,
        requests=workload.to_requests(raised_requests),
        step=None,
        backoff_until_s=max(sizing.backoff_until_s, now_s + backoff_s),
    )


def _start_step(
    sizing: HpaSizing, observation: HpaObservation, requests: FloatArray, now_s: float, *, may_lower: bool = True
) -> HpaSizing:
    workload, is_in_backoff = observation.workload, now_s < sizing.backoff_until_s
    if sizing.plan is None:
        return sizing if is_in_backoff else _set_waiting(sizing, "its demand history covers less than 24 hours")
    goal = get_request_array(workload, sizing.plan.requests)
    if is_in_backoff or not may_lower:
        goal = np.maximum(goal, requests)
    if not _is_significant(requests, goal):
        steady_sizing = replace(sizing, phase="steady", detail="", requests=workload.to_requests(requests))
        return sizing if is_in_backoff else steady_sizing
    if observation.block_reason:
        return sizing if is_in_backoff else _set_waiting(sizing, observation.block_reason)
    candidates = np.round(requests + (goal - requests) * _STEP_FRACTIONS)
    loads = workload.compute_loads(observation.recent_usage, candidates)
    max_load = min(_add_growth(observation.replicas), workload.scaling.peak_replicas)
    is_safe = (loads <= max(max_load, loads[0])) & (candidates.sum(axis=1) <= requests.sum() * _MAX_REQUEST_GROWTH)
    is_safe &= workload.can_scale_out(candidates) | (candidates.sum(axis=1) <= requests.sum())
    step_requests = candidates[np.flatnonzero(is_safe)[-1]]
    if not _is_significant(requests, step_requests):
        reason = "a smaller request would add too many replicas at the current load"
        if goal.sum() > requests.sum():
            reason = "no pod has used enough CPU to reach the HPA's target with a larger request"
        return sizing if is_in_backoff else _set_waiting(sizing, reason)
    step = HpaStep(workload.to_requests(requests), _predict_replicas(observation, step_requests), now_s)
    return replace(sizing, phase="stepping", detail="", requests=workload.to_requests(step_requests), step=step)


def _refresh_step(sizing: HpaSizing, step: HpaStep, observation: HpaObservation, now_s: float) -> HpaSizing:
    """Plan `step` for the current load, since its requests have reached at most one pod."""
    workload = observation.workload
    previous_requests = get_request_array(workload, step.previous_requests)
    unstepped_sizing = replace(sizing, requests=step.previous_requests, step=None)
    new_sizing = _start_step(unstepped_sizing, observation, previous_requests, now_s)
    is_unchanged = (
        new_sizing.step is not None
        and new_sizing.step.predicted_replicas == step.predicted_replicas
        and not _is_significant(*(get_request_array(workload, each.requests) for each in (sizing, new_sizing)))
    )
    return sizing if is_unchanged else new_sizing


def _shorten_step(sizing: HpaSizing, step: HpaStep, observation: HpaObservation, now_s: float) -> HpaSizing:
    """Adapt `step` to a load that rose after a canary got it. Each change resizes that pod, so requests only rise."""
    refreshed_sizing = _refresh_step(sizing, step, observation, now_s)
    if refreshed_sizing.step is None:
        return _revert_step(sizing, step, "the load rose while the first pod had the last step", now_s)
    is_higher = sum(refreshed_sizing.requests.values()) > sum(sizing.requests.values())
    return refreshed_sizing if is_higher else sizing


def _verify_step(sizing: HpaSizing, step: HpaStep, observation: HpaObservation, now_s: float) -> HpaSizing:
    if now_s < (step.applied_s or 0) + VERIFICATION_S:
        return sizing
    requests = get_request_array(observation.workload, sizing.requests)
    was_lowered = any(amount < step.previous_requests.get(name, 0) for name, amount in sizing.requests.items())
    if not was_lowered or observation.replicas <= _add_growth(step.predicted_replicas):
        failure_count = 0 if was_lowered else sizing.failure_count
        verified_sizing = replace(sizing, phase="steady", step=None, failure_count=failure_count)
        return _start_step(verified_sizing, observation, requests, now_s)
    if _is_known_load(sizing, observation, requests):
        return replace(sizing, step=replace(step, predicted_replicas=observation.replicas, applied_s=now_s))
    detail = f"the last step led to {observation.replicas} replicas, and {step.predicted_replicas} were predicted"
    return _revert_step(sizing, step, detail, now_s)


def _is_known_load(sizing: HpaSizing, observation: HpaObservation, requests: FloatArray) -> bool:
    """Return whether the usage explains the replica count, and is within the peak for which the plan was made."""
    load = observation.workload.compute_loads(observation.recent_usage, requests)[0]
    is_within_peak = sizing.plan is not None and observation.usage.sum() <= sizing.plan.peak_millicores
    return is_within_peak and observation.replicas <= _add_growth(math.ceil(load))


def _revert_step(sizing: HpaSizing, step: HpaStep, detail: str, now_s: float) -> HpaSizing:
    return replace(
        sizing,
        phase="reverted",
        detail=detail,
        requests=step.previous_requests,
        step=None,
        backoff_until_s=now_s + min(INITIAL_BACKOFF_S * 2 ** min(sizing.failure_count, 16), _MAX_BACKOFF_S),
        failure_count=sizing.failure_count + 1,
    )


def _predict_replicas(observation: HpaObservation, requests: FloatArray) -> int:
    """Return the highest replica count that the HPA should set once all pods have `requests`."""
    loads = observation.workload.compute_loads(observation.recent_usage, requests)
    replicas = compute_next_replicas(observation.workload.scaling, loads, np.array([float(observation.replicas)]))
    return max(int(replicas[0]), observation.replicas)


def _add_growth(replicas: int) -> int:
    return math.ceil(replicas * (1 + _MAX_REPLICA_GROWTH))


def _set_waiting(sizing: HpaSizing, reason: str) -> HpaSizing:
    return replace(sizing, phase="waiting", detail=reason)


def _is_significant(old_requests: FloatArray, new_requests: FloatArray) -> bool:
    """Return whether the updater would resize a pod from `old_requests` to `new_requests`."""
    pairs = zip(old_requests.tolist(), new_requests.tolist(), strict=True)
    return any(get_change_direction("cpu", old_amount, new_amount) for old_amount, new_amount in pairs)


def _has_requests(pod: Pod, requests: CpuRequests) -> bool:
    return not pod.resize_status and not any(_list_change_directions(pod, requests))


def _has_lower_request(pod: Pod, requests: CpuRequests) -> bool:
    return 1 in _list_change_directions(pod, requests)


def _list_change_directions(pod: Pod, requests: CpuRequests) -> list[int]:
    """Return the direction of the change from each CPU request of `pod` to that in `requests`."""
    containers = get_containers_by_name(pod.spec)
    return [
        get_change_direction("cpu", containers[name].requests.cpu_millicores, amount)
        for name, amount in requests.items()
        if name in containers
    ]


def _get_cpu_requests(pod: Pod) -> CpuRequests:
    containers = get_containers_by_name(pod.spec).items()
    return {name: request for name, container in containers if (request := container.requests.cpu_millicores)}
