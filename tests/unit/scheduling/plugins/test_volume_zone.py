"""The VolumeZone plugin."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import ZONE, build_node, build_nodes
from tests.support.scheduling_fixture import build_cache, format_nodes
from trimtab.api.cluster_scoped import PersistentVolume
from trimtab.scheduling.plugins.volume_zone import get_topology_labels, match_topology_labels

NODES = [*build_nodes("a1 b1 c1"), replace(build_node("unlabelled"), labels={})]


@pytest.mark.parametrize(
    ("volume_labels", "expected_nodes"),
    [
        ({"team": "x"}, "a1 b1 c1 unlabelled"),
        ({ZONE: "a"}, "a1 unlabelled"),
        ({ZONE: "a__c"}, "a1 c1 unlabelled"),
        ({"failure-domain.beta.kubernetes.io/zone": "b"}, "b1 unlabelled"),
    ],
)
def test_volume_labels_match_zones_and_unlabelled_nodes(volume_labels, expected_nodes):
    node_table = build_cache(NODES).node_table
    labels = get_topology_labels(PersistentVolume(name="data", labels=volume_labels))
    assert format_nodes(node_table, match_topology_labels(node_table, labels)) == expected_nodes
