"""Sizing a pod that sets `spec.resources`. Those are sized like one more container, named `POD_LEVEL`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from trimtab.api.autoscaling import ContainerRecommendation, ContainerResourcePolicy
from trimtab.api.objects import RESOURCES, PodSpec, ResourceName, Resources
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.cluster.pod_resources import (
    POD_LEVEL,
    get_qos_class,
    has_pod_level_resources,
    iter_long_running_containers,
)

if TYPE_CHECKING:
    from trimtab.autoscaling.targets import ResourceTarget, ResourceTargets

IN_PLACE_REFUSAL = Refusal(RefusalCode.POD_LEVEL_RESOURCES, "a pod with pod-level resources is not resized in place")


def add_pod_level_targets(spec: PodSpec, targets: "ResourceTargets") -> "ResourceTargets":
    """Return a target for the pod, which is the sum of `targets`, and those of the containers that have a request.

    A container never gains a request, since the API server would derive a pod-level request from it.
    """
    containers = list(iter_long_running_containers(spec))
    selected_targets: ResourceTargets = {}
    for resource in RESOURCES:
        requests = {container.name: container.requests.get_amount(resource) or 0 for container in containers}
        parts = {name: target for name in requests if (target := targets.get((name, resource)))}
        selected_targets |= {(name, resource): target for name, target in parts.items() if requests[name]}
        unsized_requests = [request for name, request in requests.items() if name not in parts]
        is_pod_request_used = spec.pod_requests.get_amount(resource) or not any(requests.values())
        # The demand of a container that has neither a target nor a request is unknown.
        if parts and is_pod_request_used and all(unsized_requests):
            selected_targets[POD_LEVEL, resource] = _sum_targets(list(parts.values()), resource, sum(unsized_requests))
    return selected_targets


def cover_containers(spec: PodSpec, *, is_guaranteed: bool) -> PodSpec:
    """Raise the pod-level amounts that `spec` sets until its containers fit within them."""
    requests, limits = spec.pod_requests, spec.pod_limits
    for resource in RESOURCES:
        min_request, min_limit = _compute_minimums(spec, resource)
        request, limit = requests.get_amount(resource), limits.get_amount(resource)
        request = request and max(request, min_request)
        limit = limit and max(limit, min_limit, request or min_request)
        requests = requests.replace_amount(resource, limit if is_guaranteed else request)
        limits = limits.replace_amount(resource, limit)
    return replace(spec, pod_requests=requests, pod_limits=limits)


def check_pod_level_resources(spec: PodSpec) -> Refusal | None:
    """Refuse a `spec` that the API server would reject, since its containers exceed its pod-level resources."""
    if not has_pod_level_resources(spec):
        return None
    if cover_containers(spec, is_guaranteed=get_qos_class(spec) == "Guaranteed") == spec:
        return None
    return Refusal(RefusalCode.POD_LEVEL_RESOURCES, "its containers must fit within the pod-level resources")


def _compute_minimums(spec: PodSpec, resource: ResourceName) -> tuple[int, int]:
    """Return the containers' aggregate request, init containers included, and their highest limit."""
    request = compute_pod_requests(PodSpec(spec.containers)).requested.get(resource, 0)
    return request, max((container.limits.get_amount(resource) or 0 for container in spec.containers), default=0)


def _sum_targets(parts: list["ResourceTarget"], resource: ResourceName, unsized_amount: int) -> "ResourceTarget":
    policy = ContainerResourcePolicy(
        min_allowed=_sum_resources(part.policy.min_allowed for part in parts),
        requests_only=any(part.policy.requests_only for part in parts),
    )
    maximums = [part.policy.max_allowed.get_amount(resource) for part in parts]
    if all(maximums):
        maximum = sum(filter(None, maximums)) + unsized_amount
        policy = replace(policy, max_allowed=policy.max_allowed.replace_amount(resource, maximum))
    recommendation = _sum_recommendations([part.recommendation for part in parts])
    is_external = any(part.measured is not part.recommendation for part in parts)
    return type(parts[0])(
        sum(part.amount for part in parts) + unsized_amount,
        sum(part.lower_bound for part in parts) + unsized_amount,
        sum(part.upper_bound for part in parts) + unsized_amount,
        recommendation,
        policy,
        _sum_recommendations([part.measured for part in parts]) if is_external else recommendation,
        preserves_ratio=all(part.preserves_ratio for part in parts),
        skip_reason=next((part.skip_reason for part in parts if part.skip_reason), None),
    )


def _sum_recommendations(parts: list[ContainerRecommendation]) -> ContainerRecommendation:
    return ContainerRecommendation(
        POD_LEVEL,
        _sum_resources(part.target for part in parts),
        peak_usage=_sum_resources(part.peak_usage for part in parts),
        recent_usage=_sum_resources(part.recent_usage for part in parts),
        can_scale_down=all(part.can_scale_down for part in parts),
        oom_killed_s=max(filter(None, (part.oom_killed_s for part in parts)), default=None),
        oom_limit_bytes=max(part.oom_limit_bytes for part in parts),
        confidence=min(part.confidence for part in parts),
    )


def _sum_resources(parts: Iterable[Resources]) -> Resources:
    amounts = list(parts)
    return Resources(*(sum(part.get_amount(resource) or 0 for part in amounts) or None for resource in RESOURCES))
