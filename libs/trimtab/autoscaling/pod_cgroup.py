"""The kubelet defect that makes an in-place limit increase ineffective.

A pod whose containers all have a limit also has a cgroup limit, their sum. An affected kubelet updates that only when
it resizes a running container. Otherwise it reports the new limit as applied, while the pod's old one is enforced.
"""

from trimtab.api.cluster_scoped import Node
from trimtab.api.objects import RESOURCES, ContainerStatus, Pod, PodSpec
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_resources import RESOURCE_DISPLAY_NAMES, SizeField, get_change_direction

_FIRST_FIXED_KUBELET_VERSION = (1, 36, 4)


def check_limit_increase(pod: Pod, running_spec: PodSpec, desired_spec: PodSpec, node: Node | None) -> Refusal | None:
    """Refuse a resize that raises a limit only of stopped containers, if the kubelet of `node` has the defect."""
    if node is None or not () < node.kubelet_version < _FIRST_FIXED_KUBELET_VERSION:
        return None
    stopped_names = {
        status.name
        for status in pod.container_statuses
        if status.is_terminated or status.start_blocked_s is not None or _is_backing_off(status)
    }
    for resource in RESOURCES:
        fields = [SizeField(container.name, "limits", resource) for container in running_spec.containers]
        raised_names = {
            field.container
            for field in fields
            if get_change_direction(resource, field.get_amount(running_spec), field.get_amount(desired_spec)) > 0
        }
        if raised_names and raised_names <= stopped_names and all(field.get_amount(running_spec) for field in fields):
            reason = (
                f"the kubelet of node {node.name} cannot raise the pod's {RESOURCE_DISPLAY_NAMES[resource]} limit "
                f"while container {min(raised_names)} is not running"
            )
            return Refusal(RefusalCode.RESIZE_PENDING, reason)
    return None


def has_backing_off_container(pod: Pod) -> bool:
    return any(map(_is_backing_off, pod.container_statuses))


def _is_backing_off(status: ContainerStatus) -> bool:
    return status.waiting_reason == "CrashLoopBackOff"
