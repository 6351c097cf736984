"""The VolumeBinding plugin."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import ZONE, build_nodes
from tests.support.scheduling_fixture import build_cache, build_pod, format_nodes
from trimtab.api.cluster_scoped import PersistentVolume
from trimtab.api.objects import (
    NodeAffinityTerm,
    PersistentVolumeClaim,
)
from trimtab.api.refusals import RefusalCode
from trimtab.cluster.selectors import build_selector
from trimtab.scheduling.plugins.volume_binding import filter_nodes_by_volumes, has_shared_attachment

CLAIM = PersistentVolumeClaim(name="data", namespace="shop", volume_name="data")
VOLUME = PersistentVolume(name="data", required_node_affinity=(NodeAffinityTerm(build_selector(labels={ZONE: "a"})),))
OBJECTS = [*build_nodes("a1 a2 b1"), VOLUME, build_pod("a2", pvc_names=("data",))]
POD = build_pod(pvc_names=("data",))


@pytest.mark.parametrize(
    ("claim", "expected_nodes", "is_shared"),
    [
        (CLAIM, "a1 a2", False),
        (replace(CLAIM, is_read_write_once=True), "a2", True),
        (replace(CLAIM, is_read_write_once_pod=True), "", False),
    ],
)
def test_filter_applies_node_affinity_and_access_mode(claim, expected_nodes, is_shared):
    cache = build_cache([*OBJECTS, claim])
    assert format_nodes(cache.node_table, filter_nodes_by_volumes(cache.view, cache.node_table, POD)) == expected_nodes
    assert has_shared_attachment(cache.view, POD) == is_shared


@pytest.mark.parametrize("claims", [[], [replace(CLAIM, volume_name="")], [replace(CLAIM, terminating=True)]])
def test_missing_unbound_or_terminating_claim_is_refused(claims):
    cache = build_cache([*OBJECTS, *claims])
    assert filter_nodes_by_volumes(cache.view, cache.node_table, POD).code == RefusalCode.UNKNOWN_PLACEMENT
