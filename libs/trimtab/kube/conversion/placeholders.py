"""Placeholders for unreadable objects. Each permits no more actions than the real object could."""

from contextlib import suppress

from trimtab.api import autoscaling, cluster_scoped, objects, policy
from trimtab.api.annotations import EXEMPT, UNREADABLE
from trimtab.api.objects import KubeObject, WorkloadId
from trimtab.kube.conversion.common import ApiStruct, ObjectMeta, RawObject, convert_owner, decode_json_as

# These kinds have no conservative value, so the watcher reports the kind as unhealthy while an object is unreadable.
KINDS_WITHOUT_SAFE_PLACEHOLDER = frozenset(
    {"HorizontalPodAutoscaler", "LimitRange", "Service", "PriorityClass", "CSINode"}
)


class _NodeAssignment(ApiStruct):
    node_name: str = ""


def build_placeholder(kind: str, metadata: ObjectMeta, raw_object: RawObject, cause: str) -> KubeObject:
    common_fields = metadata.get_common_fields()
    common_fields["annotations"] = {**common_fields["annotations"], EXEMPT: "true", UNREADABLE: cause}
    owner = convert_owner(metadata.owner_references)
    match kind:
        case "Pod":
            node = ""
            with suppress(ValueError):
                node = decode_json_as(raw_object.spec, _NodeAssignment).node_name
            return objects.Pod(
                **common_fields, spec=objects.PodSpec(scheduler_name=""), owner=owner, node=node, ready=False
            )
        case "Node":
            return cluster_scoped.Node(**common_fields, cordoned=True, ready=False)
        case "PersistentVolume":
            return cluster_scoped.PersistentVolume(**common_fields, required_node_affinity=())
        case "PersistentVolumeClaim":
            return objects.PersistentVolumeClaim(**common_fields)
        case "Namespace":
            return cluster_scoped.Namespace(**common_fields)
        case "PodDisruptionBudget":
            return policy.PodDisruptionBudget(**common_fields, selector=(), max_unavailable=0, is_status_current=False)
        case "ResourceQuota":
            return policy.ResourceQuota(**common_fields, hard={"pods": 0, "requests.cpu": 0, "requests.memory": 0})
        case "VerticalPodAutoscaler":
            return autoscaling.VerticalPodAutoscaler(**common_fields, update_mode="Off", validation_error=cause)
        case "VerticalPodAutoscalerCheckpoint":
            return autoscaling.VpaCheckpoint(**common_fields, vpa_name="", container="", version="")
        case "HorizontalPodAutoscaler":
            return autoscaling.HorizontalPodAutoscaler(**common_fields, target=WorkloadId(metadata.namespace, "", ""))
        case "LimitRange":
            return policy.LimitRange(**common_fields)
        case "Service":
            return objects.Service(**common_fields)
        case "PriorityClass":
            return cluster_scoped.PriorityClass(**common_fields)
        case "CSINode":
            return cluster_scoped.CsiNode(**common_fields)
        case "Lease":
            return cluster_scoped.Lease(
                name=metadata.name, lease_namespace=metadata.namespace, annotations=common_fields["annotations"]
            )
    return objects.Workload(**common_fields, workload_kind=kind, owner=owner, is_rolling_out=True)
