"""The TaintToleration plugin."""

import pytest

from tests.support.api_builders import build_node
from tests.support.scheduling_fixture import PluginFixture, build_pod
from trimtab.api.objects import (
    Taint,
    Toleration,
)
from trimtab.scheduling.plugins.taint_toleration import TaintToleration

NODES = [
    build_node("a1"),
    build_node("b1", taints=(Taint("team", "x", "NoSchedule"), Taint("spot", "", "PreferNoSchedule"))),
    build_node("c1", taints=(Taint("team", "y", "NoExecute"),)),
    build_node("d1", taints=(Taint("spot", "", "PreferNoSchedule"), Taint("legacy", "", "PreferNoSchedule"))),
]


@pytest.mark.parametrize(
    ("toleration", "expected_nodes", "expected_scores"),
    [
        (Toleration("other"), "a1 d1", [100, 50, 100, 0]),
        (Toleration("team", value="x"), "a1 b1 d1", [100, 50, 100, 0]),
        (Toleration("team", "Exists", effect="NoExecute"), "a1 c1 d1", [100, 50, 100, 0]),
        (Toleration("spot", "Exists"), "a1 d1", [100, 100, 100, 0]),
        (Toleration(operator="Exists"), "a1 b1 c1 d1", None),
    ],
)
def test_hard_taints_filter_and_soft_taints_score(toleration, expected_nodes, expected_scores):
    fixture = PluginFixture(TaintToleration, build_pod(tolerations=(toleration,)), NODES)
    assert (fixture.filter_nodes(), fixture.score_nodes()) == (expected_nodes, expected_scores)
