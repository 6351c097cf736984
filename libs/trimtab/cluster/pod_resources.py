"""Reading, comparing and writing the sizes of a pod's containers."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from trimtab.api.objects import RESOURCES, UNSET_RESOURCES, Container, Pod, PodSpec, ResourceName, Resources
from trimtab.api.records import ContainerResources, ResourceField
from trimtab.units import MIB, append_core_unit, format_cpu, format_memory, format_rounded_memory

ContainerResourceKey = tuple[str, ResourceName]  # one resource of one container

POD_LEVEL = "(pod)"  # The container name under which pod-level resources are sized. It is not a valid name.
MIN_CHANGE_FRACTION = 0.1
_MIN_CHANGE_AMOUNTS = {"cpu": 10, "memory": 8 * MIB}
_MIN_IN_PLACE_CHANGE_AMOUNTS = _MIN_CHANGE_AMOUNTS | {"cpu": 2}
RESOURCE_DISPLAY_NAMES = {"cpu": "CPU", "memory": "memory"}


def iter_long_running_containers(spec: PodSpec) -> Iterator[Container]:
    """Yield the application containers and native sidecars. Other init containers are never sized."""
    return (container for container in spec.containers if container.role != "init")


def has_pod_level_resources(spec: PodSpec) -> bool:
    return spec.pod_requests != UNSET_RESOURCES or spec.pod_limits != UNSET_RESOURCES


def list_containers_with_pod_level(spec: PodSpec) -> tuple[Container, ...]:
    """Return all containers, then any pod-level resources as the container `POD_LEVEL`."""
    if not has_pod_level_resources(spec):
        return spec.containers
    containers = list(iter_long_running_containers(spec))
    pod_level = Container(
        POD_LEVEL,
        spec.pod_requests,
        spec.pod_limits,
        heap_bytes=sum(container.heap_bytes for container in containers),
        has_unknown_heap=any(container.has_unknown_heap for container in containers),
    )
    return *spec.containers, pod_level


def replace_containers(spec: PodSpec, containers: Iterable[Container]) -> PodSpec:
    """Return `spec` with `containers`, which have the form of `list_containers_with_pod_level`."""
    all_containers = tuple(containers)
    if not all_containers or (last := all_containers[-1]).name != POD_LEVEL:
        return replace(spec, containers=all_containers)
    return replace(spec, containers=all_containers[:-1], pod_requests=last.requests, pod_limits=last.limits)


def get_containers_by_name(spec: PodSpec) -> dict[str, Container]:
    """Return all that is sized: the long-running containers, and any pod-level resources as `POD_LEVEL`."""
    return {container.name: container for container in list_containers_with_pod_level(spec) if container.role != "init"}


def get_pod_sizes(pod: Pod) -> tuple[ContainerResources, ...]:
    return get_spec_sizes(pod.spec)


def get_spec_sizes(spec: PodSpec) -> tuple[ContainerResources, ...]:
    """Return the sizes sorted by container name, since an injector may insert its sidecar at any index."""
    return tuple(
        ContainerResources(name, container.requests, container.limits)
        for name, container in sorted(get_containers_by_name(spec).items())
    )


def build_spec(sizes: tuple[ContainerResources, ...]) -> PodSpec:
    containers = (Container(size.container, size.requests, size.limits) for size in sizes)
    return replace_containers(PodSpec(), sorted(containers, key=lambda container: container.name == POD_LEVEL))


def get_running_spec(pod: Pod) -> PodSpec:
    """Return the spec of `pod` with the containers' actual sizes, which lag behind it during a resize."""
    resizing_statuses = {status.name: status for status in pod.container_statuses if status.requests or status.limits}
    if not resizing_statuses:
        return pod.spec
    containers = (
        replace(container, requests=status.requests or container.requests, limits=status.limits or container.limits)
        if (status := resizing_statuses.get(container.name))
        else container
        for container in pod.spec.containers
    )
    return replace(pod.spec, containers=tuple(containers))


def resize_container(container: Container, resource: ResourceName, request: int | None, limit: int | None) -> Container:
    requests, limits = (
        container.requests.replace_amount(resource, request),
        container.limits.replace_amount(resource, limit),
    )
    return replace(container, requests=requests, limits=limits)


