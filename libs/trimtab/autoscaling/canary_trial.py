"""Observes a canary, and records its outcome: proven requests if it passes, floors if it fails."""

import math
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from trimtab.api.annotations import CANARY
from trimtab.api.canary import CanaryFloor, CanaryState, CanaryTrial, RequestsByContainer
from trimtab.api.objects import UNSET_RESOURCES, Pod
from trimtab.autoscaling.canary import (
    find_unproven_requests,
    get_request,
    get_spec_requests,
    iter_requests,
    iter_unproven_pods,
)
from trimtab.autoscaling.container_resources import ROUNDING_UNITS
from trimtab.cluster.pod_resources import ContainerResourceKey, get_change_direction, get_running_spec
from trimtab.cluster.pod_startup import DEFAULT_STARTUP_S, estimate_slow_startup_s
from trimtab.cluster.view import ClusterView
from trimtab.units import DAY_S, format_duration

RETRY_AFTER_S = 7.0 * DAY_S  # The failure may have had another cause.
_OBSERVATION_LAG_S = 5.0  # From a resize to `observed_s`. Also, a pod's status rounds times down to seconds.
_RECHECK_INTERVAL_S = 60.0
_RETRY_HEADROOM = 1.25  # Of the request with which a canary failed.

_Amounts = dict[ContainerResourceKey, int]


class TrialEvaluator:
    """Advances canary states to `now_s`. `reported_failures` has a cause, by pod UID, that no pod status shows."""

    def __init__(
        self, view: ClusterView, duration_s: float, reported_failures: Mapping[str, str], now_s: float
    ) -> None:
        self._view, self._duration_s, self._reported_failures, self._now_s = view, duration_s, reported_failures, now_s

    def advance_state(self, state: CanaryState, pods: list[Pod], template_requests: RequestsByContainer) -> CanaryState:
        """Return the successor of `state`, given all `pods` that share it."""
        state = replace(
            state,
            proven_requests=_seed_proven_requests(state.proven_requests, pods, template_requests),
            floors=tuple(_relax_floor(floor, self._now_s) for floor in state.floors),
        )
        if state.trial:
            pod = next((pod for pod in pods if pod.uid == state.trial.pod_uid), None)
            state = self._advance_trial(state, state.trial, pod)
        if state.trial is None and (pod := self._select_canary(state, pods)):
            state = self._advance_trial(state, self._build_trial(state, pod), pod)
        return state

    def compute_next_check_s(self, state: CanaryState, pods: list[Pod]) -> float | None:
        """Return when `advance_state` could next change `state` with no change to a pod."""
        times_s = [floor.retry_s for floor in state.floors]
        if trial := state.trial:
            startup_check_s = max(trial.observed_s + DEFAULT_STARTUP_S, self._now_s + _RECHECK_INTERVAL_S)
            times_s.append(startup_check_s if trial.started_s is None else trial.started_s + self._duration_s)
        elif any(iter_unproven_pods(pods, state)):  # Its node may become Ready.
            times_s.append(self._now_s + _RECHECK_INTERVAL_S)
        return min(filter(None, times_s), default=None)

    def _select_canary(self, state: CanaryState, pods: list[Pod]) -> Pod | None:
        candidates = (
            pod
            for pod in iter_unproven_pods(pods, state)
            if self._is_on_ready_node(pod) and not _is_below_floor(pod, state.floors)
        )
        return min(candidates, key=lambda pod: (pod.created_s, pod.name), default=None)

    def _build_trial(self, state: CanaryState, pod: Pod) -> CanaryTrial:
        requests = find_unproven_requests(get_spec_requests(pod.spec), state)
        resize_restart_count = sum(
            any((container.name, resource) in requests for resource in container.restart_on_resize)
            for container in pod.spec.containers
        )
        max_restart_count = _count_restarts(pod) + resize_restart_count
        return CanaryTrial(pod.name, pod.uid, _group_by_container(requests), self._now_s, max_restart_count)

    def _advance_trial(self, state: CanaryState, trial: CanaryTrial, pod: Pod | None) -> CanaryState:
        # A deletion or a node failure says nothing about the size.
        if pod is None or pod.terminating or not self._is_on_ready_node(pod):
            return replace(state, trial=None)
        if cause := self._find_failure(trial, pod):
            return _record_failure(state, trial, f"{pod.name} {cause}", self._now_s)
        if find_unproven_requests(get_spec_requests(pod.spec), state) != dict(iter_requests(trial.requests)):
            return replace(state, trial=None)
        if pod.phase == "Succeeded":  # Only a pod that was created with the requests has made a whole run with them.
            return _record_success(state, trial) if CANARY in pod.annotations else replace(state, trial=None)
        if trial.started_s is None and _is_resize_applied(pod) and _is_serving(pod):
            trial = replace(trial, started_s=self._now_s, ready_since_s=pod.ready_since_s)
        if trial.started_s is not None and self._now_s >= trial.started_s + self._duration_s:
            return _record_success(state, trial)
        return replace(state, trial=trial)

    def _find_failure(self, trial: CanaryTrial, pod: Pod) -> str | None:
        if cause := self._reported_failures.get(pod.uid):
            return cause
        if any(is_during_trial(status.oom_killed_s or 0, trial) for status in pod.container_statuses):
            return "was OOM-killed"
        if pod.phase == "Failed":
            return "failed"
        if _count_restarts(pod) > trial.max_restart_count:
            return "restarted"
        if _is_job_pod(pod):  # It becomes unready before it completes.
            return None
        if trial.started_s is not None:
            return None if pod.ready and pod.ready_since_s == trial.ready_since_s else "lost readiness"
        elapsed_s = self._now_s - trial.observed_s
        if not pod.ready and elapsed_s >= DEFAULT_STARTUP_S and elapsed_s >= estimate_slow_startup_s(self._view, pod):
            return f"was not Ready after {format_duration(elapsed_s)}"
        return None

    def _is_on_ready_node(self, pod: Pod) -> bool:
        node = self._view.nodes.get(pod.node)
        return node is not None and node.ready


