"""The annotation in which admission records a pod's original requests and limits.

A reinvoked webhook recomputes from these amounts, and removing a boost restores them. Trimtab may not patch pods, so
the annotation remains after the boost: a container is still boosted while its request equals `boosted_request`.
"""

from collections.abc import Collection

import msgspec

from trimtab.api.annotations import ORIGINAL_SIZES
from trimtab.api.objects import RESOURCES, FrozenStruct, Pod, PodSpec, ResourceName
from trimtab.cluster.pod_resources import (
    ContainerResourceKey,
    iter_long_running_containers,
    list_containers_with_pod_level,
    replace_containers,
    resize_container,
)


class OriginalAmounts(FrozenStruct, frozen=True):
    """In millicores or bytes."""

    request: int | None = None
    limit: int | None = None
    boosted_request: int | None = msgspec.field(default=None, name="boosted")


OriginalsByContainer = dict[str, dict[ResourceName, OriginalAmounts]]
_DECODER = msgspec.json.Decoder(OriginalsByContainer)


def encode_originals_annotation(original: PodSpec, sized: PodSpec, boosted: PodSpec) -> dict[str, str]:
    """Return the annotation for a pod that admission changed from `original` to `sized`, and then to `boosted`."""
    originals: OriginalsByContainer = {}
    for versions in zip(*map(list_containers_with_pod_level, (original, sized, boosted)), strict=True):
        for resource in RESOURCES:
            original_amounts, sized_amounts, boosted_amounts = (
                (container.requests.get_amount(resource), container.limits.get_amount(resource))
                for container in versions
            )
            if not original_amounts == sized_amounts == boosted_amounts:
                boosted_request = boosted_amounts[0] if boosted_amounts != sized_amounts else None
                amounts = OriginalAmounts(*original_amounts, boosted_request)
                originals.setdefault(versions[0].name, {})[resource] = amounts
    return {ORIGINAL_SIZES: msgspec.json.encode(originals).decode()} if originals else {}


def decode_originals(pod: Pod) -> OriginalsByContainer:
    """Return the original amounts of `pod`; empty if the annotation is missing or malformed."""
    try:
        return _DECODER.decode(pod.annotations[ORIGINAL_SIZES]) if ORIGINAL_SIZES in pod.annotations else {}
    except msgspec.DecodeError:
        return {}


def restore_originals(
    spec: PodSpec, originals: OriginalsByContainer, resource_keys: Collection[ContainerResourceKey] | None = None
) -> PodSpec:
    """Return `spec` with `originals` applied: only those in `resource_keys`, if that is given."""
    if not originals:
        return spec
    containers = []
    for container in list_containers_with_pod_level(spec):
        for resource, original in originals.get(container.name, {}).items():
            if resource_keys is None or (container.name, resource) in resource_keys:
                container = resize_container(container, resource, original.request, original.limit)
        containers.append(container)
    return replace_containers(spec, containers)


def find_boosted_resources(pod: Pod) -> list[ContainerResourceKey]:
    originals = decode_originals(pod)
    return [
        (container.name, "cpu")
        for container in (iter_long_running_containers(pod.spec) if originals else ())
        if (original := originals.get(container.name, {}).get("cpu")) and original.boosted_request
        if original.boosted_request == container.requests.cpu_millicores
    ]