def get_change_direction(
    resource: ResourceName, old_amount: int | None, new_amount: int | None, *, is_in_place: bool = False
) -> int:
    """Return 1 for an increase, -1 for a decrease, and 0 for a change that is too small to apply.

    `is_in_place` means that the change disrupts nothing, so a smaller one is worth applying.
    """
    if not old_amount or not new_amount:
        return bool(new_amount) - bool(old_amount)
    min_amount = (_MIN_IN_PLACE_CHANGE_AMOUNTS if is_in_place else _MIN_CHANGE_AMOUNTS)[resource]
    if abs(new_amount - old_amount) < max(MIN_CHANGE_FRACTION * old_amount, min_amount):
        return 0
    return 1 if new_amount > old_amount else -1


def get_change_directions(old_spec: PodSpec, new_spec: PodSpec) -> set[int]:
    """Return the non-zero results of `get_change_direction` over all requests and limits of an in-place resize."""
    old_containers = get_containers_by_name(old_spec)
    return {
        get_change_direction(
            resource, old_amounts.get_amount(resource), new_amounts.get_amount(resource), is_in_place=True
        )
        for container in get_containers_by_name(new_spec).values()
        if (old_container := old_containers.get(container.name))
        for old_amounts, new_amounts in (
            (old_container.requests, container.requests),
            (old_container.limits, container.limits),
        )
        for resource in RESOURCES
    } - {0}


def get_qos_class(spec: PodSpec) -> Literal["Guaranteed", "Burstable", "BestEffort"]:
    containers = list_containers_with_pod_level(spec)[-1:] if has_pod_level_resources(spec) else spec.containers
    request_limit_pairs = [
        (container.requests.get_amount(name), container.limits.get_amount(name))
        for container in containers
        for name in RESOURCES
    ]
    if not any(request or limit for request, limit in request_limit_pairs):
        return "BestEffort"
    return "Guaranteed" if all(limit and request == limit for request, limit in request_limit_pairs) else "Burstable"


def format_resource_amount(resource: str, amount: int | None) -> str:
    if amount is None:
        return "none"
    return append_core_unit(format_cpu(amount)) if resource == "cpu" else format_rounded_memory(amount)


def format_quantities(amounts: Resources) -> dict[str, str]:
    """Return the amounts that are set, as Kubernetes quantities by resource name."""
    formatters = {"cpu": format_cpu, "memory": format_memory}
    return {name: formatters[name](amount) for name in RESOURCES if (amount := amounts.get_amount(name)) is not None}


def build_resource_fields(requests: Resources, limits: Resources) -> dict[str, Any]:
    """Return the CPU and memory entries of a container's `resources` field."""
    return {
        field: quantities
        for field, quantities in (("requests", format_quantities(requests)), ("limits", format_quantities(limits)))
        if quantities
    }


def format_changed_sizes(old_spec: PodSpec, new_spec: PodSpec) -> str:
    """List each request and limit of `new_spec` that differs from `old_spec`, as in "app: memory limit 2Gi"."""
    old_containers = get_containers_by_name(old_spec)
    return ", ".join(
        f"{container.name}: {RESOURCE_DISPLAY_NAMES[resource]} {field} "
        f"{format_resource_amount(resource, new_amounts.get_amount(resource))}"
        for container in get_containers_by_name(new_spec).values()
        for field, old_amounts, new_amounts in (
            ("request", old_containers[container.name].requests, container.requests),
            ("limit", old_containers[container.name].limits, container.limits),
        )
        for resource in RESOURCES
        if old_amounts.get_amount(resource) != new_amounts.get_amount(resource)
    )


RESOURCE_FIELDS: tuple[ResourceField, ...] = ("requests", "limits")


class SizeField(NamedTuple):
    """One request or limit of one container."""

    container: str
    requirement: ResourceField
    resource: ResourceName

    def get_amount(self, spec: PodSpec) -> int | None:
        container = get_containers_by_name(spec)[self.container]
        return (container.requests if self.requirement == "requests" else container.limits).get_amount(self.resource)

    def __str__(self) -> str:
        return f"{self.container} {RESOURCE_DISPLAY_NAMES[self.resource]} {self.requirement.removesuffix('s')}"


class ResizedFields(NamedTuple):
    """The fields of a pod that were last written through `pods/resize`, by field manager."""

    by_trimtab: frozenset[SizeField] = frozenset()
    by_others: frozenset[SizeField] = frozenset()
