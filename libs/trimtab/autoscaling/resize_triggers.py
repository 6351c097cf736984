"""Finds the requests and limits of a running pod that deviate enough from their targets to justify a resize."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.api.objects import RESOURCES, Container, ContainerStatus, Pod, PodSpec, ResourceName
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.container_resources import MEMORY_HEADROOM, NEAR_LIMIT_FRACTION, get_min_heap_limit
from trimtab.autoscaling.deferral import find_deferral_reason, is_pod_long_lived
from trimtab.autoscaling.policy import SizingPolicy
from trimtab.autoscaling.targets import ResourceTarget, ResourceTargets
from trimtab.cluster.original_resources import decode_originals
from trimtab.cluster.pod_resources import (
    MIN_CHANGE_FRACTION,
    POD_LEVEL,
    RESOURCE_DISPLAY_NAMES,
    ContainerResourceKey,
    SizeField,
    format_resource_amount,
    get_change_direction,
    get_containers_by_name,
)
from trimtab.cluster.pod_startup import compute_start_deadline_s
from trimtab.units import HOUR_S

MIN_CONFIDENCE = 0.5  # Trimtab's algorithms reach it with one day of data.
# A container's status shows its last OOM kill for as long as it runs, but only a recent one reflects on its size.
RECENT_OOM_KILL_S = HOUR_S
_CRASH_LOOP_BACKOFF_S = 360.0


class ResizeTrigger(NamedTuple):
    """The reason to resize one container resource."""

    reason: str
    is_urgent: bool = False
    is_drift: bool = False  # The request is within the bounds, so it counts only if the pod's total also drifts.
    raises_limit: bool = False  # The limit must rise, whatever the request is.
    restores_canary: bool = False  # The request must rise, whatever the target is.


ResizeTriggers = dict[ContainerResourceKey, ResizeTrigger]


class ResizeEvaluation(NamedTuple):
    """A pod and its targets at the time `now_s`."""

    pod: Pod
    running_spec: PodSpec
    template_spec: PodSpec  # The spec that the pod would have without Trimtab.
    policy: SizingPolicy
    targets: ResourceTargets
    now_s: float
    allows_deferral: bool = True  # Whether `find_triggers` omits the disruptions that `find_deferral_reason` defers.

    def find_triggers(self, *, is_eviction: bool) -> ResizeTriggers:
        """Return the candidate triggers, ignoring constraints. This is cheap, and most pods have none."""
        is_long_lived = is_pod_long_lived(self.pod, self.now_s)
        triggers = {}
        for container, resource, target in self._iter_targets():
            request = container.requests.get_amount(resource)
            trigger, is_disruptive = None, is_eviction or resource in container.restart_on_resize
            is_oom_killed = resource == "memory" and self._has_urgent_oom_kill(container.name, target)
            if _is_failed_canary(request, resource, target):
                is_urgent = is_oom_killed or not self.pod.ready
                trigger = ResizeTrigger("it failed as a canary", is_urgent=is_urgent, restores_canary=True)
            elif is_oom_killed:
                cause = "it is too low to start" if self.is_start_blocked(container.name) else "it was OOM-killed"
                trigger = ResizeTrigger(cause, is_urgent=True)
            elif target.skip_reason and self._is_below_template(container, resource, is_eviction=is_eviction):
                trigger = ResizeTrigger("an HPA measures utilisation against the template's request")
            elif target.cpu_limit_probe and target.cpu_limit_probe.is_applicable_to(container):
                trigger = ResizeTrigger("it is throttled", raises_limit=True)
            elif not is_disruptive and (reason := self._find_low_limit_reason(container, resource, target)):
                trigger = ResizeTrigger(reason, raises_limit=True)
            elif not request:
                trigger = ResizeTrigger("it has no request")
            elif not get_change_direction(resource, request, target.amount, is_in_place=not is_disruptive) or (
                is_disruptive and self.allows_deferral and self._find_deferral_reason(container, resource)
            ):
                continue
            elif request < target.amount and container.name != POD_LEVEL and (POD_LEVEL, resource) in self.targets:
                continue  # The container shares the pod-level request, which has its own trigger.
            elif request < target.lower_bound:
                trigger = ResizeTrigger("it is below the lower bound")
            elif request > target.upper_bound:
                trigger = ResizeTrigger("it is above the upper bound")
            elif _is_drift_actionable(
                request, resource, target, is_disruptive=is_disruptive, is_long_lived=is_long_lived
            ):
                trigger = ResizeTrigger("it is over 10% from the target", is_drift=is_eviction)
            if trigger:
                triggers[container.name, resource] = trigger
        return triggers

    def confirm_triggers(
        self, candidate_triggers: ResizeTriggers, desired_spec: PodSpec, *, is_eviction: bool
    ) -> ResizeTriggers:
        """Return the candidates that `desired_spec` improves, so that a pod with a capped size is resized only once."""
        running_containers = get_containers_by_name(self.running_spec)
        desired_containers = get_containers_by_name(desired_spec)
        triggers = {}
        for key, trigger in candidate_triggers.items():
            name, resource = key
            if name not in desired_containers:
                continue
            target, running_container, desired_container = (
                self.targets[key],
                running_containers[name],
                desired_containers[name],
            )
            is_in_place = not is_eviction and resource not in running_container.restart_on_resize
            get_direction = partial(get_change_direction, resource, is_in_place=is_in_place)
            request = running_container.requests.get_amount(resource)
            direction = get_direction(request, desired_container.requests.get_amount(resource))
            if _is_resolved_by_increase(trigger, resource, running_container, desired_container) or (
                (target.skip_reason or trigger.restores_canary) and direction > 0
            ):
                triggers[key] = trigger
            elif (
                target.skip_reason
                or not direction
                or direction != get_direction(request, target.amount)
                or self.check_scale_down(key)
            ):
                continue
            elif not trigger.is_urgent and not trigger.raises_limit:
                triggers[key] = trigger
            elif (request or 0) < target.lower_bound:
                triggers[key] = ResizeTrigger("it is below the lower bound")
            elif trigger.raises_limit and (request or 0) > target.upper_bound:
                triggers[key] = ResizeTrigger("it is above the upper bound")
        return {
            key: trigger
            for key, trigger in triggers.items()
            if not trigger.is_drift or _has_pod_drift(triggers, key[1], running_containers, desired_containers)
        }

    def is_start_blocked(self, container_name: str) -> bool:
        """Return whether the memory limit of the container keeps it from starting."""
        status = self._find_recent_oom_kill(container_name)
        return status is not None and status.start_blocked_s is not None

    def check_deferral(self) -> Refusal | None:
        """Return the reason for the first trigger that would be deferred. `allows_deferral` must be false."""
        triggers = self.find_triggers(is_eviction=True)
        for container, resource, _ in self._iter_targets():
            if (container.name, resource) in triggers and (reason := self._find_deferral_reason(container, resource)):
                label = f"the {RESOURCE_DISPLAY_NAMES[resource]} of container {container.name}"
                return Refusal(RefusalCode.POSTPONED, f"no pod is restarted for {label} {reason}")
        return None

    def check_pending_canary(self, triggers: ResizeTriggers) -> Refusal | None:
        """Refuse a restart that only lowers requests while a canary runs, since its success would cause another."""
        containers = get_containers_by_name(self.running_spec)
        for (name, resource), trigger in triggers.items():
            is_increase = (containers[name].requests.get_amount(resource) or 0) < self.targets[name, resource].amount
            if is_increase or trigger.is_urgent or trigger.raises_limit or trigger.restores_canary:
                return None
        refusals = (target.floor.refusal for target in self.targets.values() if target.floor)
        return next((refusal for refusal in refusals if refusal.code is RefusalCode.CANARY), None)

    def check_scale_down(self, key: ContainerResourceKey) -> Refusal | None:
        """Refuse if the target of `key` is below its request, and the usage history is too short to lower it."""
        target, (name, resource) = self.targets[key], key
        request = get_containers_by_name(self.running_spec)[name].requests.get_amount(resource) or 0
        max_allowed = target.policy.max_allowed.get_amount(resource) or request
        if target.recommendation.can_scale_down or not target.amount < request <= max_allowed:
            return None
        reason = f"too little data to lower the {RESOURCE_DISPLAY_NAMES[resource]} of container {name} yet"
        return Refusal(RefusalCode.INSUFFICIENT_HISTORY, reason)

    def check_replacement_scale_down(self, replacement_spec: PodSpec) -> Refusal | None:
        """Apply `check_scale_down` to each request that is lower in `replacement_spec`.

        A replacement starts from the template, so it can be smaller than a pod that was sized earlier.
        """
        running_containers = get_containers_by_name(self.running_spec)
        replacement_containers = get_containers_by_name(replacement_spec)
        for name, resource in self.targets:
            if name not in running_containers or name not in replacement_containers:
                continue
            request = running_containers[name].requests.get_amount(resource)
            direction = get_change_direction(
                resource, request, replacement_containers[name].requests.get_amount(resource)
            )
            if direction < 0 and (refusal := self.check_scale_down((name, resource))):
                return refusal
        return None

    def find_unsafe_limits(self, desired_spec: PodSpec) -> dict[ContainerResourceKey, Refusal]:
        """Return a refusal for each memory limit that `desired_spec` lowers far enough to risk an OOM kill."""
        refusals: dict[ContainerResourceKey, Refusal] = {}
        desired_containers = get_containers_by_name(desired_spec)
        for container, resource, target in self._iter_targets():
            name, usage_bytes = container.name, target.measured.recent_usage.memory_bytes or 0
            desired = desired_containers.get(name) if resource == "memory" else None
            limit = desired.limits.memory_bytes if desired else None
            if not limit or limit >= (container.limits.memory_bytes or limit + 1):
                continue
            prefix = f"the memory limit of container {name} would fall to {format_resource_amount('memory', limit)}"
            if limit < usage_bytes * MEMORY_HEADROOM:
                reason = f"{prefix}, and it uses {format_resource_amount('memory', usage_bytes)}"
                refusals[name, resource] = Refusal(RefusalCode.LIMIT_BELOW_USAGE, reason)
            elif limit < get_min_heap_limit(container, container.limits.memory_bytes or limit):
                refusals[name, resource] = Refusal(RefusalCode.HEAP, f"{prefix}, which leaves too little for its heap")
            elif self._find_recent_oom_kill(name):
                reason = f"{prefix}, though it was just OOM-killed"
                refusals[name, resource] = Refusal(RefusalCode.LIMIT_BELOW_USAGE, reason)
        return refusals

    def check_eviction_requirements(self, *, is_in_place: bool = False) -> Refusal | None:
        """Refuse unless one container meets every entry of `evictionRequirements`, each through any listed resource."""
        requirements = self.policy.eviction_requirements
        if not requirements:
            return None
        directions_by_container: dict[str, dict[ResourceName, int]] = {}
        for container, resource, target in self._iter_targets():
            if not (request := container.requests.get_amount(resource)):
                return None
            direction = get_change_direction(resource, request, target.amount, is_in_place=is_in_place)
            directions_by_container.setdefault(container.name, {})[resource] = 0 if target.skip_reason else direction
        for directions in directions_by_container.values():
            if all(
                (1 if requirement.requires_higher_target else -1) in map(directions.get, requirement.resources)
                for requirement in requirements
            ):
                return None
        reason = f"the change does not meet the evictionRequirements of VerticalPodAutoscaler {self.policy.vpa.name}"
        return Refusal(RefusalCode.EVICTION_REQUIREMENTS, reason)

    def describe_triggers(self, triggers: ResizeTriggers, desired_spec: PodSpec) -> str:
        """Describe each change, as in "app: CPU request from 1 to 200m, as it is above the upper bound"."""
        descriptions = []
        for (name, resource), trigger in triggers.items():
            has_memory_limit = get_containers_by_name(self.running_spec)[name].limits.memory_bytes
            is_limit = trigger.raises_limit or (trigger.is_urgent and has_memory_limit and not trigger.restores_canary)
            field = SizeField(name, "limits" if is_limit else "requests", resource)
            running_amount = format_resource_amount(resource, field.get_amount(self.running_spec))
            desired_amount = format_resource_amount(resource, field.get_amount(desired_spec))
            label = f"{RESOURCE_DISPLAY_NAMES[resource]} {'limit' if is_limit else 'request'}"
            descriptions.append(f"{name}: {label} from {running_amount} to {desired_amount}, as {trigger.reason}")
        return "; ".join(descriptions)

    def _iter_targets(self) -> Iterator[tuple[Container, ResourceName, ResourceTarget]]:
        for container in get_containers_by_name(self.running_spec).values():
            for resource in RESOURCES:
                if target := self.targets.get((container.name, resource)):
                    yield container, resource, target

    def _get_template_container(self, container: Container) -> Container:
        return get_containers_by_name(self.template_spec).get(container.name, container)

    def _find_deferral_reason(self, container: Container, resource: ResourceName) -> str | None:
        return find_deferral_reason(self.pod, container, resource, self.targets, self.template_spec, self.now_s)

    def _is_below_template(self, container: Container, resource: ResourceName, *, is_eviction: bool) -> bool:
        """Return whether the request is below the template's. An eviction also requires that admission lowered it."""
        template_request = self._get_template_container(container).requests.get_amount(resource)
        if get_change_direction(resource, container.requests.get_amount(resource), template_request) <= 0:
            return False
        return not is_eviction or resource in decode_originals(self.pod).get(container.name, {})

    def _find_low_limit_reason(
        self, container: Container, resource: ResourceName, target: ResourceTarget
    ) -> str | None:
        """Return why the limit should rise, whatever the request is."""
        limit = container.limits.get_amount(resource)
        if not limit or target.preserves_ratio or target.skip_reason:
            return None
        if resource == "memory" and (target.measured.peak_usage.memory_bytes or 0) > limit * NEAR_LIMIT_FRACTION:
            return "its peak is within 10% of the limit"
        template_limit = self._get_template_container(container).limits.get_amount(resource)
        return "it is below the template's" if get_change_direction(resource, limit, template_limit) > 0 else None

    def _find_recent_oom_kill(self, container_name: str) -> ContainerStatus | None:
        """Return the container's status if it shows a recent kill. A blocked start counts as one while it lasts."""
        for status in self.pod.container_statuses:
            if container_name not in (status.name, POD_LEVEL):
                continue
            if status.oom_killed_s and self.now_s - status.oom_killed_s < RECENT_OOM_KILL_S:
                return status
            if (deadline_s := compute_start_deadline_s(status)) is not None and deadline_s <= self.now_s:
                return replace(status, oom_killed_s=deadline_s, oom_started_s=None)
        return None

    def _has_urgent_oom_kill(self, container_name: str, target: ResourceTarget) -> bool:
        """Return whether the container had a recent OOM kill that `target` accounts for."""
        status = self._find_recent_oom_kill(container_name)
        if status is None or status.oom_killed_s is None:
            return False
        max_uptime_s, started_s = self.policy.evict_after_oom_s, status.oom_started_s
        if max_uptime_s and started_s is not None and status.oom_killed_s - started_s >= max_uptime_s:
            return False
        accounted_kill_s = target.recommendation.oom_killed_s
        if accounted_kill_s is None:  # An external recommender does not report OOM kills, so assume that it has.
            return self.policy.has_external_recommender
        # A target that accounts for one OOM kill of a crash loop also accounts for the next, one back-off later.
        return accounted_kill_s >= status.oom_killed_s - _CRASH_LOOP_BACKOFF_S


