"""The plugins of kube-scheduler's default profile that the model implements."""

from trimtab.scheduling.interface import Plugin
from trimtab.scheduling.plugins.image_locality import ImageLocality
from trimtab.scheduling.plugins.inter_pod_affinity import InterPodAffinity
from trimtab.scheduling.plugins.node_affinity import NodeAffinity
from trimtab.scheduling.plugins.node_ports import NodePorts
from trimtab.scheduling.plugins.node_resources_balanced_allocation import NodeResourcesBalancedAllocation
from trimtab.scheduling.plugins.node_resources_fit import NodeResourcesFit
from trimtab.scheduling.plugins.node_unschedulable import NodeUnschedulable
from trimtab.scheduling.plugins.pod_topology_spread import PodTopologySpread
from trimtab.scheduling.plugins.taint_toleration import TaintToleration
from trimtab.scheduling.plugins.volume_binding import VolumeBinding

# The order affects only fit errors, which attribute each node to the first filter that rejects it.
PLUGINS: tuple[type[Plugin], ...] = (
    NodeAffinity,
    NodeUnschedulable,
    TaintToleration,
    VolumeBinding,  # Also reports the results of VolumeZone and NodeVolumeLimits.
    NodeResourcesFit,
    NodePorts,
    InterPodAffinity,
    PodTopologySpread,
    NodeResourcesBalancedAllocation,
    ImageLocality,
)
