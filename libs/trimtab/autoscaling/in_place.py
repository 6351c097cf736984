"""In-place resizes: the patch, and how the API server and the kubelet respond to it."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from trimtab.api.cluster_scoped import Node
from trimtab.api.objects import RESOURCES, Pod, PodSpec
from trimtab.api.records import ContainerResources
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.container_resources import has_size_changed
from trimtab.autoscaling.node_capacity import find_insufficient_resource
from trimtab.cluster.pod_resources import (
    RESOURCE_DISPLAY_NAMES,
    SizeField,
    build_resource_fields,
    get_change_direction,
    get_change_directions,
    get_containers_by_name,
    get_qos_class,
    get_running_spec,
    iter_long_running_containers,
    resize_container,
)
from trimtab.units import HOUR_S

# How long each resize status may last before the fallback to eviction.
RESIZE_TIMEOUTS_S = {"Infeasible": 0.0, "Deferred": 300.0, "Error": 300.0, "InProgress": float(HOUR_S)}
SLOW_RESIZE_S = 60.0
REFUSED_STATUSES = ("Deferred", "Infeasible", "Error")
_REASONS_BY_STATUS = {
    "Infeasible": "the kubelet cannot apply the requested size on its node (Infeasible)",
    "Deferred": "its node has no free capacity for the requested size (Deferred)",
    "Error": "the kubelet could not apply the requested size (Error)",
    "InProgress": "the kubelet is still applying the requested size (InProgress)",
}


def build_resize_patch(pod: Pod, sizes: tuple[ContainerResources, ...]) -> dict[str, Any]:
    """Return a strategic merge patch for `pods/resize`. Its UID makes it fail on another pod of the same name."""
    containers = get_containers_by_name(pod.spec)
    spec: dict[str, list[Any]] = {}
    for size in sizes:
        container = containers[size.container]
        if (container.requests, container.limits) != (size.requests, size.limits):
            entry = {"name": size.container, "resources": build_resource_fields(size.requests, size.limits)}
            spec.setdefault("containers" if container.role == "app" else "initContainers", []).append(entry)
    return {"metadata": {"uid": pod.uid}, "spec": spec}


def preserve_qos_class(running_spec: PodSpec, desired_spec: PodSpec) -> PodSpec:
    """Return `desired_spec`, with one request lowered by one unit if a Burstable pod would become Guaranteed."""
    if get_qos_class(running_spec) != "Burstable" or get_qos_class(desired_spec) != "Guaranteed":
        return desired_spec
    containers = list(desired_spec.containers)
    for index, running_container in enumerate(running_spec.containers):
        for resource in RESOURCES:
            limit = containers[index].limits.get_amount(resource) or 0
            if running_container.requests.get_amount(resource) != running_container.limits.get_amount(resource):
                containers[index] = resize_container(containers[index], resource, limit - 1, limit)
                return replace(desired_spec, containers=tuple(containers))
    return desired_spec


def check_feasibility(running_spec: PodSpec, desired_spec: PodSpec, node: Node | None) -> Refusal | None:
    """Refuse a resize that changes the QoS class, or that exceeds the allocatable resources of `node`."""
    running_class, desired_class = get_qos_class(running_spec), get_qos_class(desired_spec)
    if running_class != desired_class:
        reason = f"a resize in place cannot turn a {running_class} pod into a {desired_class} one"
        return Refusal(RefusalCode.QOS_CHANGE, reason)
    if (
        node
        and 1 in get_change_directions(running_spec, desired_spec)
        and (resource := find_insufficient_resource(desired_spec, node, {}))
    ):
        reason = f"node {node.name} has too little {RESOURCE_DISPLAY_NAMES[resource]} for the new size"
        return Refusal(RefusalCode.RESIZE_PENDING, reason)
    return None


def is_restart_required(running_spec: PodSpec, desired_spec: PodSpec) -> bool:
    """Return whether `desired_spec` changes a resource whose resizePolicy is RestartContainer."""
    desired_containers = get_containers_by_name(desired_spec)
    return any(
        has_size_changed(container, desired_containers[container.name], resource)
        for container in iter_long_running_containers(running_spec)
        for resource in container.restart_on_resize
    )


def repeats_resize(running_spec: PodSpec, refused_spec: PodSpec, desired_spec: PodSpec) -> bool:
    """Return whether `desired_spec` makes every change that `refused_spec` makes to `running_spec`, at least as far.

    A resize is refused as a whole, so one that omits or reduces any of its changes may be accepted. So may one that
    frees, in another container, a resource that was raised.
    """
    fields = (
        SizeField(container.name, section, resource)
        for container in iter_long_running_containers(refused_spec)
        for section in ("requests", "limits")
        for resource in RESOURCES
    )
    is_repeated_by_change = []
    raised_resources, freed_resources = set(), set()
    for field in fields:
        running, refused, desired = map(field.get_amount, (running_spec, refused_spec, desired_spec))
        get_direction = partial(get_change_direction, field.resource, is_in_place=True)
        if direction := get_direction(running, refused):
            is_repeated_by_change.append(get_direction(refused, desired) != -direction)
            if direction > 0:
                raised_resources.add((field.requirement, field.resource))
        elif get_direction(running, desired) < 0:
            freed_resources.add((field.requirement, field.resource))
    return bool(is_repeated_by_change) and all(is_repeated_by_change) and raised_resources.isdisjoint(freed_resources)


def is_already_requested(pod: Pod, desired_spec: PodSpec) -> bool:
    """Return whether `pod.spec` matches `desired_spec`, or has a resize that the kubelet refuses and it repeats."""
    if not get_change_directions(pod.spec, desired_spec):
        return True
    return pod.resize_status in REFUSED_STATUSES and repeats_resize(get_running_spec(pod), pod.spec, desired_spec)


def get_resize_age_s(pod: Pod, now_s: float) -> float:
    return 0.0 if pod.resize_since_s is None else max(0.0, now_s - pod.resize_since_s)


def check_pending_resize(pod: Pod, now_s: float) -> Refusal | None:
    """Refuse if the last resize of `pod` is incomplete, unless it has been InProgress for under `SLOW_RESIZE_S`."""
    if not pod.resize_status or (pod.resize_status == "InProgress" and get_resize_age_s(pod, now_s) < SLOW_RESIZE_S):
        return None
    return Refusal(RefusalCode.RESIZE_PENDING, describe_resize_status(pod))


def describe_resize_status(pod: Pod) -> str:
    """Return a clause on `pod.resize_status`, which must be set."""
    return append_kubelet_message(_REASONS_BY_STATUS[pod.resize_status], pod)


def append_kubelet_message(reason: str, pod: Pod) -> str:
    return f"{reason}: {pod.resize_message}" if pod.resize_message else reason


def has_resize_timed_out(pod: Pod, now_s: float, *, is_urgent: bool) -> bool:
    """Return whether to stop waiting for the pending resize. If `is_urgent`, a Deferred one times out immediately."""
    if is_urgent and pod.resize_status == "Deferred":
        return True
    return get_resize_age_s(pod, now_s) >= RESIZE_TIMEOUTS_S[pod.resize_status]
