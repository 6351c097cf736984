"""The NodeUnschedulable plugin."""

import pytest

from tests.support.api_builders import build_node
from tests.support.scheduling_fixture import PluginFixture, build_pod
from trimtab.api.objects import (
    Toleration,
)
from trimtab.scheduling.plugins.node_unschedulable import NodeUnschedulable

NODES = [build_node("a1"), build_node("b1", cordoned=True)]


@pytest.mark.parametrize(
    ("toleration", "expected_nodes"),
    [
        (Toleration("team", "Exists"), "a1"),
        (Toleration("node.kubernetes.io/unschedulable", "Exists"), "a1 b1"),
        (Toleration(operator="Exists"), "a1 b1"),
    ],
)
def test_filter_rejects_cordoned_node_unless_tolerated(toleration, expected_nodes):
    assert (
        PluginFixture(NodeUnschedulable, build_pod(tolerations=(toleration,)), NODES).filter_nodes() == expected_nodes
    )
