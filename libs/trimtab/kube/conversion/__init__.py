"""Converts API objects to the stored forms that records carry. It needs no API client."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw

from trimtab.api.objects import KubeObject
from trimtab.errors import InvalidInputError
from trimtab.kube.conversion import autoscalers, cluster_scoped, csi, namespaced, pods, workloads
from trimtab.kube.conversion.common import ObjectMeta, RawObject, decode_json_as
from trimtab.kube.conversion.placeholders import build_placeholder
from trimtab.kube.kinds import API_RESOURCES, get_api_group

Converter = Callable[[ObjectMeta, RawObject], KubeObject]

_WORKLOAD_KINDS = ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController", "Job", "CronJob")
_CONVERTERS: dict[str, Converter] = {
    **{kind: partial(workloads.convert_workload, kind) for kind in _WORKLOAD_KINDS},
    "VerticalPodAutoscaler": autoscalers.convert_vpa,
    "VerticalPodAutoscalerCheckpoint": autoscalers.convert_vpa_checkpoint,
    "HorizontalPodAutoscaler": autoscalers.convert_hpa,
    "PodDisruptionBudget": namespaced.convert_pdb,
    "Service": namespaced.convert_service,
    "LimitRange": namespaced.convert_limit_range,
    "ResourceQuota": namespaced.convert_resource_quota,
    "PersistentVolumeClaim": namespaced.convert_pvc,
    "Node": cluster_scoped.convert_node,
    "PersistentVolume": cluster_scoped.convert_persistent_volume,
    "CSINode": csi.convert_csi_node,
    "Namespace": cluster_scoped.convert_namespace,
    "PriorityClass": cluster_scoped.convert_priority_class,
    "Lease": cluster_scoped.convert_lease,
}
_GROUPS = {name: kind.group for name, kind in API_RESOURCES.items()}
_CLUSTER_SCOPED_KINDS = frozenset(
    name for name, kind in API_RESOURCES.items() if not kind.namespaced and name != "Lease"
)


def convert_object(kind: str, data: bytes | Raw) -> KubeObject:
    """Convert the JSON `data` of one object. A `kind` that is not built in is read as a custom workload."""
    try:
        raw_object = decode_json_as(data, RawObject)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"this is not a {kind} object: {error}") from error
    return convert_raw_object(kind, raw_object)


def convert_dict(item: dict[str, Any]) -> KubeObject | None:
    """Convert `item` according to its `kind` field. Return `None` if Trimtab does not use that object."""
    kind = str(item.get("kind"))
    if not is_supported_kind(kind, str(item.get("apiVersion") or "")):
        return None
    converted = convert_object(kind, msgspec.json.encode(item))
    return converted if is_relevant_object(converted) else None


def is_supported_kind(kind: str, api_version: str) -> bool:
    """Check the API group too, since other groups reuse kind names such as Service, Job and Node."""
    return kind in _GROUPS and (not api_version or get_api_group(api_version) == _GROUPS[kind])


def is_relevant_object(item: KubeObject) -> bool:
    return item.kind != "Lease" or item.name in cluster_scoped.UPSTREAM_LEASES


def convert_raw_object(
    kind: str, raw_object: RawObject, scale: bytes | None = None, *, includes_status_details: bool = False
) -> KubeObject:
    """Raise only if the metadata is unreadable. Any other error yields a placeholder annotated `UNREADABLE`."""
    try:
        metadata = decode_json_as(raw_object.metadata, ObjectMeta)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"the metadata of a {kind} object cannot be read: {error}") from error
    metadata.namespace = "" if kind in _CLUSTER_SCOPED_KINDS else metadata.namespace or "default"
    try:
        if kind == "Pod":
            return pods.convert_pod(metadata, raw_object, includes_status_details=includes_status_details)
        if convert := _CONVERTERS.get(kind):
            return convert(metadata, raw_object)
        return workloads.convert_custom_workload(kind, metadata, raw_object, scale)
    except (ValueError, OverflowError, RecursionError) as error:
        return build_placeholder(kind, metadata, raw_object, str(error)[:300])
