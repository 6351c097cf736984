"""Which field manager resized a pod in place, according to its `metadata.managedFields`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Raw

from trimtab.api.objects import RESOURCES
from trimtab.cluster.pod_resources import RESOURCE_FIELDS, ResizedFields, SizeField
from trimtab.kube.conversion.common import ApiStruct, decode_json_as

EVICTOR_FIELD_MANAGER = "trimtab"
RESTORE_FIELD_MANAGER = "trimtab-restore"


class _ManagedFieldsEntry(ApiStruct):
    manager: str = ""
    subresource: str = ""
    time: datetime | None = None
    fields_v1: Raw = Raw(b"{}")


class _ManagedFieldsMetadata(ApiStruct):
    managed_fields: tuple[_ManagedFieldsEntry, ...] = ()


def get_resized_fields(metadata: Raw) -> ResizedFields:
    by_trimtab: set[SizeField] = set()
    by_others: set[SizeField] = set()
    for entry in _get_resize_entries(metadata):
        is_trimtab = entry.manager in (EVICTOR_FIELD_MANAGER, RESTORE_FIELD_MANAGER)
        (by_trimtab if is_trimtab else by_others).update(_parse_fields(msgspec.json.decode(entry.fields_v1)))
    return ResizedFields(frozenset(by_trimtab), frozenset(by_others))


def get_restore_time_s(metadata: Raw) -> float | None:
    """Return when `trimtab restore` last resized the pod, by the API server's clock."""
    entries = (entry for entry in _get_resize_entries(metadata) if entry.manager == RESTORE_FIELD_MANAGER)
    return max((entry.time.timestamp() for entry in entries if entry.time), default=None)


def _get_resize_entries(metadata: Raw) -> list[_ManagedFieldsEntry]:
    return [
        entry
        for entry in decode_json_as(metadata, _ManagedFieldsMetadata).managed_fields
        if entry.subresource == "resize"
    ]


def _parse_fields(fields: dict[str, Any]) -> Iterator[SizeField]:
    """In the FieldsV1 format, a container is keyed `k:{"name":"app"}` and a field `f:cpu`."""
    for container_list in ("f:initContainers", "f:containers"):
        for key, container in fields.get("f:spec", {}).get(container_list, {}).items():
            for requirement in RESOURCE_FIELDS:
                owned_fields = container.get("f:resources", {}).get(f"f:{requirement}", {})
                for resource in RESOURCES:
                    if f"f:{resource}" in owned_fields:
                        yield SizeField(msgspec.json.decode(key.removeprefix("k:"))["name"], requirement, resource)
