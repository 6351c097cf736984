"""The node labels that a steering term may use without causing the replacement pod to be denied."""

from trimtab.api.labels import REGION_LABEL, ZONE_LABEL
from trimtab.api.objects import Pod
from trimtab.scheduling.node_table import NodeTable

_AUTOPILOT_NODE_PREFIX = "gk3-"
_COMPUTE_CLASS_LABEL = "cloud.google.com/compute-class"


def get_allowed_steering_keys(node_table: NodeTable, pod: Pod) -> tuple[str, ...] | None:
    """Return the only topology keys that may steer `pod`, or `None` if any may.

    On Autopilot, and for a pod that selects a compute class, GKE's validating webhook restricts node affinity keys.
    """
    is_autopilot = node_table.get_or_compute_value(
        "is autopilot", lambda: any(name.startswith(_AUTOPILOT_NODE_PREFIX) for name in node_table.names)
    )
    has_compute_class = any(requirement.key == _COMPUTE_CLASS_LABEL for requirement in pod.spec.node_selector)
    return (ZONE_LABEL, REGION_LABEL) if is_autopilot or has_compute_class else None
