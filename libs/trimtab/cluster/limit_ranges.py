"""The defaults and the constraints that a namespace's LimitRanges apply to a pod."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.api.objects import RESOURCES, UNSET_RESOURCES, PodSpec, ResourceName, Resources
from trimtab.api.policy import LimitRange, LimitRangeItem
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.cluster.pod_resources import RESOURCE_DISPLAY_NAMES, format_resource_amount


class AllowedRange(NamedTuple):
    """The intersection of all LimitRanges for one resource."""

    minimum: int = 0
    maximum: int | None = None
    max_ratio: float | None = None  # of limit to request

    def is_over_max_ratio(self, request: int, limit: int) -> bool:
        """Use the API server's floating-point operations, in which 110/100 exceeds a ratio of 1.1."""
        return self.max_ratio is not None and (not request or limit / request * 1000 > round(self.max_ratio * 1000))


_UNBOUNDED = AllowedRange()


def compute_allowed_range(items: Sequence[LimitRangeItem], resource: ResourceName) -> AllowedRange:
    return AllowedRange(
        max((item.minimum.get_amount(resource) or 0 for item in items), default=0),
        min((maximum for item in items if (maximum := item.maximum.get_amount(resource)) is not None), default=None),
        min((ratio for item in items for name, ratio in item.max_ratio if name == resource), default=None),
    )


def list_limit_ranges(namespace: NamespaceView) -> list[LimitRange]:
    """Return the LimitRanges of `namespace`, sorted by name."""
    return [limit_range for _, limit_range in sorted(namespace.get_objects(LimitRange).items())]


def compute_container_range(limit_ranges: Sequence[LimitRange], resource: ResourceName) -> AllowedRange:
    if not limit_ranges:
        return _UNBOUNDED
    return compute_allowed_range(
        [item for limit_range in limit_ranges for item in limit_range.container_limits], resource
    )


def apply_limit_range_defaults(spec: PodSpec, limit_ranges: Sequence[LimitRange]) -> PodSpec:
    """Return `spec` as the webhook gets it: a missing request is the limit, then `limit_ranges` supply defaults."""
    if not limit_ranges and all(
        container.requests.cpu_millicores and container.requests.memory_bytes for container in spec.containers
    ):
        return spec
    items = [item for limit_range in limit_ranges for item in reversed(limit_range.container_limits)]
    containers = tuple(
        replace(
            container,
            requests=_merge_resources(container.requests, container.limits, *(item.default_requests for item in items)),
            limits=_merge_resources(container.limits, *(item.default_limits for item in items)),
        )
        for container in spec.containers
    )
    return spec if containers == spec.containers else replace(spec, containers=containers)


def compute_pod_totals(spec: PodSpec) -> tuple[Resources, Resources]:
    """Return the pod's requests and limits, without its overhead. Limits are summed by the same rule as requests."""
    limits_as_requests = tuple(replace(container, requests=container.limits) for container in spec.containers)
    totals = (
        compute_pod_requests(PodSpec(containers, pod_requests=pod_level)).requested
        for containers, pod_level in ((spec.containers, spec.pod_requests), (limits_as_requests, spec.pod_limits))
    )
    requests, limits = (Resources(total.get("cpu"), total.get("memory")) for total in totals)
    return requests, limits


def check_limit_ranges(spec: PodSpec, limit_ranges: Sequence[LimitRange]) -> Refusal | None:
    """Return a refusal if a container of `spec`, or the pod as a whole, violates one of `limit_ranges`."""
    for limit_range in limit_ranges:
        for scope, items, requests, limits in _iter_limited_scopes(spec, limit_range):
            for resource in RESOURCES:
                if rule := _find_violated_rule(
                    compute_allowed_range(items, resource),
                    resource,
                    requests.get_amount(resource),
                    limits.get_amount(resource),
                ):
                    return Refusal(
                        RefusalCode.LIMIT_RANGE, f"LimitRange {limit_range.name} restricts {scope} to {rule}"
                    )
    return None


def _iter_limited_scopes(
    spec: PodSpec, limit_range: LimitRange
) -> Iterator[tuple[str, Sequence[LimitRangeItem], Resources, Resources]]:
    for container in spec.containers if limit_range.container_limits else ():
        yield f"container {container.name}", limit_range.container_limits, container.requests, container.limits
    if limit_range.pod_limits:
        yield "the pod", limit_range.pod_limits, *compute_pod_totals(spec)


def _find_violated_rule(
    allowed_range: AllowedRange, resource: ResourceName, request: int | None, limit: int | None
) -> str | None:
    display_name = RESOURCE_DISPLAY_NAMES[resource]
    if allowed_range.minimum > (request or 0) or (limit is not None and limit < allowed_range.minimum):
        return f"at least {format_resource_amount(resource, allowed_range.minimum)} of {display_name}"
    if allowed_range.maximum is not None and (limit is None or max(limit, request or 0) > allowed_range.maximum):
        return f"a {display_name} limit of at most {format_resource_amount(resource, allowed_range.maximum)}"
    if allowed_range.max_ratio is not None and (not limit or allowed_range.is_over_max_ratio(request or 0, limit)):
        return f"a {display_name} limit of at most {allowed_range.max_ratio:g} times its request"
    return None


def _merge_resources(*candidates: Resources) -> Resources:
    """Return, for each resource, the first amount that is set in `candidates`."""
    first = candidates[0] if candidates else UNSET_RESOURCES
    if first.cpu_millicores is not None and first.memory_bytes is not None:
        return first
    return Resources(
        *(
            next((amount for candidate in candidates if (amount := candidate.get_amount(resource)) is not None), None)
            for resource in RESOURCES
        )
    )
