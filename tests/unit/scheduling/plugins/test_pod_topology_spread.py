"""The PodTopologySpread plugin."""

import pytest

from tests.support.api_builders import HOSTNAME, build_nodes, build_spread_constraint
from tests.support.scheduling_fixture import PluginFixture, build_pod
from trimtab.scheduling.plugins.pod_topology_spread import PodTopologySpread


@pytest.mark.parametrize(
    ("pod_nodes", "constraint", "expected_nodes", "expected_scores"),
    [
        pytest.param("a1", build_spread_constraint(), "b1", None, id="zone"),
        pytest.param("a1", build_spread_constraint(key=HOSTNAME), "a2 b1", None, id="hostname"),
        pytest.param("a1", build_spread_constraint(max_skew=2), "a1 a2 b1", None, id="max-skew"),
        pytest.param("a1 b1", build_spread_constraint(), "a1 a2 b1", None, id="balanced"),
        pytest.param("a1 b1", build_spread_constraint(min_domains=3), "", None, id="min-domains"),
        pytest.param("", build_spread_constraint(key="rack"), "", None, id="missing-key"),
        pytest.param("a1 a2 b1", build_spread_constraint(is_hard=False), "a1 a2 b1", [33, 33, 100], id="soft"),
        pytest.param("", build_spread_constraint(is_hard=False), "a1 a2 b1", [100, 100, 100], id="soft-no-pods"),
        pytest.param("", build_spread_constraint(key="rack", is_hard=False), "a1 a2 b1", [0, 0, 0], id="soft-no-key"),
    ],
)
def test_hard_constraint_filters_and_soft_constraint_scores(pod_nodes, constraint, expected_nodes, expected_scores):
    objects = [*build_nodes("a1 a2 b1"), *map(build_pod, pod_nodes.split())]
    fixture = PluginFixture(PodTopologySpread, build_pod(topology_spread_constraints=(constraint,)), objects)
    assert (fixture.filter_nodes(), fixture.score_nodes()) == (expected_nodes, expected_scores)
