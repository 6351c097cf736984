"""Whether a pod's local volumes hold only data that may be lost."""

from trimtab.api.annotations import SAFE_TO_EVICT_VOLUMES
from trimtab.api.objects import Pod, PodSpec
from trimtab.cluster.view import ClusterView


def has_only_scratch_volumes(view: ClusterView, pod: Pod) -> bool:
    if pod.spec.has_host_path or not _has_volume_details(pod.spec):
        return False
    data_volume_names = {volume.name for volume in pod.spec.empty_dirs if not volume.is_scratch}
    data_volume_names -= {name.strip() for name in pod.annotations.get(SAFE_TO_EVICT_VOLUMES, "").split(",")}
    owner = view.get_namespace(pod.namespace).get_owner(pod)
    if owner and owner.template and _has_volume_details(owner.template):
        # A volume that the template lacks was injected by a webhook, and holds no data of the application.
        data_volume_names &= {volume.name for volume in owner.template.empty_dirs}
    return not data_volume_names


def _has_volume_details(spec: PodSpec) -> bool:
    """Return whether `spec` lists its local volumes. Records of earlier releases set only `has_local_storage`."""
    return not spec.has_local_storage or spec.has_host_path or bool(spec.empty_dirs)
