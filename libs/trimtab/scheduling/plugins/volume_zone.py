"""VolumeZone: the zone and region labels of a PersistentVolume must match those of the node."""

from trimtab.api.cluster_scoped import PersistentVolume
from trimtab.api.labels import REGION_LABEL, ZONE_LABEL
from trimtab.api.objects import NodeAffinityTerm, SelectorRequirement
from trimtab.scheduling.node_table import NodeMask, NodeTable

# Each topology label of a volume, with the node labels that can satisfy it.
VOLUME_LABELS = {
    ZONE_LABEL: (ZONE_LABEL,),
    REGION_LABEL: (REGION_LABEL,),
    "failure-domain.beta.kubernetes.io/zone": ("failure-domain.beta.kubernetes.io/zone", ZONE_LABEL),
    "failure-domain.beta.kubernetes.io/region": ("failure-domain.beta.kubernetes.io/region", REGION_LABEL),
}
_NO_TOPOLOGY_LABELS = tuple(SelectorRequirement(key, "DoesNotExist") for key in VOLUME_LABELS)
_ZONE_SEPARATOR = "__"  # The label of a regional disk lists several zones.

TopologyLabels = tuple[tuple[str, str], ...]


def get_topology_labels(volume: PersistentVolume) -> TopologyLabels:
    return tuple((key, volume.labels[key]) for key in VOLUME_LABELS if key in volume.labels)


def match_topology_labels(node_table: NodeTable, labels: TopologyLabels) -> NodeMask:
    """Return the nodes that satisfy all of a volume's `labels`. A node with no topology label satisfies any."""
    matching_nodes = node_table.all_nodes
    unlabelled_nodes = node_table.match_selector(_NO_TOPOLOGY_LABELS)
    for key, value in labels:
        zones = tuple(value.split(_ZONE_SEPARATOR))
        terms = tuple(
            NodeAffinityTerm((SelectorRequirement(node_key, "In", zones),)) for node_key in VOLUME_LABELS[key]
        )
        matching_nodes = matching_nodes & (unlabelled_nodes | node_table.match_node_terms(terms))
    return matching_nodes