def _is_failed_canary(request: int | None, resource: ResourceName, target: ResourceTarget) -> bool:
    floor = target.floor
    has_failed = floor is not None and floor.refusal.code is RefusalCode.CANARY_FAILED
    return bool(floor and has_failed and request and get_change_direction(resource, request, floor.amount) > 0)


def _is_drift_actionable(
    request: int, resource: ResourceName, target: ResourceTarget, *, is_disruptive: bool, is_long_lived: bool
) -> bool:
    """Return whether a `request` within the bounds should move to `target`.

    With under a day of data the target is inflated and will fall, which justifies no restart. That data may also
    cover only an idle night, which justifies no memory decrease.
    """
    is_confident = target.recommendation.confidence >= MIN_CONFIDENCE
    if is_disruptive:
        return is_long_lived and is_confident
    return is_confident or resource == "cpu" or target.amount > request


def _is_resolved_by_increase(
    trigger: ResizeTrigger, resource: ResourceName, running: Container, desired: Container
) -> bool:
    """Return whether `trigger` is an OOM kill or a low limit, and `desired` raises the amount that caused it."""
    if trigger.is_urgent and get_change_direction(resource, _get_max_memory(running), _get_max_memory(desired)) > 0:
        return True
    running_limit, desired_limit = running.limits.get_amount(resource), desired.limits.get_amount(resource)
    return trigger.raises_limit and get_change_direction(resource, running_limit, desired_limit) > 0


def _has_pod_drift(
    triggers: ResizeTriggers,
    resource: ResourceName,
    running_containers: dict[str, Container],
    desired_containers: dict[str, Container],
) -> bool:
    """Compare the changes with the pod's total request, so that a small sidecar's drift does not evict a large pod."""
    requests = {name: container.requests.get_amount(resource) or 0 for name, container in running_containers.items()}
    requests = {POD_LEVEL: requests[POD_LEVEL]} if requests.get(POD_LEVEL) else requests
    total_change = sum(
        abs((desired_containers[name].requests.get_amount(resource) or 0) - requests[name])
        for name, trigger_resource in triggers
        if trigger_resource == resource and name in requests
    )
    return total_change >= MIN_CHANGE_FRACTION * sum(requests.values())


def _get_max_memory(container: Container) -> int | None:
    return container.limits.memory_bytes or container.requests.memory_bytes
