"""The NodeVolumeLimits plugin."""

import pytest

from tests.support.api_builders import build_nodes
from tests.support.scheduling_fixture import build_cache, build_pod, format_nodes
from trimtab.api.cluster_scoped import CsiNode, PersistentVolume
from trimtab.api.objects import (
    PersistentVolumeClaim,
)
from trimtab.scheduling.plugins.node_volume_limits import AttachmentTable

DRIVER_BY_VOLUME = {"attached": "disk", "first": "disk", "second": "disk", "unlimited": "file"}
OBJECTS = [
    *build_nodes("a1 b1 c1"),
    *(CsiNode(name=name, attachment_limits={"disk": 1}) for name in ("a1", "b1")),
    *(PersistentVolume(name=name, csi_driver=driver) for name, driver in DRIVER_BY_VOLUME.items()),
    *(PersistentVolumeClaim(name=name, namespace="shop", volume_name=name) for name in DRIVER_BY_VOLUME),
    build_pod("a1", pvc_names=("attached",)),
]


@pytest.mark.parametrize(
    ("pvc_names", "competing_pvc_names", "expected_nodes"),
    [
        pytest.param(("first",), (), "b1 c1", id="at-limit"),
        pytest.param(("attached",), (), "a1 b1 c1", id="already-attached"),
        pytest.param(("unlimited",), (), "a1 b1 c1", id="other-driver"),
        pytest.param(("first", "second"), (), "c1", id="two-volumes"),
        pytest.param(("first",), ("second",), "c1", id="competing-pod"),
    ],
)
def test_filter_rejects_nodes_over_attachment_limit(pvc_names, competing_pvc_names, expected_nodes):
    cache = build_cache(OBJECTS)
    unbound_pods = [(build_pod(app="db", pvc_names=competing_pvc_names), cache.node_table.all_nodes.nonzero()[0])]
    nodes = AttachmentTable(cache.view, cache.node_table).find_nodes(build_pod(pvc_names=pvc_names), unbound_pods)
    assert format_nodes(cache.node_table, nodes) == expected_nodes