def is_during_trial(time_s: float, trial: CanaryTrial) -> bool:
    return time_s >= trial.observed_s - _OBSERVATION_LAG_S


def _seed_proven_requests(
    proven_requests: RequestsByContainer, pods: list[Pod], template_requests: RequestsByContainer
) -> RequestsByContainer:
    """Start each request at the highest among `pods`. The template's is the user's choice, so it needs no proof."""
    proven_amounts, seeds = dict(iter_requests(proven_requests)), _Amounts()
    for spec in {id(pod.spec.containers): pod.spec for pod in pods}.values():
        for key, amount in iter_requests(get_spec_requests(spec)):
            seeds[key] = max(amount, seeds.get(key, 0))
    amounts = seeds | proven_amounts
    for key, amount in iter_requests(template_requests):
        amounts[key] = min(amount, amounts.get(key, amount))
    return proven_requests if amounts == proven_amounts else _group_by_container(amounts)


def _record_success(state: CanaryState, trial: CanaryTrial) -> CanaryState:
    amounts = dict(iter_requests(state.proven_requests)) | dict(iter_requests(trial.requests))
    return replace(state, proven_requests=_group_by_container(amounts), trial=None)


def _record_failure(state: CanaryState, trial: CanaryTrial, cause: str, now_s: float) -> CanaryState:
    floors = {(floor.container, floor.resource): floor for floor in state.floors}
    for key, amount in iter_requests(trial.requests):
        proven_request = get_request(state.proven_requests, key) or amount
        floors[key] = CanaryFloor(*key, proven_request, amount, cause, now_s + RETRY_AFTER_S)
    return replace(state, floors=tuple(floors.values()), trial=None)


def _relax_floor(floor: CanaryFloor, now_s: float) -> CanaryFloor:
    if floor.retry_s is None or now_s < floor.retry_s:
        return floor
    unit = ROUNDING_UNITS[floor.resource]
    retry_amount = math.ceil(floor.failed_amount * _RETRY_HEADROOM / unit) * unit
    return replace(floor, amount=min(floor.amount, retry_amount), retry_s=None)


def _is_below_floor(pod: Pod, floors: Iterable[CanaryFloor]) -> bool:
    """Return whether `pod` is a failed canary that has not been restored."""
    requests = get_spec_requests(pod.spec)
    return any(
        get_change_direction(floor.resource, get_request(requests, (floor.container, floor.resource)), floor.amount) > 0
        and (get_request(requests, (floor.container, floor.resource)) or math.inf) <= floor.failed_amount
        for floor in floors
    )


def _group_by_container(amounts: _Amounts) -> RequestsByContainer:
    requests: RequestsByContainer = {}
    for (name, resource), amount in sorted(amounts.items()):
        requests[name] = requests.get(name, UNSET_RESOURCES).replace_amount(resource, amount)
    return requests


def _count_restarts(pod: Pod) -> int:
    return sum(status.restart_count for status in pod.container_statuses)


def _is_job_pod(pod: Pod) -> bool:
    return pod.owner is not None and pod.owner.base_kind == "Job"


def _is_serving(pod: Pod) -> bool:
    return pod.phase == "Running" and (pod.ready or _is_job_pod(pod))


def _is_resize_applied(pod: Pod) -> bool:
    return not pod.resize_status and get_running_spec(pod) == pod.spec
