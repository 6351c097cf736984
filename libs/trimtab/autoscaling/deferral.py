"""When to defer a disruptive resize, because it would gain nothing or the target is likely to change again."""

import math

from trimtab.api.annotations import ORIGINAL_SIZES
from trimtab.api.objects import Container, Pod, PodSpec, ResourceName
from trimtab.autoscaling.container_resources import NEAR_LIMIT_FRACTION
from trimtab.autoscaling.targets import ResourceTarget, ResourceTargets
from trimtab.cluster.pod_resources import get_containers_by_name
from trimtab.units import HOUR_S

LONG_LIVED_POD_AGE_S = 12 * HOUR_S
_OOM_COOLDOWN_S = 900.0
_SUFFICIENT_PEAK_RATIO = 1.25  # Of the request to the peak usage.
_NEAR_TARGET_RATIO = 1.4  # Between the request and the target, in either direction.
_SATURATED_LIMIT_FRACTION = 0.97
_MIN_CACHE_COVERAGE = 0.75  # Of the peak. A request whose limit was raised by the default rule is above this.


def find_deferral_reason(
    pod: Pod,
    container: Container,
    resource: ResourceName,
    targets: ResourceTargets,
    template_spec: PodSpec,
    now_s: float,
) -> str | None:
    """Return until or while what `container` is not restarted to resize `resource`, or `None` to resize it now."""
    if not pod.node:  # An unscheduled pod has nothing to disrupt, and does not age.
        return None
    target, request = targets[container.name, resource], container.requests.get_amount(resource) or 0
    peak = target.recommendation.peak_usage.get_amount(resource)
    # Only an algorithm's minimum or safety margin asks for more than this, which would not benefit the pod.
    if (
        peak is not None
        and target.policy.clamp_amount(resource, int(_SUFFICIENT_PEAK_RATIO * peak)) <= request < target.amount
    ):
        return "while its request is 25% above its highest known use"
    # Usage that grows for hours leaves the bounds after every resize. Bounds without a peak are always enforced.
    is_recently_sized = ORIGINAL_SIZES in pod.annotations and not is_pod_long_lived(pod, now_s)
    if peak and is_recently_sized and _is_near_target(container, resource, target):
        return "until the pod is 12 hours old, since it was sized at admission and is near the target"
    if resource == "cpu":
        return None
    if request < target.amount:
        if now_s < compute_oom_cooldown_end_s(target):
            return "until 15 minutes after the last OOM kill of a replica"
        if _is_memory_cache(container, target, template_spec):
            return "until an OOM kill, since it has filled a raised limit too, as a cache does"
        return None
    cpu_target = targets.get((container.name, "cpu"))
    if cpu_target and cpu_target.cpu_limit_probe and (container.requests.cpu_millicores or 0) > cpu_target.upper_bound:
        return "until the probe of a higher CPU limit ends"
    return None


def is_pod_long_lived(pod: Pod, now_s: float) -> bool:
    return pod.started_s is not None and now_s - pod.started_s >= LONG_LIVED_POD_AGE_S


def compute_oom_cooldown_end_s(target: ResourceTarget) -> float:
    """Return until when a replica's crash loop may raise `target` again. A healthy pod waits, to restart only once."""
    killed_s = target.recommendation.oom_killed_s
    return -math.inf if killed_s is None else killed_s + _OOM_COOLDOWN_S


def _is_near_target(container: Container, resource: ResourceName, target: ResourceTarget) -> bool:
    """Return whether the request is within the policy's bounds and near `target`, with no risk of an OOM kill."""
    request, limit = container.requests.get_amount(resource) or 0, container.limits.memory_bytes
    peak_bytes = target.recommendation.peak_usage.memory_bytes or 0
    if resource == "memory" and limit and peak_bytes > limit * NEAR_LIMIT_FRACTION:
        return False
    is_allowed = target.policy.clamp_amount(resource, request) == request
    return is_allowed and 1 / _NEAR_TARGET_RATIO < request / target.amount < _NEAR_TARGET_RATIO


def _is_memory_cache(container: Container, target: ResourceTarget, template_spec: PodSpec) -> bool:
    """Return whether `container` has saturated a raised memory limit without an OOM kill, as a cache does."""
    limit, peak = container.limits.memory_bytes or 0, target.recommendation.peak_usage.memory_bytes or 0
    is_saturated = limit * _SATURATED_LIMIT_FRACTION <= peak <= limit / _SATURATED_LIMIT_FRACTION
    if target.recommendation.oom_killed_s is not None or not is_saturated:
        return False
    template_limit = get_containers_by_name(template_spec).get(container.name, container).limits.memory_bytes
    min_request = target.policy.clamp_amount("memory", int(peak * _MIN_CACHE_COVERAGE))
    return (container.requests.memory_bytes or 0) >= min_request and limit > (template_limit or limit)
