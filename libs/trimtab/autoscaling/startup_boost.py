"""The startup CPU boost: how much a new pod gets, and when it ends."""

from collections.abc import Collection

from msgspec.structs import replace

from trimtab.api.autoscaling import StartupBoost
from trimtab.api.objects import Container, Pod, PodSpec
from trimtab.autoscaling.constraints import SizingConstraints, clamp_to_constraints
from trimtab.autoscaling.container_resources import compute_covering_limit, compute_proportional_limit
from trimtab.autoscaling.policy import SizingPolicy
from trimtab.cluster.limit_ranges import compute_container_range
from trimtab.cluster.pod_resources import (
    ContainerResourceKey,
    get_qos_class,
    has_pod_level_resources,
    iter_long_running_containers,
    resize_container,
)


def apply_startup_boost(pod: Pod, policy: SizingPolicy, constraints: SizingConstraints) -> PodSpec:
    """Return the spec of `pod` with as much of each container's boost as `constraints` allow."""
    spec = pod.spec
    if has_pod_level_resources(spec):  # No in-place resize could remove the boost.
        return spec
    max_limit = compute_container_range(constraints.limit_ranges, "cpu").maximum
    is_guaranteed = get_qos_class(spec) == "Guaranteed"
    boosted_containers = {
        container.name: _boost_container(
            container,
            boost,
            max_limit,
            requests_only=policy.get_container_policy(container.name).requests_only,
            preserves_ratio=is_guaranteed or policy.is_ratio_preserved(container.name),
        )
        for container in iter_long_running_containers(spec)
        if (boost := policy.get_startup_boost(container)) and not policy.find_skip_reason(pod, (container.name, "cpu"))
    }
    containers = tuple(boosted_containers.get(container.name, container) for container in spec.containers)
    return clamp_to_constraints(spec, replace(spec, containers=containers), constraints).spec


def compute_boost_end_s(pod: Pod, policy: SizingPolicy, boosted_keys: Collection[ContainerResourceKey]) -> float | None:
    """Return when the longest boost of `boosted_keys` ends, or `None` until `pod` is Ready."""
    if not pod.ready:
        return None
    boosts = (
        policy.get_startup_boost(container)
        for container in iter_long_running_containers(pod.spec)
        if (container.name, "cpu") in boosted_keys
    )
    return (pod.ready_since_s or 0.0) + max((boost.duration_s for boost in boosts if boost), default=0)


def _boost_container(
    container: Container, boost: StartupBoost, max_limit: int | None, *, requests_only: bool, preserves_ratio: bool
) -> Container:
    base_request, limit = container.requests.cpu_millicores, container.limits.cpu_millicores
    if not base_request:
        return container  # An added request could not be removed in place.
    request = base_request * (boost.factor or 1) + (boost.quantity_millicores or 0)
    if limit and requests_only:
        request = max(base_request, min(request, limit - 1))  # A request equal to the limit could change the QoS class.
    elif limit and not preserves_ratio:
        limit = compute_covering_limit(request + 1, limit, "cpu")
    elif limit:
        max_request = max_limit * base_request // limit if max_limit else request
        request = max(base_request, min(request, max_request))
        limit = compute_proportional_limit(request, container, "cpu")
    return resize_container(container, "cpu", request, limit)
